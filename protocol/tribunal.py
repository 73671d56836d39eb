"""Settling flags and sampled frames. One peer's word never convicts: it takes most of a panel, and at least two.

A hearing is a generator. It yields the orders that it wants sent, and is given the opinions that came back.
"""

import math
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
from protocol.likeness import Values, mismatch
from protocol.manifest import Manifest, SentinelConfig
from protocol.messages.sentinel import Audit, Opinion, Review, Submit, Verdict
from protocol.receipts import FRESH_S, Receipt
from protocol.violations import FRAME_HALF_LIFE, SHARE_HALF_LIFE, Violations

PANEL = 7
FRESH_STEPS = 20
_FRESH_DRIFT_STEPS = 2

_SLIGHT = 1.6
"""As a multiple of the distance between honest replicas."""
_GROSS = 0.5
"""Beyond that distance."""
_MIN_SLIGHT = 0.25
_MIN_GROSS = 1.0
_FAR_OUT = 3.0
_FIRST_GUESS = 0.7
_MAX_USUAL = 1.0
_GROSS_LOSS_ERROR = 0.3
_DRIFT = 2.5
"""As a multiple of the offset between honest replicas' mean rows."""
_MIN_DRIFT = 0.2
_WELL_INSIDE = 0.5
_ODD = 0.6
_NEAR_FENCE = 0.9
_WELL_OUTSIDE = 1.5
_HISTORY = 32
_REMEMBERED = 4096


class Roll(Protocol):
    @property
    def steps(self) -> float:
        """Those that the run's tokens come to for the average node."""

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
    brought: Violations = field(default_factory=lambda: Violations(10 * FRAME_HALF_LIFE))
    """By accused, kind and accuser."""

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
            violations.counts = {key: count for key, count in violations.counts.items() if not key.startswith(peer)}


@dataclass
class Finding:
    verdict: Verdict = "unheard"
    auditors: dict[str, Opinion] = field(default_factory=dict)
    witnesses: dict[str, float] = field(default_factory=dict)
    tolerance: float | None = None
    """How far from an auditor's result the frame could be."""
    offset_tolerance: float | None = None
    """The same for its mean row."""
    leads: tuple[Signed, ...] = ()
    """The frames that an odd but honest one was computed from. The lie may be among them."""


@dataclass(frozen=True)
class _Case:
    submit: Submit
    receipt: Receipt
    age_steps: float

    @property
    def accused(self) -> str:
        return self.submit.receipt.signer


_Key = tuple[str, str, bytes, int, bool]
Orders = list[tuple[str, Frame]]
Hearing = Generator[Orders, Sequence[Opinion | None], Finding]


