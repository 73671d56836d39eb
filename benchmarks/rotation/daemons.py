"""What rotation costs real daemons, in training and in serving.

At the default interval the cost is far below the noise of a short run. So each measurement is also made at a much
shorter interval, and its excess over the runs with no rotation is scaled back.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch

from benchmarks.cluster import Cluster
from node.live import Live
from node.llama.pretrained import Pretrained
from node.prompts import Vocabulary
from protocol.manifest import RotationConfig
from protocol.messages.serving import Generate, Sampling

_DEFAULT_S = RotationConfig().interval_s
_QUIET = {"checkpoint_s": 3600, "eval_s": 0}
_WARM_UP_TOKENS = 20_000
_PROMPT = "The three most useful things to know about gravity are"
_GREEDY = Generate(max_tokens=48, sampling=Sampling(temperature=0.0), seed=0)


@dataclass(frozen=True)
class _Cost:
    token_s: float
    memory_bytes: float
    """The workers' resident memory together: the median over the time measured."""
    sent_bytes_per_s: float
    control_bytes_per_s: float


def measure_training(data: Sequence[Path], seconds: float) -> dict[str, float]:
    """The `tiny` preset, with one worker a stage."""

    def cost(interval_s: float) -> _Cost:
        with _swarm({"tokens": 10**9, "rotation.interval_s": interval_s}, data) as cluster:
            cluster.wait(lambda: cluster.status().tokens >= _WARM_UP_TOKENS, "training to begin", timeout_s=600)

            def tokens() -> int:
                time.sleep(0.2)
                return int(cluster.daemons[1].metric("swarm_worker_tokens_total"))

            return _watch(cluster, tokens, seconds)

    fast_s = 1.0
    first, usual, fast, last = map(cost, (0, _DEFAULT_S, fast_s, 0))
    off_s, scale = fmean([first.token_s, last.token_s]), fast_s / _DEFAULT_S
    # The coordinator's answer is no larger than the request, which carries a ticket and a grant.
    key_bytes_per_s = 2 * scale * (fast.control_bytes_per_s - first.control_bytes_per_s)
    return {
        "time_overhead": usual.token_s / off_s - 1,
        "time_overhead_scaled": scale * (fast.token_s / off_s - 1),
        "time_noise": abs(first.token_s - last.token_s) / off_s,
        "bandwidth_overhead": key_bytes_per_s / usual.sent_bytes_per_s,
        "key_bytes_per_node": key_bytes_per_s * _DEFAULT_S / 2,
        "memory_overhead": usual.memory_bytes / fmean([first.memory_bytes, last.memory_bytes]) - 1,
    }


def measure_serving(name: str, data: Sequence[Path], seconds: float) -> dict[str, float]:
    """Greedy generation over three daemons. With no rotation the model is not folded, so it has no skip matrices."""
    figures: dict[str, float] = {}

    def cost(interval_s: float) -> _Cost:
        with _swarm({"tokens": 0, "stages": 3, "rotation.interval_s": interval_s}, data, Pretrained(name)) as cluster:
            cluster.wait(lambda: cluster.status().phase == "serving", "the run to serve", timeout_s=900)
            live, count = Live(cluster.folder), 0
            prompt = Vocabulary.of(cluster.folder, cluster.manifest).encode(_PROMPT)

            def tokens() -> int:
                nonlocal count
                count += len(list(live.generate(_GREEDY, prompt)))
                return count

            measured = _watch(cluster, tokens, seconds)
            if interval_s == fast_s:
                figures.update(_against_transformers(name, live, prompt), serving_rotations=cluster.status().rotations)
            return measured

    fast_s = 3.0
    first, usual, fast, last = map(cost, (0, _DEFAULT_S, fast_s, 0))
    off_s = fmean([first.token_s, last.token_s])
    return figures | {
        "serving_token_s": off_s,
        "serving_latency_overhead": usual.token_s / off_s - 1,
        "serving_latency_overhead_3s": fast.token_s / off_s - 1,
        "serving_latency_noise": abs(first.token_s - last.token_s) / off_s,
        "serving_memory_overhead": usual.memory_bytes / fmean([first.memory_bytes, last.memory_bytes]) - 1,
    }


@contextmanager
def _swarm(changes: Mapping[str, object], data: Sequence[Path], start: Pretrained | None = None) -> Iterator[Cluster]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        Cluster(Path(scratch), {**_QUIET, **changes}, data, start=start) as cluster,
    ):
        cluster.coordinator()
        for _ in range(cluster.manifest.stages):
            cluster.worker("--threads", "1")
        yield cluster


def _watch(cluster: Cluster, tokens: Callable[[], int], seconds: float) -> _Cost:
    """`tokens` lets some work pass, and returns the count so far."""

    def sent() -> tuple[int, int]:
        totals = [peer.totals.sent_bytes for peer in cluster.status().peers]
        return sum(sum(kinds.values()) for kinds in totals), sum(kinds.get("control", 0) for kinds in totals)

    first = last = tokens()
    began, before, memory = time.monotonic(), sent(), []
    while (elapsed_s := time.monotonic() - began) < seconds:
        last = tokens()
        memory.append(sum(worker.family()[0].memory_info().rss for worker in cluster.daemons[1:]))
    total, control = ((after - earlier) / elapsed_s for after, earlier in zip(sent(), before, strict=True))
    return _Cost(elapsed_s / (last - first), median(memory), total, control)


@torch.no_grad()
def _against_transformers(name: str, live: Live, prompt: list[int]) -> dict[str, float]:
    from transformers import AutoModelForCausalLM

    ours = list(live.generate(_GREEDY, prompt))
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    theirs = reference(torch.tensor([prompt + ours])).logits[0].numpy()
    # Greedy texts are the same exactly if each of our tokens is their likeliest after the ones before.
    same = np.array(ours) == theirs[len(prompt) - 1 : -1].argmax(-1)
    return {
        "pretrained_logit_error": float(np.abs(live.logits(prompt + ours) - theirs).max()),
        "pretrained_same_greedy_share": float(same.mean()),
    }
