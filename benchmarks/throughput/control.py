"""What it costs to be in a swarm, apart from training, as the swarm grows."""

import time
from collections import Counter
from statistics import fmean

from benchmarks.cluster import Cluster, processor_s
from benchmarks.throughput.ours import Swarms

KINDS = ("beat", "control", "dht")
"""Heartbeats, reports to the coordinator, and claims."""
_SETTINGS = {
    "stages": 4,
    "model.width": 32,
    "model.heads": 2,
    "model.kv_heads": 2,
    "model.context": 32,
    "pipeline.tokens_per_step": 512,
    "checkpoint_s": 3600,
}
_PACE = ("--max-speed", "64")
"""A microbatch a second: enough to keep every tally changing."""
_JOINING_AT_ONCE = 4
_SETTLE_S = 15.0


def measure(swarms: Swarms, sizes: tuple[int, ...]) -> dict[str, float]:
    """One swarm grows through the sizes. Rates are bytes a second that a worker sends, less libp2p's own overhead."""
    figures: dict[str, float] = {}
    with swarms.cluster(_SETTINGS) as cluster:
        coordinator, workers = cluster.coordinator(), 0
        for size in sizes:
            while workers < size:
                for _ in range(count := min(_JOINING_AT_ONCE, size - workers)):
                    cluster.worker(*_PACE)
                workers += count
                _wait_for_workers(cluster, workers)
            time.sleep(_SETTLE_S)
            began, before, before_s = time.monotonic(), _sent(cluster), processor_s([coordinator])
            time.sleep(3 * swarms.race.seconds)
            elapsed_s = time.monotonic() - began
            rates = [
                {k: (sent[k] - before[peer][k]) / elapsed_s for k in KINDS} for peer, sent in _sent(cluster).items()
            ]
            figures |= {f"{kind}_bytes_per_s_{size}": fmean(rate[kind] for rate in rates) for kind in KINDS}
            figures[f"all_control_bytes_per_s_{size}"] = fmean(sum(rate.values()) for rate in rates)
            figures[f"most_control_bytes_per_s_{size}"] = max(sum(rate.values()) for rate in rates)
            figures[f"coordinator_cores_{size}"] = (processor_s([coordinator]) - before_s) / elapsed_s
    return figures


def _wait_for_workers(cluster: Cluster, count: int) -> None:
    cluster.wait(lambda: sum(peer.state == "training" for peer in cluster.status().peers) >= count, "workers", 600)


def _sent(cluster: Cluster) -> dict[str, Counter[str]]:
    return {peer.id: Counter(peer.totals.sent_bytes) for peer in cluster.status().peers}