class Tribunal:
    def __init__(self, manifest: Manifest, roll: Roll, record: Dossier, seed: int) -> None:
        self.record, config = record, manifest.sentinel
        self._unsettled_steps = 2 * manifest.averaging.parts / manifest.averaging.rounds_per_step
        self._config, self._roll, self._random = config, roll, random.Random(seed)
        self._honest: defaultdict[tuple[int, str], deque[float]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self._heard: OrderedDict[_Key, None] = OrderedDict()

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
        if record.withheld.of(peer) > 2 * limit:
            return "quarantine", "auditors could not get its work from it."
        return None

    def hear(self, submit: Submit, receipt: Receipt, payload: bytes, age_steps: float = 0.0) -> Hearing:
        """The caller has checked the receipt, and that it is recent. The accuser is whoever it was addressed to."""
        accused, flagged, finding = submit.receipt.signer, submit.is_flag, Finding()
        accuser, terms = receipt.to, receipt.terms
        if terms.kind == "share" and not (terms.value and flagged):
            return finding  # A share with no weight is from a copy that says it is behind, and moves nobody.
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
        elif flagged and has_peers and audited not in ("forged", "far_out", "gross", "drifted", "withheld"):
            order = Review(receipt=submit.receipt, tokens_bytes=submit.tokens_bytes)
            seen = yield from self._review(accuser, accused, receipt, Frame(order, payload), finding)
        finding.verdict = self._rule(_Case(submit, receipt, age_steps), audited, seen)
        if audited == "sound" and (seen == "outside" or submit.check == "trace"):
            finding.leads = next(o.inputs for o in finding.auditors.values() if o.finding == "measured")[-1:]
        return finding

    @property
    def _has_settled(self) -> bool:
        """At first the weights change so fast that a slow replica is as far off as a liar."""
        return self._roll.steps >= self._unsettled_steps

    def _rule(self, case: _Case, audited: str, seen: str) -> Verdict:
        record, limit, is_flag = self.record, self._config.violations, case.submit.is_flag
        if audited == "withheld":
            # A sender forgets its frames when it restarts, and an accuser can wait for that.
            record.withheld.add(case.accused, self._within_reach(case, "withheld", 1, 1.25 * limit))
            return "withheld"
        if audited != "unheard":
            record.withheld.add(case.accused, -0.25)
        if audited == "forged":
            record.grave.add(case.accused, limit)
            return "lied"
        if audited in ("gross", "far_out"):
            self._charge(case, record.grave, limit if audited == "far_out" and is_flag else limit / 2)
            return "lied"
        if seen == "inside":
            record.minor.add(case.receipt.to, 0.5)
            return "baseless"
        if audited == "drifted":
            self._charge(case, record.grave, 0.5, _FRESH_DRIFT_STEPS)
            self._charge(case, record.minor, 0.75, _FRESH_DRIFT_STEPS)
            return "lied"
        if audited == "slight" and seen in ("outside", "odd"):
            self._charge(case, record.grave, 0.25)
            self._charge(case, record.minor, 0.75)
            return "lied"
        if audited in ("sound", "slight"):
            return "cleared"
        is_share = case.receipt.terms.kind == "share"
        if seen == "outside" and (is_share or not self._config.audits):
            self._charge(case, record.shares if is_share else record.minor, 0.5 if is_share else 1)
            return "upheld"
        if audited == "contested" or (is_flag and seen in ("unheard", "outside")):
            record.disputed.add(case.accused, 1 if is_flag else limit / 2)
            return "disputed"
        return "cleared" if is_flag else "unheard"

    def _charge(self, case: _Case, violations: Violations, amount: float, fresh_steps: int = FRESH_STEPS) -> None:
        """The weights have moved on since an old frame, so one accuser could frame a node by hoarding them."""
        if not self._has_settled:
            return
        if case.age_steps > fresh_steps:
            amount = self._within_reach(case, "old", amount, self._config.violations / 2)
        violations.add(case.accused, amount)

    def _within_reach(self, case: _Case, what: str, amount: float, most: float) -> float:
        """As much of `amount` as keeps what this accuser has brought against the accused within `most`."""
        key, brought = f"{case.accused}/{what}/{self._roll.voice(case.receipt.to)}", self.record.brought
        amount = max(0.0, min(amount, most - brought.of(key)))
        brought.add(key, amount)
        return amount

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
            heard = finding.auditors.values()
            if heard and not is_odd and all(_is_within(o, near) and o.offset <= _MIN_DRIFT for o in heard):
                break
        if not finding.auditors:
            return "unheard"
        measured = [opinion for opinion in finding.auditors.values() if opinion.finding == "measured"]
        spread = _spread([opinion.sketch for opinion in measured], mismatch)
        if self._has_settled and (apart := _spread([opinion.centre for opinion in measured], _offset)) is not None:
            finding.offset_tolerance = max(_MIN_DRIFT, _DRIFT * apart)
        honest = max(spread or 0.0, usual or 0.0) or _FIRST_GUESS
        slight, finding.tolerance = max(_MIN_SLIGHT, _SLIGHT * honest), max(_MIN_GROSS, _GROSS + honest)
        tests: dict[str, Callable[[Opinion], bool]] = {
            "forged": lambda opinion: opinion.finding == "forged",
            "withheld": lambda opinion: opinion.finding == "withheld",
            "far_out": lambda opinion: opinion.finding == "measured" and opinion.distance > _FAR_OUT,
            "gross": lambda opinion: not _is_within(opinion, finding.tolerance or 0.0),
            "drifted": lambda opinion: opinion.offset > (finding.offset_tolerance or math.inf),
            "slight": lambda opinion: not _is_within(opinion, slight),
        }
        if measured:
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
        panel = self._panel(receipt.to_stage, accuser, accused)
        opinions = yield [(juror, order) for juror in panel]
        finding.witnesses = {j: o.distance for j, o in zip(panel, opinions, strict=True) if o is not None}
        if _carries((excess < _WELL_INSIDE for excess in finding.witnesses.values()), 2):
            return "inside"
        if _carries((excess >= _NEAR_FENCE for excess in finding.witnesses.values()), 1):
            return "outside"
        if _carries((excess >= _ODD for excess in finding.witnesses.values()), 2):
            return "odd"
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
            if not self._roll.has_held(signed.signer, _stage_of(signed)):
                return Opinion(finding="forged")
        return opinion

    def _is_new(self, key: _Key) -> bool:
        """A refused microbatch is tried again through other nodes, and must not count once for each."""
        if key in self._heard:
            return False
        self._heard[key] = None
        if len(self._heard) > _REMEMBERED:
            self._heard.popitem(last=False)
        return True


def _stage_of(signed: Signed) -> int:
    try:
        return Receipt.unpack(signed.body).stage
    except BadFrame:
        return -1


def _carries(votes: Iterable[bool], quorum: int) -> bool:
    cast = list(votes)
    return 2 * sum(cast) > len(cast) and sum(cast) >= quorum


def _is_within(opinion: Opinion, tolerance: float) -> bool:
    return opinion.finding == "measured" and opinion.distance <= tolerance and opinion.loss_error <= _GROSS_LOSS_ERROR


def _offset(a: Values, b: Values) -> float:
    return float(np.sqrt(np.square(a.astype(np.float64) - b).mean()))


def _spread(packed: Sequence[bytes], apart: Callable[[Values, Values], float]) -> float | None:
    """How far apart honest replicas are on this very input: the radius within which most auditors find most others."""
    size = median_low(map(len, packed)) if packed else 0
    results = [np.frombuffer(data, "<f4") for data in packed if len(data) == size and size and not size % 4]
    results = [result for result in results if np.isfinite(result).all()]
    if len(results) < 2:
        return None
    return median_low(sorted(apart(a, b) for b in results)[len(results) // 2] for a in results)
