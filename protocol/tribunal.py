"""Settling flags and sampled frames. One peer's word never convicts: it takes most of a panel, and at least two.

A hearing is a generator. It yields the orders that it wants sent, and is given the opinions that came back.
"""

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median, median_low
from typing import Protocol

import numpy as np

from protocol.blacklist import Action
from protocol.errors import BadFrame
from protocol.framing import Frame
from protocol.identity import Signed
from protocol.likeness import mismatch
from protocol.manifest import SentinelConfig
from protocol.messages.sentinel import FAR_OUT, SKETCH_VALUES, Audit, Opinion, Review, Submit, Verdict
from protocol.receipts import FRESH_S, Receipt
from protocol.violations import FRAME_HALF_LIFE, SHARE_HALF_LIFE, Violations

PANEL = 7

_SLIGHT = 1.6
"""As a multiple of the distance between honest replicas."""
_GROSS = 0.5
"""Beyond that distance."""
_MIN_SLIGHT = 0.25
_MIN_GROSS = 1.0
_FIRST_GUESS = 0.7
_MAX_USUAL = 1.0
_GROSS_LOSS_ERROR = 0.3
_WELL_INSIDE = 0.5
_NEAR_FENCE = 0.9
_WELL_OUTSIDE = 1.5
_HISTORY = 32
_REMEMBERED = 4096


class Roll(Protocol):
    def voice(self, peer: str) -> str:
        """Peers with the same one, such as one volunteer's nodes, have one vote between them."""

    def training(self, stage: int) -> list[str]: ...

    def has_held(self, peer: str, stage: int) -> bool: ...


@dataclass
class Dossier:
    """What stands against each peer. The coordinator stores it."""

    minor: Violations = field(default_factory=lambda: Violations(FRAME_HALF_LIFE))
    grave: Violations = field(default_factory=lambda: Violations(10 * FRAME_HALF_LIFE))
    disputed: Violations = field(default_factory=lambda: Violations(3 * FRAME_HALF_LIFE))
    withheld: Violations = field(default_factory=lambda: Violations(10 * FRAME_HALF_LIFE))
    shares: Violations = field(default_factory=lambda: Violations(SHARE_HALF_LIFE))

    def of(self, peer: str) -> float:
        return self.minor.of(peer) + self.grave.of(peer) + self.shares.of(peer)

    def is_disputed(self, peer: str, config: SentinelConfig) -> bool:
        return self.disputed.of(peer) > config.violations - 1

    def forgive(self, steps: float, microbatches_per_step: int) -> None:
        """For the steps that the average node has taken."""
        for violations in vars(self).values():
            violations.forgive(steps if violations is self.shares else steps * microbatches_per_step)

    def clear(self, peer: str) -> None:
        for violations in vars(self).values():
            violations.counts.pop(peer, None)


@dataclass
class Finding:
    verdict: Verdict = "unheard"
    auditors: dict[str, Opinion] = field(default_factory=dict)
    witnesses: dict[str, float] = field(default_factory=dict)
    tolerance: float | None = None
    """How far from an auditor's result the frame could be."""
    leads: tuple[Signed, ...] = ()
    """The frames that an odd but honest one was computed from. The lie may be among them."""


_Case = tuple[str, str, bytes, int, bool]
Orders = list[tuple[str, Frame]]
Hearing = Generator[Orders, Sequence[Opinion | None], Finding]


