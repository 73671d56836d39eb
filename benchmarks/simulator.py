"""A whole swarm in one process, under a virtual clock. It drives the same `Replica` as the daemon, and is repeatable.

One unit of time is what a node of speed 1 takes for one microbatch, forward and backward.
"""

import hashlib
import heapq
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from statistics import fmean

import torch

from protocol.compute import CPU, Compute
from protocol.framing import Frame, Lane
from protocol.identity import Identity
from protocol.manifest import Manifest
from protocol.messages.training import Share
from protocol.replica import WORK_SHARE, Replica, Seat
from protocol.samples import Sampler
from protocol.seeds import derive_seed
from protocol.shards import Tokens
from protocol.snapshot import Mean


def made_up_identity(label: str) -> Identity:
    return Identity(hashlib.sha256(label.encode()).digest())


RUN = made_up_identity("run")


@dataclass(frozen=True)
class Conditions:
    replicas: int = 1
    speeds: tuple[float, ...] = ()
    """Of the first replicas of every stage. The others have speed 1."""
    link_delay: float = 0.05
    averaging_delay_steps: float = 0.0
    """How many steps the average replica takes while a share travels."""
    compute: Compute = CPU


@dataclass
class Node:
    name: str
    replica: Replica
    speed: float
    busy: bool = False
    fed: int = 0
    payload_bytes: Counter[Lane] = field(default_factory=Counter)
    largest_share_bytes: int = 0
    busy_time: float = 0.0


class Simulator:
    def __init__(self, manifest: Manifest, sampler: Sampler, shards: Mapping[str, Tokens], conditions: Conditions):
        self.manifest, self.conditions = manifest, conditions
        self.now = 0.0
        self.losses: list[float] = []
        """Of each trained microbatch, in the order in which they ended."""
        self._sampler, self._shards = sampler, shards
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._shares: deque[tuple[float, Callable[[], None]]] = deque()
        """Those under way, each with the run's token count at which it arrives."""
        self._order = count()
        self._started = 0
        self._heldout_losses: list[float] = []
        self.stages = [self._stage(stage) for stage in range(manifest.stages)]
        self.nodes = {node.name: node for stage in self.stages for node in stage}
        for stage, following in zip(self.stages, [*self.stages[1:], []], strict=True):
            for node in stage:
                node.replica.pipeline.router.set_ready([other.name for other in following])
                node.replica.averager.set_partners([other.name for other in stage if other is not node])

    @property
    def tokens(self) -> int:
        return len(self.losses) * self.manifest.microbatch_tokens

    def train(self) -> None:
        """Train to the token budget, drain, and average each stage in full, as a real run does."""
        for node in self.stages[0]:
            self._work(node)
        self._run()
        if stuck := [node.name for node in self.nodes.values() if not node.replica.pipeline.drained]:
            raise RuntimeError(f"the pipeline stalled at {', '.join(stuck)} after {self.tokens:,} tokens")
        for stage in self.stages:
            first, *others = (node.replica.snapshot(self.now) for node in stage)
            mean = Mean(first.tensors["weights"], first.progress.weight)
            for other in others:
                mean.add(other.tensors["weights"], other.progress.weight)
            for node in stage:
                node.replica.replace_weights(torch.from_numpy(mean.values))

    def evaluate(self) -> float:
        """The held-out loss, through the pipeline and its codec."""
        self._heldout_losses.clear()
        node = self.stages[0][0]
        for sample in range(self._sampler.heldout_samples):
            tokens = self._sampler.cut(self._sampler.heldout(sample), self._shards)
            node.replica.pipeline.feed(sample, tokens, train=False)
            self._work(node)
            self._run()
        return fmean(self._heldout_losses) if self._heldout_losses else float("nan")

    def _stage(self, stage: int) -> list[Node]:
        """In the order of their ids, which is the order in which neighbours break ties."""
        identities = [made_up_identity(f"{stage}.{index}") for index in range(self.conditions.replicas)]
        identities.sort(key=lambda identity: identity.peer_id)
        return [self._node(stage, index, identity) for index, identity in enumerate(identities)]

    def _node(self, stage: int, index: int, identity: Identity) -> Node:
        seed = derive_seed(self.manifest.seed, f"{stage}.{index}")
        replica = Replica(self.manifest, stage, Seat(self.conditions.compute, seed, RUN.peer_id, identity))
        speed = self.conditions.speeds[index] if index < len(self.conditions.speeds) else 1.0
        replica.pipeline.service_s = 1 / speed
        return Node(identity.peer_id, replica, speed)

    def _after(self, delay: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + delay, next(self._order), action))

    def _run(self) -> None:
        while self._events or self._shares:
            if self._shares and (self._shares[0][0] <= self.tokens or not self._events):
                _, action = self._shares.popleft()
            else:
                self.now, _, action = heapq.heappop(self._events)
            action()

    def _work(self, node: Node) -> None:
        if node.busy:
            return
        self._collect(node)
        if node.replica.stage == 0:
            self._feed(node)
        node.replica.trainer.run_tokens = self.tokens
        done = node.replica.work(self.now)
        if done is None:
            self._collect(node)
        else:
            duration = WORK_SHARE[done] / node.speed
            node.busy = True
            node.busy_time += duration
            self._after(duration, partial(self._rest, node))

    def _rest(self, node: Node) -> None:
        node.busy = False
        self._work(node)

    def _feed(self, node: Node) -> None:
        manifest = self.manifest
        while node.fed <= manifest.window_of(0) and self._started * manifest.microbatch_tokens < manifest.tokens:
            tokens = self._sampler.cut(self._sampler.train(self._started), self._shards)
            node.replica.pipeline.feed(self._started, tokens)
            node.fed += 1
            self._started += 1

    def _collect(self, node: Node) -> None:
        for outcome in node.replica.pipeline.outcomes:
            node.fed -= outcome.train
            if outcome.loss is not None:
                (self.losses if outcome.train else self._heldout_losses).append(outcome.loss)
        node.replica.pipeline.outcomes.clear()
        for lane, peer, frame in node.replica.take_frames():
            node.payload_bytes[lane] += len(frame.payload)
            deliver = partial(self._deliver, lane, node.name, self.nodes[peer], frame)
            send = partial(self._after, self.conditions.link_delay, deliver)
            if isinstance(frame.message, Share):
                node.largest_share_bytes = max(node.largest_share_bytes, len(frame.payload))
                batch = self.conditions.replicas * self.manifest.pipeline.tokens_per_step
                self._shares.append((self.tokens + self.conditions.averaging_delay_steps * batch, send))
            else:
                send()

    def _deliver(self, lane: Lane, sender: str, node: Node, frame: Frame) -> None:
        node.replica.receive(lane, sender, frame, self.now)
        self._work(node)
