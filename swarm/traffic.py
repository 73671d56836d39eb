"""What a node has sent and refused, and the cap on how fast it sends."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from protocol.framing import Frame, Lane
from protocol.messages.training import Backward, Forward

SLICE_BYTES = 2**14

_BACKGROUND = (Lane.AVERAGE, Lane.STATE, Lane.DATA)
_BURST_S = 0.1


class Traffic:
    def __init__(self, max_bytes_per_s: float | None = None) -> None:
        self.sent_bytes: Counter[str] = Counter()
        self.received_bytes = 0
        self.bad_frames: Counter[str] = Counter()
        self.on_heard: Callable[[str], None] = lambda peer: None
        """Called for any bytes from a peer. A frame that is still arriving is a sign of life too."""
        self.max_bytes_per_s = max_bytes_per_s
        self._free_at = 0.0
        self._background_turn = asyncio.Lock()

    def count(self, lane: Lane, frame: Frame, size: int) -> None:
        match frame.message:
            case Forward(train=False):
                kind = "eval"
            case Backward() if not frame.payload:
                kind = "eval"
            case _:
                kind = lane.value
        self.sent_bytes[kind] += size

    async def wait_to_send(self, lane: Lane, size: int) -> None:
        """Heartbeats and control use up the cap but never wait. Background lanes queue one slice at a time."""
        if self.max_bytes_per_s is None:
            return
        if lane in _BACKGROUND:
            async with self._background_turn:
                await asyncio.sleep(self._book(size / self.max_bytes_per_s))
        elif (wait_s := self._book(size / self.max_bytes_per_s)) and lane in (Lane.PIPE, Lane.SERVE):
            await asyncio.sleep(wait_s)

    def _book(self, seconds: float) -> float:
        now = time.monotonic()
        self._free_at = max(self._free_at, now - _BURST_S) + seconds
        return max(0.0, self._free_at - now)