class Tribunal:
    def __init__(self, config: SentinelConfig, roll: Roll, record: Dossier, seed: int) -> None:
        self.record = record
        self._config, self._roll, self._random = config, roll, random.Random(seed)
        self._honest: defaultdict[tuple[int, str], deque[float]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self._heard: OrderedDict[_Case, None] = OrderedDict()
        self._withheld_from: defaultdict[str, set[str]] = defaultdict(set)

    def sentence(self, peer: str) -> tuple[Action, str] | None:
        """What is to be done with the peer now, and why."""
        record, limit = self.record, self._config.violations
        if record.of(peer) > limit - 1:
            if record.grave.of(peer) >= 1:
                return self._config.penalty, "other replicas recomputed its work, and got other results."
            return (
                self._config.penalty,
                "other volunteers found its tensors, or its accusations, false again and again.",
            )
        # A slow link can look like this too, so it is never a reason to ban.
        if record.withheld.of(peer) > 2 * limit and len(self._withheld_from[peer]) > 1:
            return "quarantine", "auditors could not get its work from it."
        return None

    def hear(self, accuser: str, submit: Submit, receipt: Receipt, payload: bytes) -> Hearing:
        """The caller has checked the receipt, and that it is recent and was addressed to the accuser."""
        accused, flagged, finding = submit.receipt.signer, submit.is_flag, Finding()
        terms = receipt.terms
        if not self._is_new((accused, terms.kind, terms.text or receipt.payload, receipt.time // FRESH_S, flagged)):
            return finding
        audited = "unheard"
        if self._config.audits and receipt.terms.kind != "share":
            audited = yield from self._audit(submit, receipt, finding)
        seen = "unheard"
        # A stage's only node has no peers that its tensors could stand out from.
        has_peers = any(peer != accused for peer in self._roll.training(receipt.stage))
        if flagged and submit.doubtful and has_peers:
            seen = "unsure"
        elif flagged and has_peers and audited not in ("forged", "gross"):
            order = Review(receipt=submit.receipt, tokens_bytes=submit.tokens_bytes)
            seen = yield from self._review(accuser, accused, receipt, Frame(order, payload), finding)
        finding.verdict = self._rule(accuser, submit, audited, seen)
        if audited == "sound" and (seen == "outside" or submit.check == "trace"):
            finding.leads = next(o.inputs for o in finding.auditors.values() if o.finding == "measured")[-1:]
        return finding

    def _rule(self, accuser: str, submit: Submit, audited: str, seen: str) -> Verdict:
        accused, record, all_at_once = submit.receipt.signer, self.record, self._config.violations
        if audited == "withheld":
            record.withheld.add(accused)
            self._withheld_from[accused].add(self._roll.voice(accuser))
        elif audited != "unheard":
            record.withheld.add(accused, -0.25)
        if audited in ("forged", "gross"):
            far_out = audited == "forged" or submit.excess >= FAR_OUT
            record.grave.add(accused, all_at_once if far_out else all_at_once / 2)
            return "lied"
        if seen == "inside":
            record.minor.add(accuser, 0.5)
            return "baseless"
        if audited == "slight" and seen == "outside":
            record.grave.add(accused, 0.25)
            record.minor.add(accused, 0.75)
            return "lied"
        if audited in ("sound", "slight"):
            return "cleared"
        if seen == "outside" and submit.check == "share":
            record.shares.add(accused, 0.5)
            return "upheld"
        if seen == "outside":
            record.minor.add(accused)
            return "upheld"
        if audited == "contested" or (submit.is_flag and seen == "unheard"):
            record.disputed.add(accused, 1 if submit.is_flag else all_at_once / 2)
            return "disputed"
        return "withheld" if audited == "withheld" else "cleared" if submit.is_flag else "unheard"

    def _audit(
        self, submit: Submit, receipt: Receipt, finding: Finding
    ) -> Generator[Orders, Sequence[Opinion | None], str]:
        """One replica recomputes the frame. Only if there is doubt about it do the others."""
        signed, is_odd = submit.receipt, submit.excess >= _WELL_OUTSIDE and not submit.doubtful
        panel, history = self._panel(receipt.stage, signed.signer), self._honest[receipt.stage, receipt.terms.kind]
        order = Frame(Audit(receipt=signed, seed=self._random.getrandbits(63)))
        usual = median(history) if len(history) >= 3 else None
        for jurors in (panel[:1], panel[1:]):
            opinions = yield [(juror, order) for juror in jurors]
            for juror, opinion in zip(jurors, opinions, strict=True):
                if opinion is not None:
                    finding.auditors[juror] = self._checked(opinion)
            near = max(_MIN_SLIGHT, 0 if usual is None else min(_SLIGHT * usual, _GROSS + usual))
            if (
                finding.auditors
                and not is_odd
                and all(_is_within(opinion, near) for opinion in finding.auditors.values())
            ):
                break
        if not finding.auditors:
            return "unheard"
        measured = [opinion for opinion in finding.auditors.values() if opinion.finding == "measured"]
        spread = _spread(measured)
        honest = max(spread or 0.0, usual or 0.0) or _FIRST_GUESS
        slight, finding.tolerance = max(_MIN_SLIGHT, _SLIGHT * honest), max(_MIN_GROSS, _GROSS + honest)
        tests: dict[str, Callable[[Opinion], bool]] = {
            "forged": lambda opinion: opinion.finding == "forged",
            "withheld": lambda opinion: opinion.finding == "withheld",
            "gross": lambda opinion: not _is_within(opinion, finding.tolerance or 0.0),
            "slight": lambda opinion: not _is_within(opinion, slight),
        }
        if spread is not None or measured:
            history.append(min(measured[0].distance if spread is None else spread, _MAX_USUAL))
        for outcome, test in tests.items():
            if _carries(map(test, finding.auditors.values()), 2):
                return outcome
        if 2 * sum(map(tests["withheld"], finding.auditors.values())) > len(finding.auditors):
            return "unheard"
        if 2 * sum(map(tests["gross"], finding.auditors.values())) > len(finding.auditors):
            return "contested"
        return "sound"

    def _review(
        self, accuser: str, accused: str, receipt: Receipt, order: Frame, finding: Finding
    ) -> Generator[Orders, Sequence[Opinion | None], str]:
        """The accuser's replicas say whether the frame is outside their fences too."""
        stage = receipt.stage + {"forward": 1, "backward": -1, "share": 0}[receipt.terms.kind]
        panel = self._panel(stage, accuser, accused)
        opinions = yield [(juror, order) for juror in panel]
        finding.witnesses = {j: o.distance for j, o in zip(panel, opinions, strict=True) if o is not None}
        if _carries((excess < _WELL_INSIDE for excess in finding.witnesses.values()), 2):
            return "inside"
        if _carries((excess >= _NEAR_FENCE for excess in finding.witnesses.values()), 1):
            return "outside"
        return "unsure" if finding.witnesses else "unheard"

    def _panel(self, stage: int, *parties: str) -> list[str]:
        """In an order that nobody can foresee, with one node for each volunteer who is not a party."""
        voice, jurors = self._roll.voice, list(self._roll.training(stage))
        self._random.shuffle(jurors)
        excluded = set(map(voice, parties))
        return list({voice(peer): peer for peer in jurors if voice(peer) not in excluded}.values())[:PANEL]

    def _checked(self, opinion: Opinion) -> Opinion:
        """Anyone can make a key, so an input counts only if its signer had a place in the run."""
        for signed in opinion.inputs:
            if not self._roll.has_held(signed.signer, stage_of(signed)):
                return Opinion(finding="forged")
        return opinion

    def _is_new(self, key: _Case) -> bool:
        """A refused microbatch is tried again through other nodes, and must not count once for each."""
        if key in self._heard:
            return False
        self._heard[key] = None
        if len(self._heard) > _REMEMBERED:
            self._heard.popitem(last=False)
        return True


def stage_of(signed: Signed) -> int:
    try:
        return Receipt.unpack(signed.body).stage
    except BadFrame:
        return -1


def _carries(votes: Iterable[bool], quorum: int) -> bool:
    cast = list(votes)
    return 2 * sum(cast) > len(cast) and sum(cast) >= quorum


def _is_within(opinion: Opinion, tolerance: float) -> bool:
    return opinion.finding == "measured" and opinion.distance <= tolerance and opinion.loss_error <= _GROSS_LOSS_ERROR


def _spread(opinions: Sequence[Opinion]) -> float | None:
    """How far apart honest replicas are on this very input: the radius within which most auditors find most others."""
    sketches = [np.frombuffer(o.sketch, "<f4") for o in opinions if len(o.sketch) == 4 * SKETCH_VALUES]
    sketches = [sketch for sketch in sketches if np.isfinite(sketch).all()]
    if len(sketches) < 2:
        return None
    return median_low(sorted(mismatch(a, b) for b in sketches)[len(sketches) // 2] for a in sketches)
