"""Where this worker stands, as it tells the coordinator, Prometheus and its log. It lasts as long as the process."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from node.worker.engine import Vitals
from protocol.credentials import State
from protocol.identity import Signed
from protocol.messages.control import Report, WorkerStats
from swarm.traffic import Traffic

log = logging.getLogger(__name__)

_TOTALS = [name for name in WorkerStats.model_fields if hasattr(Vitals, name)]


@dataclass
class Standing:
    traffic: Traffic
    incarnation: bytes = field(default_factory=lambda: secrets.token_bytes(8))
    state: State = "joining"
    stage: int | None = None
    addresses: tuple[str, ...] = ()
    note: str = ""
    loss: float | None = None
    run_tokens: int = 0
    drained: bool = False
    vitals: Vitals = field(default_factory=Vitals)
    _earlier: WorkerStats = field(default_factory=WorkerStats)

    def say(self, note: str) -> None:
        """What the node is waiting for. It is logged when it changes, and shown by `swarm status`."""
        if note and note != self.note:
            log.info("%s", note)
        self.note = note[:1000]

    def end_stage(self) -> None:
        self._earlier, self.vitals, self.loss, self.drained = self.stats(), Vitals(), None, False

    def stats(self) -> WorkerStats:
        totals = {name: getattr(self._earlier, name) + getattr(self.vitals, name) for name in _TOTALS}
        return WorkerStats(**totals, sent_bytes=dict(self.traffic.sent_bytes), bad_frames=dict(self.traffic.bad_frames))

    def report(self, tallies: Sequence[Signed] = (), *, gone: bool = False) -> Report:
        return Report(
            incarnation=self.incarnation,
            state=self.state,
            stage=self.stage,
            addresses=self.addresses,
            note=self.note,
            loss=self.loss,
            tokens_per_s=self.vitals.tokens_per_s,
            stats=self.stats(),
            tallies=tuple(tallies[:16]),
            drained=self.drained,
            gone=gone,
        )
