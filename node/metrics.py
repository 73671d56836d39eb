"""Prometheus metrics, built at each scrape from what the daemons already know."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric

from node.status import GONE, Status
from protocol.messages.control import Report, WorkerStats

Labels = Mapping[str, str]

_WORK = {
    "tokens": ("tokens", "Tokens that went forward and backward through the node"),
    "steps": ("steps", "Optimiser steps"),
    "stale_microbatches": ("stale_microbatches", "Microbatches whose weight gradient came too late to use"),
    "retries": ("retries", "Microbatches sent again to another node"),
    "averaging_rounds": ("averaging_rounds", "Averaging rounds completed"),
    "busy_s": ("busy_seconds", "Time spent computing"),
    "window_full_s": ("window_full_seconds", "Time spent idle with work waiting, because the window was full"),
}


def worker_metrics(report: Report, run_tokens: int) -> Iterator[Metric]:
    where = {"state": report.state, "stage": "" if report.stage is None else str(report.stage)}
    yield _gauge("worker_info", "The node's state and stage", [(where, 1)])
    yield _gauge("worker_run_tokens", "The run's token count as this node knows it", [({}, run_tokens)])
    yield _gauge("worker_capacity_tokens_per_second", "Speed if it never waited", [({}, report.tokens_per_s)])
    yield _gauge("worker_loss", "Recent training loss in nats per token, on the first stage", [({}, report.loss)])
    yield from _work("worker", [({}, report.stats)])


def coordinator_metrics(status: Status) -> Iterator[Metric]:
    stages = [({"stage": str(index)}, stage) for index, stage in enumerate(status.stages)]
    peers = [
        ({"peer": peer.id, "name": peer.name, "stage": "" if peer.stage is None else str(peer.stage)}, peer)
        for peer in status.peers
        if peer.state not in GONE
    ]
    yield _gauge("run_info", "The run and its phase", [({"run": status.run, "phase": status.phase}, 1)])
    yield _counter("tokens", "Tokens trained, rewound ones included", [({}, status.tokens + status.tokens_rewound)])
    yield _gauge("progress_tokens", "Tokens that count towards the budget", [({}, status.tokens)])
    yield _counter("dropped_tokens", "Tokens that were started, and do not count", [({}, status.tokens_dropped)])
    yield _gauge("budget_tokens", "The run ends at this many tokens", [({}, status.budget)])
    yield _gauge("loss", "Recent training loss in nats per token", [({}, status.loss)])
    yield _gauge("heldout_loss", "The last held-out loss in nats per token", [({}, status.val_loss)])
    yield _gauge("stage_replicas", "Nodes that are training", [(labels, s.replicas) for labels, s in stages])
    yield _gauge("stage_snapshot_age_seconds", "Age of the owner's copy", [(k, s.snapshot_age_s) for k, s in stages])
    yield from _work("peer", [(labels, peer.totals) for labels, peer in peers])


def _work(prefix: str, nodes: list[tuple[Labels, WorkerStats]]) -> Iterator[Metric]:
    for field, (name, text) in _WORK.items():
        yield _counter(f"{prefix}_{name}", text, [(labels, getattr(stats, field)) for labels, stats in nodes])
    sent = [({**labels, "kind": kind}, n) for labels, stats in nodes for kind, n in stats.sent_bytes.items()]
    yield _counter(f"{prefix}_sent_bytes", "Bytes sent, without libp2p's own overhead", sent)
    bad = [({**labels, "reason": reason}, n) for labels, stats in nodes for reason, n in stats.bad_frames.items()]
    yield _counter(f"{prefix}_bad_frames", "Frames, streams and records that were refused", bad)


def _gauge(name: str, text: str, samples: Iterable[tuple[Labels, float | None]]) -> Metric:
    return _family(Metric(f"swarm_{name}", text, "gauge"), "", samples)


def _counter(name: str, text: str, samples: Iterable[tuple[Labels, float | None]]) -> Metric:
    return _family(Metric(f"swarm_{name}", text, "counter"), "_total", samples)


def _family(metric: Metric, suffix: str, samples: Iterable[tuple[Labels, float | None]]) -> Metric:
    for labels, value in samples:
        if value is not None:
            metric.add_sample(metric.name + suffix, dict(labels), value)
    return metric
