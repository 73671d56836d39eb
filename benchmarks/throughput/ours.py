"""Timing real swarms."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cluster import Cluster, Daemon
from benchmarks.forks import ForkServer
from benchmarks.throughput.links import LINKS, LinkKind
from benchmarks.throughput.race import Mark, Race, speed_of, tokens_to_loss
from node.live import Live

_READ_S = 0.5
_PATIENCE_S = 3600.0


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

    def speed(self, link: LinkKind) -> dict[str, float]:
        with self.training(link) as cluster:
            speed, peers = timed(cluster, self.race.seconds), cluster.status().peers
        return {"tokens_per_s": speed, "busy": max(peer.utilisation for peer in peers)}

    def tokens_to_loss(self, target: float, eval_steps: int, most: int) -> float | None:
        """Training goes on during an evaluation, which therefore counts as of its middle."""
        marks: list[Mark] = []
        with self.training(LINKS["loopback"]) as cluster:
            for goal in range(0, most + 1, eval_steps * cluster.manifest.pipeline.tokens_per_step)[1:]:
                before = _wait_for_tokens(cluster, goal)
                loss = Live(cluster.folder).evaluate().loss
                marks.append(Mark(time.monotonic(), (before + _trained(cluster)) // 2, loss))
                if (tokens := tokens_to_loss(marks, target)) is not None:
                    return tokens
        return None

    def with_replicas(self, link: LinkKind, tokens: int) -> dict[str, float]:
        """A whole run of two replicas a stage. Its speed is that of the middle, after start-up and before the drain."""
        with self.training(link, 2, {"tokens": tokens, "eval_tokens": 32_768}) as cluster:
            _wait_for_tokens(cluster, tokens // 10)
            marks = []
            while (status := cluster.status()).tokens < 0.9 * tokens:
                marks.append(Mark(time.monotonic(), status.tokens))
                time.sleep(_READ_S)
            sent = [peer.totals.sent_bytes for peer in status.peers]
            end = cluster.wait(
                lambda: s if (s := cluster.status()).phase == "finished" else None, "the end", _PATIENCE_S
            )
        assert end.val_loss is not None
        return {
            "tokens_per_s": speed_of(marks),
            "loss": end.val_loss,
            "total_bytes_per_token": end.total_bytes_per_token,
            "averaging_bytes_per_token": sum(each.get("average", 0) for each in sent) / status.tokens,
            "rounds_per_step": sum(p.totals.averaging_rounds for p in end.peers)
            / sum(p.totals.steps for p in end.peers),
        }

    def uneven(self, stage: int, slow_tokens_per_s: float) -> float:
        """Of their sum, what two replicas of `stage` deliver when one is paced to three times the other."""
        paces = (slow_tokens_per_s, 3 * slow_tokens_per_s)
        with self.cluster({"sentinel.reserve": "first" if stage else "last"}) as cluster:
            cluster.coordinator("--wait-for", "3")
            for pace in paces:
                cluster.worker("--max-speed", str(pace), invite=cluster.invite("paced", owner=False))
            cluster.wait(lambda: len(cluster.of_stage(stage)) == len(paces), "the paced workers to take their stage")
            cluster.worker()
            return timed(cluster, 2 * self.race.seconds) / sum(paces)


def timed(cluster: Cluster, seconds: float) -> float:
    """Tokens a second, once the swarm has taken two steps."""
    _wait_for_tokens(cluster, 2 * cluster.manifest.pipeline.tokens_per_step)
    marks, ends_at = [], time.monotonic() + seconds
    while time.monotonic() < ends_at:
        marks.append(Mark(time.monotonic(), cluster.status().tokens))
        time.sleep(_READ_S)
    return speed_of(marks)


def processor_s(daemons: Sequence[Daemon]) -> float:
    """That these daemons and their p2pd have used."""
    return sum(sum(process.cpu_times()[:2]) for daemon in daemons for process in daemon.family())


def _wait_for_tokens(cluster: Cluster, goal: int) -> int:
    return cluster.wait(lambda: t if (t := cluster.status().tokens) >= goal else None, "training", _PATIENCE_S)


def _trained(cluster: Cluster) -> int:
    return cluster.status().tokens
