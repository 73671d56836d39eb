"""Taking workers away from a running swarm and sending new ones, and timing how it copes."""

import random
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.cluster import Cluster, Daemon


@dataclass
class _Frozen:
    worker: Daemon
    at: float
    unaware: list[Daemon]
    """Its neighbours in the pipeline that have not yet given it up."""


class Disturber:
    """Every `interval_s` it kills or freezes a worker, in turn, and starts a new one. Call `tick` often."""

    def __init__(self, cluster: Cluster, options: Sequence[str], interval_s: float, seed: int) -> None:
        self.faults = 0
        self.stragglers = 0
        """Newcomers that had not trained by the time of the next fault."""
        self.join_s: list[float] = []
        """From starting each newcomer's process to the coordinator hearing of its first token."""
        self.route_around_s: list[float] = []
        """From each freeze to the last of its neighbours giving it up."""
        self._cluster, self._options, self._interval_s = cluster, options, interval_s
        self._random = random.Random(seed)
        self._due = time.monotonic() + interval_s
        self._joining: list[Daemon] = []
        self._frozen: _Frozen | None = None

    def tick(self, spared: Sequence[Daemon] = ()) -> None:
        now = time.monotonic()
        for worker in [w for w in self._joining if (peer := self._cluster.peer(w)) and peer.tokens]:
            self._joining.remove(worker)
            self.join_s.append(now - worker.started_at)
        if (frozen := self._frozen) is not None and frozen.unaware:
            frozen.unaware = [w for w in frozen.unaware if f"{frozen.worker.peer_id} has been silent" not in w.log]
            if not frozen.unaware:
                self.route_around_s.append(now - frozen.at)
        if now >= self._due:
            self._due += self._interval_s
            self._strike(spared)

    def _strike(self, spared: Sequence[Daemon]) -> None:
        self.stragglers += len(self._joining)
        self._joining.clear()
        if self._frozen is not None:
            if self._frozen.unaware:
                self.route_around_s.append(time.monotonic() - self._frozen.at)
            self._frozen.worker.kill()
            self._frozen = None
        stages = [self._cluster.of_stage(stage) for stage in range(self._cluster.manifest.stages)]
        victims = [(stage, w) for stage, workers in enumerate(stages) for w in workers if w not in spared]
        if victims:
            stage, victim = self._random.choice(victims)
            if self.faults % 2:
                victim.signal_all(signal.SIGSTOP)
                neighbours = [w for other, workers in enumerate(stages) if abs(other - stage) == 1 for w in workers]
                self._frozen = _Frozen(victim, time.monotonic(), neighbours)
            else:
                victim.kill()
            self.faults += 1
        self._joining.append(self._cluster.worker(*self._options))
