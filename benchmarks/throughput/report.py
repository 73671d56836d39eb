"""Running the contenders, and putting their speeds as ratios."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import product

from benchmarks.command import Figures, say
from benchmarks.throughput.links import LOCAL, LinkKind
from benchmarks.throughput.ours import Swarms
from benchmarks.throughput.race import Race
from benchmarks.throughput.rivals import Rivals
from benchmarks.throughput.turns import Contender, take_turns

_VARIANTS = {"pipelining": ("bf16", "fp32"), "experts": ("8", "16")}
"""Precisions of the wire, and microbatches in flight. Each rival gets the faster on each link."""
_EVAL_STEPS = 8
_MOST_STEPS = 400


def speeds(swarms: Swarms, rivals: Rivals, links: Sequence[LinkKind]) -> Figures:
    """Those that are close take turns. The others are timed alone, since a link goes on delivering during a stop."""
    wires = {f"pipelining_{wire}_loopback": wire for wire in _VARIANTS["pipelining"]}
    near = {"ours_loopback": swarms.running(LOCAL), "limit": rivals.running("limit", "", LOCAL)}
    figures = _in_turns(swarms.race, near | {name: rivals.running("pipelining", w, LOCAL) for name, w in wires.items()})
    for link, (rival, variants) in product(links, _VARIANTS.items()):
        # fp32 cannot win on a link that bf16 already fills.
        starved = (
            rival == "pipelining" and 0 < link.bits_per_s < 16 * swarms.race.manifest.model.width * figures["limit"]
        )
        names = {f"{rival}_{variant}_{link.name}": variant for variant in variants[: 1 if starved else None]}
        figures |= say({name: rivals.speed(rival, each, link) for name, each in names.items() if name not in figures})
        figures[f"{rival}_{link.name}"] = max(figures[name] for name in names)
    figures["of_limit"] = figures["ours_loopback"] / figures["limit"]
    figures["vs_pipelining_loopback"] = figures["ours_loopback"] / figures["pipelining_loopback"]
    if not (shaped := links[1:]):
        return figures
    ours = _in_turns(swarms.race, {link.name: swarms.running(link) for link in links})
    for link in shaped:
        alone, figures[f"busy_{link.name}"] = swarms.speed(link)
        figures |= {f"ours_{link.name}": alone, f"kept_{link.name}": ours[link.name] / ours["loopback"]}
        figures[f"vs_best_peer_{link.name}"] = alone / max(figures[f"{rival}_{link.name}"] for rival in _VARIANTS)
    figures["slow_link_kept"] = min(figures[f"kept_{link.name}"] for link in shaped)
    return figures | {"vs_best_peer_slow_link": figures[f"vs_best_peer_{shaped[-1].name}"]}


def _in_turns(race: Race, starts: Mapping[str, AbstractContextManager[Contender]]) -> Figures:
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(start) for name, start in starts.items()}
        for contender in contenders.values():
            contender.wait_for(1)
        return say(take_turns(contenders, lambda timed_s: timed_s >= 2 * race.seconds))


def times_to_loss(swarms: Swarms, rivals: Rivals, link: LinkKind, target: float, known: Figures) -> Figures:
    """The tokens that each needs, divided by its known speeds. Ours trains on `link`, and the rivals on loopback."""
    most = _MOST_STEPS * swarms.race.manifest.pipeline.tokens_per_step
    needs = {"ours": swarms.tokens_to_loss(link, target, _EVAL_STEPS, most)}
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
