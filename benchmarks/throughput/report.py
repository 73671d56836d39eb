"""Running the contenders, and putting their speeds as ratios."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product

from benchmarks.throughput.links import LOCAL, LinkKind
from benchmarks.throughput.ours import Swarms, as_contender
from benchmarks.throughput.rivals import Rivals
from benchmarks.throughput.turns import take_turns

Figures = dict[str, float]

_VARIANTS = {"pipelining": ("bf16", "fp32"), "experts": ("8", "16")}
"""Precisions of the wire, and microbatches in flight. Each rival gets the faster on each link."""
_TURN_S = 2.5
_EVAL_STEPS = 8
_MOST_STEPS = 400


def speeds(swarms: Swarms, rivals: Rivals, links: Sequence[LinkKind]) -> Figures:
    """Those that are close take turns. A rival that the link holds back is timed alone, or a stop would help it."""
    race = swarms.race
    with ExitStack() as stack:
        close = {f"ours_{link.name}": as_contender(stack.enter_context(swarms.training(link))) for link in links}
        close["limit"] = stack.enter_context(rivals.running("limit", "", LOCAL))
        for wire in _VARIANTS["pipelining"]:
            close[f"pipelining_{wire}_loopback"] = stack.enter_context(rivals.running("pipelining", wire, LOCAL))
        for contender in close.values():
            contender.wait_for(race.manifest.pipeline.tokens_per_step)
        figures = take_turns(close, _TURN_S, lambda timed_s: timed_s >= 2 * race.seconds)
    _say(figures)
    for link, (rival, variants) in product(links, _VARIANTS.items()):
        # fp32 cannot win on a link that bf16 already fills.
        starved = rival == "pipelining" and 0 < link.bits_per_s < 16 * race.manifest.model.width * figures["limit"]
        names = {f"{rival}_{variant}_{link.name}": variant for variant in variants[: 1 if starved else None]}
        figures |= _say({name: rivals.speed(rival, each, link) for name, each in names.items() if name not in figures})
        figures[f"{rival}_{link.name}"] = max(figures[name] for name in names)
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
    """A whole run of two replicas a stage on each link. They take turns until one nears its end."""
    with ExitStack() as stack:
        changes = {"tokens": tokens, "eval_tokens": 32_768}
        clusters = {link.name: stack.enter_context(swarms.training(link, 2, changes)) for link in links}
        contenders = {name: as_contender(cluster) for name, cluster in clusters.items()}
        for contender in contenders.values():
            contender.wait_for(1)

        def nears_end(_: float) -> bool:
            return any(cluster.status().tokens > 0.85 * tokens for cluster in clusters.values())

        speeds = take_turns(contenders, 2 * _TURN_S, nears_end)
        ends = {name: cluster.wait_for_end(timeout_s=3600) for name, cluster in clusters.items()}
    figures = {}
    for name, end in ends.items():
        totals, loopback_loss = [peer.totals for peer in end.peers], ends["loopback"].val_loss
        assert end.val_loss and loopback_loss
        measured = {
            "tokens_per_s": speeds[name],
            "kept": speeds[name] / speeds["loopback"],
            "loss": end.val_loss,
            "loss_ratio": end.val_loss / loopback_loss,
            "total_bytes_per_token": end.total_bytes_per_token,
            "averaging_bytes_per_token": sum(each.sent_bytes.get("average", 0) for each in totals) / end.tokens,
            "rounds_per_step": sum(each.averaging_rounds for each in totals) / sum(each.steps for each in totals),
        }
        figures |= {f"replicas_{key}_{name}": value for key, value in measured.items()}
    return figures


def _say(speeds: Figures) -> Figures:
    for name, speed in speeds.items():
        print(f"{name}: {speed:,.0f} tokens a second", file=sys.stderr, flush=True)
    return speeds
