"""Timing real swarms."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cluster import SWARM, Cluster
from benchmarks.forks import ForkServer
from benchmarks.throughput.links import LinkKind
from benchmarks.throughput.race import Mark, Race, speed_of, tokens_to_loss
from benchmarks.throughput.turns import READ_S, Contender

_STALL_S = 300.0
_LIGHT: dict[str, Any] = {"model.width": 32, "model.layers": 2}
"""For paced workers, so that the machine is never what holds them back."""


@dataclass(frozen=True)
class Swarms:
    race: Race
    forks: ForkServer

    @contextmanager
    def cluster(self, changes: Mapping[str, Any] | None = None) -> Iterator[Cluster]:
        with (
            tempfile.TemporaryDirectory() as root,
            Cluster(Path(root), self.race.settings(changes), self.race.data, forks=self.forks) as cluster,
        ):
            yield cluster

    @contextmanager
    def training(
        self, link: LinkKind, replicas: int = 1, changes: Mapping[str, Any] | None = None
    ) -> Iterator[Cluster]:
        """Every daemon has a machine of its own."""
        count = replicas * self.race.manifest.stages
        with link.machines(1 + count) as (home, *machines), self.cluster(changes) as cluster:
            cluster.coordinator("--wait-for", str(count), machine=home)
            for machine in machines:
                cluster.worker(machine=machine)
            yield cluster

    @contextmanager
    def running(self, link: LinkKind) -> Iterator[Contender]:
        with self.training(link) as cluster:
            yield as_contender(cluster)

    def speed(self, link: LinkKind) -> tuple[float, float]:
        """Tokens a second with the machine to itself, and the share of the time in which its busier node computed."""
        with self.training(link) as cluster:
            return timed(cluster, self.race.seconds), max(peer.utilisation for peer in cluster.status().peers)

    def tokens_to_loss(self, link: LinkKind, target: float, eval_steps: int, most: int) -> float | None:
        marks: list[Mark] = []
        with self.training(link) as cluster:
            for goal in range(0, most + 1, eval_steps * cluster.manifest.pipeline.tokens_per_step)[1:]:
                as_contender(cluster).wait_for(goal)
                marks.append(_evaluate(cluster))
                if (tokens := tokens_to_loss(marks, target)) is not None:
                    return tokens
        return None

    def uneven(self, stage: int, slow_tokens_per_s: float) -> float:
        """Of their sum, what two replicas of `stage` deliver when one is paced to three times the other."""
        paces = (slow_tokens_per_s, 3 * slow_tokens_per_s)
        with self.cluster(_LIGHT | {"sentinel.reserve": "first" if stage else "last"}) as cluster:
            cluster.coordinator("--wait-for", "3")
            for pace in paces:
                cluster.worker("--max-speed", str(pace), invite=cluster.invite("paced", owner=False))
            cluster.wait(lambda: len(cluster.of_stage(stage)) == len(paces), "the paced workers to take their stage")
            cluster.worker()
            return timed(cluster, 2 * self.race.seconds) / sum(paces)


def as_contender(cluster: Cluster) -> Contender:
    marks: list[Mark] = []

    def read() -> list[list[Mark]]:
        status = cluster.status()
        marks.append(Mark(time.monotonic(), status.tokens))
        stood_s = marks[-1].time - next(mark.time for mark in marks if mark.tokens == status.tokens)
        if status.phase != "finished" and (stood_s > _STALL_S or any(each.process.poll() for each in cluster.daemons)):
            raise RuntimeError("the swarm has failed:\n" + "\n".join(daemon.log[-3000:] for daemon in cluster.daemons))
        return [marks]

    return Contender(cluster.daemons, read)


def timed(cluster: Cluster, seconds: float) -> float:
    """Tokens a second with the machine to itself, once the swarm has taken two steps."""
    as_contender(cluster).wait_for(2 * cluster.manifest.pipeline.tokens_per_step)
    read, ends_at = as_contender(cluster).read, time.monotonic() + seconds
    while time.monotonic() < ends_at:
        read()
        time.sleep(READ_S)
    return speed_of(*read())


def _evaluate(cluster: Cluster) -> Mark:
    """Training goes on meanwhile, so it counts as of its end, which is to our disadvantage."""
    argv = [*cluster.daemons[0].machine.prefix, *SWARM, "eval", str(cluster.folder.path), "--json"]
    loss = json.loads(subprocess.check_output(argv))["val_loss"]
    (first,) = cluster.of_stage(0)
    return Mark(time.monotonic(), round(first.metric("swarm_worker_tokens_total")), loss)
