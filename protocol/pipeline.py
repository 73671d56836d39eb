"""One node's part in the pipeline, as a state machine: frames go in, `work` computes, and frames come out."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from protocol.errors import BadFrame
from protocol.framing import Frame
from protocol.manifest import Manifest
from protocol.messages import Abort, Backward, Forward
from protocol.payloads import Payloads
from protocol.routing import Router
from protocol.shards import Tokens
from protocol.trainer import Pass, Trainer

MAX_ATTEMPTS = 3
MAX_QUEUED = 256

Work = Literal["forward", "backward", "both", "step"]


@dataclass(frozen=True)
class Outcome:
    """How a microbatch that the first stage was fed ended. It has no loss if it was dropped."""

    sample: int
    train: bool
    loss: float | None


@dataclass(eq=False)
class _Microbatch:
    source: str | None
    """The peer that sent it, or None if it was fed to the first stage."""
    source_id: int
    train: bool
    tokens: Tokens
    z: Tensor | None
    forward: Pass | None = None
    payload: bytes = b""
    attempts: int = 0
    orphaned: bool = False
    """Its sender is gone, and will have retried it elsewhere."""


@dataclass(frozen=True)
class _Flight:
    microbatch: _Microbatch
    peer: str
    ahead: int
    sent_at: float


class Pipeline:
    def __init__(self, manifest: Manifest, stage: int, trainer: Trainer, seed: int) -> None:
        self.payloads = Payloads(manifest, trainer.compute.device, seed)
        self.router = Router(manifest.window_of(stage))
        self.outbox: list[tuple[str, Frame]] = []
        self.outcomes: list[Outcome] = []
        self.accepting = True
        self.service_s = 0.0
        """What one microbatch costs this node. The driver measures it."""
        self.retries = 0
        self._trainer = trainer
        self._first, self._last = stage == 0, stage == manifest.stages - 1
        self._per_sender = 2 * manifest.window_of(max(stage - 1, 0))
        self._queued: deque[_Microbatch] = deque()
        self._unsent: deque[_Microbatch] = deque()
        self._flights: dict[int, _Flight] = {}
        self._returned: deque[tuple[_Microbatch, Tensor, float]] = deque()
        self._next_id = 0
        self._last_id_from: dict[str, int] = {}

    @property
    def ready(self) -> bool:
        return self.accepting and (self._last or self.router.has_routes)

    @property
    def drained(self) -> bool:
        return not (self._queued or self._unsent or self._flights or self._returned)

    @property
    def stuck(self) -> bool:
        """Whatever it still holds has nowhere to go."""
        return not (self._last or self.router.has_routes or self._flights or self._returned)

    @property
    def window_is_full(self) -> bool:
        return bool(self._queued and self._flights) and not self._trainer.has_room

    def feed(self, sample: int, tokens: Tokens, *, train: bool = True) -> None:
        """Start a microbatch at the first stage. It ends as exactly one of `outcomes`."""
        self._queued.append(_Microbatch(None, sample, train, tokens, None))

    def receive(self, peer: str, frame: Frame, now: float) -> None:
        match frame.message:
            case Forward() as message if not self._first:
                self._on_forward(peer, message, frame.payload)
            case Backward() | Abort() as message:
                self._on_reply(peer, message, frame.payload, now)
            case _:
                raise BadFrame("unsolicited", frame.message.kind)

    def lost(self, peer: str, now: float) -> None:
        """The stream to `peer` broke, and with it all that was under way in either direction."""
        self._last_id_from.pop(peer, None)
        self._queued = deque(microbatch for microbatch in self._queued if microbatch.source != peer)
        held = [*self._unsent, *(f.microbatch for f in self._flights.values()), *(r[0] for r in self._returned)]
        for microbatch in held:
            microbatch.orphaned |= microbatch.source == peer
        for flight_id in [key for key, flight in self._flights.items() if flight.peer == peer]:
            self._retry(flight_id, now)

    def tick(self, now: float) -> None:
        for flight_id, flight in list(self._flights.items()):
            if now - flight.sent_at > self.router.deadline_s(flight.peer):
                self._retry(flight_id, now)

    def work(self, now: float) -> Work | None:
        """Do the most urgent piece of work, if any. Gradients go first: they free memory and cut staleness."""
        done: Work | None = None
        if self._trainer.step_is_due:
            self._trainer.step()
            done = "step"
        elif self._returned:
            self._backward(*self._returned.popleft())
            done = "backward"
        elif self._queued and not self._unsent and (self._trainer.has_room or not self._queued[0].train):
            microbatch = self._queued.popleft()
            self._forward(microbatch)
            done = "both" if self._last and microbatch.train else "forward"
        self._dispatch(now)
        return done

    def _on_forward(self, peer: str, message: Forward, payload: bytes) -> None:
        if message.id <= self._last_id_from.get(peer, -1):
            raise BadFrame("replayed")
        self._last_id_from[peer] = message.id
        theirs = sum(microbatch.source == peer for microbatch in self._queued)
        if not self.ready or theirs >= self._per_sender or len(self._queued) >= MAX_QUEUED:
            self.outbox.append((peer, Frame(Abort(id=message.id, retry=True))))
            return
        self._queued.append(_Microbatch(peer, message.id, message.train, *self.payloads.unpack_forward(payload)))

    def _on_reply(self, peer: str, message: Backward | Abort, payload: bytes, now: float) -> None:
        flight = self._flights.get(message.id)
        if flight is None or flight.peer != peer:
            raise BadFrame("unsolicited", "no such microbatch is out with this peer")
        microbatch = flight.microbatch
        if isinstance(message, Abort):
            del self._flights[message.id]
            self.router.failed(peer, now)
            if message.retry:
                self._unsent.append(microbatch)
            else:
                self._give_up(microbatch, retry=False)
            return
        if microbatch.train:
            self._returned.append((microbatch, self.payloads.unpack_gradient(payload), message.loss))
        else:
            self._finish(microbatch, message.loss, b"")
        del self._flights[message.id]
        trip_s, service_s = now - flight.sent_at, message.service_us / 1e6
        self.router.answered(peer, ahead=flight.ahead, trip_s=trip_s, service_s=service_s, now=now)

    def _forward(self, microbatch: _Microbatch) -> None:
        if microbatch.train:
            microbatch.forward = self._trainer.forward(microbatch.z, microbatch.tokens)
            output = microbatch.forward.output.detach()
        else:
            output = self._trainer.evaluate(microbatch.z, microbatch.tokens)
        if self._last:
            loss = float(output)
            if not math.isfinite(loss):
                self._give_up(microbatch, retry=False)
            elif microbatch.train:
                self._backward(microbatch, None, loss)
            else:
                self._finish(microbatch, loss, b"")
            return
        try:
            microbatch.payload = self.payloads.pack_forward(microbatch.tokens, output)
        except FloatingPointError:
            self._give_up(microbatch, retry=False)
        else:
            self._unsent.append(microbatch)

    def _backward(self, microbatch: _Microbatch, output_gradient: Tensor | None, loss: float) -> None:
        forward, microbatch.forward = microbatch.forward, None
        assert forward is not None
        gradient = self._trainer.backward(forward, output_gradient)
        try:
            self._finish(microbatch, loss, b"" if gradient is None else self.payloads.pack_gradient(gradient))
        except FloatingPointError:
            self._give_up(microbatch, retry=False)

    def _dispatch(self, now: float) -> None:
        while self._unsent and (peer := self.router.pick(now)) is not None:
            microbatch = self._unsent.popleft()
            self._flights[self._next_id] = _Flight(microbatch, peer, self.router.sent(peer), now)
            self.outbox.append((peer, Frame(Forward(id=self._next_id, train=microbatch.train), microbatch.payload)))
            self._next_id += 1
        if not (self._first or self._last or self.router.has_routes):
            # There is no way on from here. The first stage keeps its microbatches until there is one.
            while waiting := self._unsent or self._queued:
                self._give_up(waiting.popleft(), retry=True)

    def _retry(self, flight_id: int, now: float) -> None:
        flight = self._flights.pop(flight_id)
        self.router.failed(flight.peer, now)
        microbatch = flight.microbatch
        microbatch.attempts += 1
        if microbatch.attempts < MAX_ATTEMPTS and not microbatch.orphaned:
            self.retries += 1
            self._unsent.append(microbatch)
        else:
            self._give_up(microbatch, retry=False)

    def _finish(self, microbatch: _Microbatch, loss: float, payload: bytes) -> None:
        if microbatch.source is None:
            self.outcomes.append(Outcome(microbatch.source_id, microbatch.train, loss))
        elif not microbatch.orphaned:
            message = Backward(id=microbatch.source_id, loss=min(loss, 1e9), service_us=round(self.service_s * 1e6))
            self.outbox.append((microbatch.source, Frame(message, payload)))

    def _give_up(self, microbatch: _Microbatch, *, retry: bool) -> None:
        if microbatch.forward is not None:
            self._trainer.abandon(microbatch.forward)
        if microbatch.source is None:
            self.outcomes.append(Outcome(microbatch.source_id, microbatch.train, None))
        elif not microbatch.orphaned:
            self.outbox.append((microbatch.source, Frame(Abort(id=microbatch.source_id, retry=retry))))
