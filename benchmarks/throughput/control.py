"""What it costs to be in a swarm, apart from training, as the swarm grows."""

import time
from collections import Counter
from statistics import fmean

import psutil

from benchmarks.cluster import Cluster, Daemon, processor_s, threads_ms
from benchmarks.command import Figures, say
from benchmarks.throughput.ours import Swarms

KINDS = ("beat", "control", "dht")
"""Heartbeats, reports and their answers, and claims."""
_SETTINGS = {
    "stages": 2,
    "model.layers": 2,
    "model.width": 32,
    "model.heads": 2,
    "model.kv_heads": 2,
    "model.context": 32,
    "pipeline.tokens_per_step": 2048,
    "checkpoint_s": 3600,
}
"""In two stages, 32 workers are twice as many as it takes to fill every node's set of neighbours."""
_PACE = ("--max-speed", "32")
"""A microbatch in two seconds: enough to keep every tally changing."""
_JOINING_AT_ONCE = 4
_SETTLE_S = 10.0


def measure(swarms: Swarms, sizes: tuple[int, ...]) -> Figures:
    """One swarm grows through the sizes."""
    figures: Figures = {}
    with swarms.cluster(_SETTINGS) as cluster:
        coordinator, workers = cluster.coordinator(), 0
        for size in sizes:
            while workers < size:
                for _ in range(count := min(_JOINING_AT_ONCE, size - workers)):
                    cluster.worker(*_PACE)
                workers += count
                _wait_for_workers(cluster, workers)
            time.sleep(_SETTLE_S)
            watched = _watch(cluster, coordinator, 2 * swarms.race.seconds)
            figures |= say({f"{name}_{size}": value for name, value in watched.items()})
    return figures


def _watch(cluster: Cluster, coordinator: Daemon, seconds: float) -> Figures:
    """Rates are of bytes sent, less libp2p's own overhead."""
    began, before, heard = time.monotonic(), _sent(cluster), _hearings(cluster)
    before_s, before_ms = processor_s([coordinator]), threads_ms(coordinator)
    busy = psutil.cpu_percent(seconds) / 100
    after, elapsed_s = _sent(cluster), time.monotonic() - began
    own, *workers = ({k: (after[peer][k] - sent[k]) / elapsed_s for k in KINDS} for peer, sent in before.items())
    return {
        **{f"{kind}_bytes_per_s": fmean(rates[kind] for rates in workers) for kind in KINDS},
        "all_control_bytes_per_s": fmean(sum(rates.values()) for rates in workers),
        "most_control_bytes_per_s": max(sum(rates.values()) for rates in workers),
        **{f"coordinator_{kind}_bytes_per_s": own[kind] for kind in ("control", "dht")},
        "coordinator_cores": (processor_s([coordinator]) - before_s) / elapsed_s,
        "coordinator_loop_cores": max((threads_ms(coordinator) - before_ms).values()) / 1000 / elapsed_s,
        "hearings_per_s": (_hearings(cluster) - heard) / elapsed_s,
        "machine_busy": busy,
    }


def _wait_for_workers(cluster: Cluster, count: int) -> None:
    cluster.wait(lambda: sum(peer.state == "training" for peer in cluster.status().peers) >= count, "workers", 600)


def _hearings(cluster: Cluster) -> int:
    status = cluster.status()
    return sum(status.audits.values()) + sum(status.flags.values())


def _sent(cluster: Cluster) -> dict[str, Counter[str]]:
    """The coordinator's come first."""
    status = cluster.status()
    if away := [peer.name for peer in status.peers if peer.state != "training"]:
        raise RuntimeError(f"{', '.join(away)} stopped training. This machine may be too slow for so many workers")
    workers = {peer.id: Counter(peer.totals.sent_bytes) for peer in status.peers}
    return {status.run: Counter(status.coordinator_sent_bytes)} | workers
