"""Running the contenders, and putting their speeds as ratios."""

import sys
from collections.abc import Sequence
from statistics import fmean

from benchmarks.throughput.links import LinkKind
from benchmarks.throughput.ours import Swarms
from benchmarks.throughput.rivals import Rivals

Figures = dict[str, float]

_VARIANTS = {"pipelining": ("bf16", "fp32"), "experts": ("8", "16")}
"""Precisions of the wire, and microbatches in flight. Each rival gets the faster on each link."""
_EVAL_STEPS = 8
_MOST_STEPS = 400


def speeds(swarms: Swarms, rivals: Rivals, links: Sequence[LinkKind], rounds: int) -> Figures:
    """The limit and our swarm take turns, since they are close and the machine's speed wanders."""
    samples: dict[str, list[float]] = {}

    def note(name: str, value: float) -> None:
        samples.setdefault(name, []).append(value)
        print(f"{name}: {value:,.3f}", file=sys.stderr, flush=True)

    for _ in range(rounds):
        note("limit", rivals.speed("limit", "", links[0]))
        for link in links:
            measured = swarms.speed(link)
            note(f"ours_{link.name}", measured["tokens_per_s"])
            note(f"busy_{link.name}", measured["busy"])
    for link in links:
        for rival, variants in _VARIANTS.items():
            # fp32 cannot win on a link that bf16 already fills.
            starved = 0 < link.bits_per_s < 16 * swarms.race.manifest.model.width * fmean(samples["limit"])
            for variant in variants[:1] if starved and rival == "pipelining" else variants:
                note(f"{rival}_{variant}_{link.name}", rivals.speed(rival, variant, link))
    figures = {name: fmean(values) for name, values in samples.items()}
    for link in links:
        for rival, variants in _VARIANTS.items():
            figures[f"{rival}_{link.name}"] = max(figures.get(f"{rival}_{each}_{link.name}", 0) for each in variants)
    return figures | _ratios(figures, links)


def _ratios(speeds: Figures, links: Sequence[LinkKind]) -> Figures:
    ours, shaped = speeds["ours_loopback"], links[1:]
    ratios = {"of_limit": ours / speeds["limit"], "vs_pipelining_loopback": ours / speeds["pipelining_loopback"]}
    for link in links:
        best = max(speeds[f"{rival}_{link.name}"] for rival in _VARIANTS)
        ratios[f"vs_best_peer_{link.name}"] = speeds[f"ours_{link.name}"] / best
    if shaped:
        ratios |= {f"kept_{link.name}": speeds[f"ours_{link.name}"] / ours for link in shaped}
        ratios["slow_link_kept"] = min(ratios[f"kept_{link.name}"] for link in shaped)
        ratios["vs_best_peer_slow_link"] = ratios[f"vs_best_peer_{shaped[-1].name}"]
    return ratios


def times_to_loss(swarms: Swarms, rivals: Rivals, target: float, known: Figures) -> Figures:
    """The tokens that each contender needs on loopback, divided by whichever of its speeds are known."""
    most = _MOST_STEPS * swarms.race.manifest.pipeline.tokens_per_step
    needs = {"ours": swarms.tokens_to_loss(target, _EVAL_STEPS, most)}
    needs |= {r: rivals.tokens_to_loss(r, variants[0], target, _EVAL_STEPS, most) for r, variants in _VARIANTS.items()}
    figures = {}
    for name, tokens in needs.items():
        if tokens is None:
            print(f"{name} did not pass a loss of {target} within {most:,} tokens", file=sys.stderr)
            continue
        figures[f"tokens_to_loss_{name}"] = tokens
        timed = [key for key in known if key.rpartition("_")[0] == name]
        figures |= {f"seconds_to_loss_{key}": tokens / known[key] for key in timed}
    return figures


def replicas(swarms: Swarms, links: Sequence[LinkKind], tokens: int) -> Figures:
    runs = {link.name: swarms.with_replicas(link, tokens) for link in links}
    figures = {f"replicas_{key}_{name}": value for name, run in runs.items() for key, value in run.items()}
    for link in links[1:]:
        figures[f"replicas_kept_{link.name}"] = runs[link.name]["tokens_per_s"] / runs["loopback"]["tokens_per_s"]
        figures[f"replicas_loss_ratio_{link.name}"] = runs[link.name]["loss"] / runs["loopback"]["loss"]
    return figures
