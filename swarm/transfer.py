"""Moving a stage's state between peers, in hashed chunks."""

import asyncio
import hashlib
import logging
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence

import numpy as np

from protocol.errors import BadFrame
from protocol.framing import Lane
from protocol.messages.common import Blob
from protocol.messages.state import GetChunk, OpenSnapshot, Progress, SnapshotInfo
from protocol.snapshot import CHUNK_BYTES, Snapshot, chunks_of
from swarm.link import LINK_ERRORS, STALL_S, Link, Refused
from swarm.network import Network

log = logging.getLogger(__name__)

MAX_DOWNLOADERS = 8
MAX_DONORS = 4
_REQUESTS_AHEAD = 4
_SHARED_FOR_S = 60.0
_PREPARE_S = 300.0
"""Copying and hashing a large stage takes a while."""


class Donor:
    """Serves one stage to its other holders and to the coordinator. Downloads that overlap share one snapshot."""

    def __init__(self, run: str, stage: int, take: Callable[[], Awaitable[Snapshot]], *, sealed: bool) -> None:
        self._stage, self._take = stage, take
        self._owner = None if sealed else run
        self._shared: Callable[[], Snapshot | None] = lambda: None
        self._older: Callable[[], Snapshot | None] = lambda: None
        self._taken_at = 0.0
        self._lock = asyncio.Lock()
        self._downloaders = 0

    def forget(self) -> None:
        """The next download gets a new snapshot."""
        self._shared = lambda: None

    async def serve(self, link: Link) -> None:
        if link.stage != self._stage and link.peer != self._owner:
            raise Refused(f"only nodes of stage {self._stage} may have its weights", final=True)
        if self._downloaders >= MAX_DOWNLOADERS:
            raise Refused("too many downloads at once")
        self._downloaders += 1
        try:
            async with asyncio.timeout(STALL_S):
                request, _ = await link.expect(OpenSnapshot)
            if request.stage != self._stage:
                raise Refused(f"this is stage {self._stage}")
            await _send_chunks(link, await self._snapshot())
        finally:
            self._downloaders -= 1

    async def _snapshot(self) -> Snapshot:
        async with self._lock:
            snapshot = self._shared()
            # At most two are alive, however many downloads there are: each is as large as the stage.
            if snapshot is None or (time.monotonic() - self._taken_at > _SHARED_FOR_S and self._older() is None):
                self._older = self._shared
                snapshot = await self._take()
                await asyncio.to_thread(getattr, snapshot, "hashes")
                self._shared, self._taken_at = weakref.ref(snapshot), time.monotonic()
            return snapshot


async def _send_chunks(link: Link, snapshot: Snapshot) -> None:
    await link.send(SnapshotInfo(progress=snapshot.progress), snapshot.hashes)
    while True:
        async with asyncio.timeout(STALL_S):
            request, _ = await link.expect(GetChunk)
        if request.index >= len(snapshot.chunks):
            raise link.unsolicited(request)
        await link.send(Blob(), snapshot.read(snapshot.chunks[request.index]))


class Download:
    """Collects a snapshot from several replicas at once, and keeps what it has when one of them fails.

    Replicas differ a little, so the result is a patchwork of them, just as sparse averaging makes every replica.
    `sizes` may be the first few of a stage's tensors, to fetch only those.
    """

    def __init__(self, network: Network, stage: int, sizes: Mapping[str, int], *, newer_than: int = -1) -> None:
        self._network, self._stage, self._newer_than = network, stage, newer_than
        self._chunks = chunks_of(sizes)
        self._tensors = {name: np.empty(size, np.float32) for name, size in sizes.items()}
        self._missing = set(range(len(self._chunks)))
        self._turns = deque(range(len(self._chunks)))
        self._progress: Progress | None = None
        self.declined = False
        """A donor answered that it has nothing for us, which is not the same as a transfer that broke."""
        self.chunks_from: dict[str, int] = {}

    @property
    def share_done(self) -> float:
        return 1 - len(self._missing) / len(self._chunks)

    async def fetch(self, donors: Sequence[str]) -> Snapshot | None:
        """The whole snapshot, or None once these donors bring it no further. Call it again to go on with others."""
        while missing := len(self._missing):
            await self._fetch_once(donors)
            if len(self._missing) == missing:
                return None
        return None if self._progress is None else Snapshot(self._progress, self._tensors)

    async def _fetch_once(self, donors: Sequence[str]) -> None:
        pending = {asyncio.create_task(self._fetch_from(donor)) for donor in donors[:MAX_DONORS]}
        try:
            while pending and self._missing:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
        finally:
            for task in pending:
                task.cancel()

    async def _fetch_from(self, donor: str) -> None:
        try:
            with await self._network.open(donor, Lane.STATE) as link:
                async with asyncio.timeout(_PREPARE_S):
                    await link.send(OpenSnapshot(stage=self._stage))
                    # Optimiser state is at most twice the size of the weights.
                    info, hashes = await link.expect(SnapshotInfo, 3 * 32 * len(self._chunks))
                if info.progress.stage != self._stage:
                    raise link.unsolicited(info)
                if info.progress.run_tokens <= self._newer_than:
                    raise Refused("its copy is no newer than ours", final=True)
                await self._pull(link, info.progress, hashes)
        except LINK_ERRORS as error:
            self.declined |= isinstance(error, Refused) and error.final
            log.info("Could not download stage %d from %s: %s", self._stage, donor, str(error) or "timed out")

    async def _pull(self, link: Link, progress: Progress, hashes: bytes) -> None:
        asked: deque[int] = deque()
        while self._missing:
            while len(asked) < _REQUESTS_AHEAD and (index := self._next_chunk(asked)) is not None:
                asked.append(index)
                await link.send(GetChunk(index=index))
            async with asyncio.timeout(STALL_S):
                _, data = await link.expect(Blob, CHUNK_BYTES)
            index = asked.popleft()
            if index in self._missing:
                self._accept(index, data, hashes[32 * index : 32 * index + 32])
                self._progress = self._progress or progress
                self.chunks_from[link.peer] = self.chunks_from.get(link.peer, 0) + 1

    def _next_chunk(self, asked: deque[int]) -> int | None:
        """Chunks go round in turn until they arrive, so one that a slow donor owes is soon asked of another."""
        for _ in range(len(self._turns)):
            index = self._turns.popleft()
            if index in self._missing:
                self._turns.append(index)
                if index not in asked:
                    return index
        return None

    def _accept(self, index: int, data: bytes, digest: bytes) -> None:
        chunk = self._chunks[index]
        if len(data) != 4 * (chunk.stop - chunk.start) or hashlib.sha256(data).digest() != digest:
            self._network.traffic.bad_frames["bad_hash"] += 1
            raise BadFrame("bad_hash", f"chunk {index}")
        values = np.frombuffer(data, np.float32)
        if not np.isfinite(values).all() or (chunk.tensor == "variance" and values.min() < 0):
            self._network.traffic.bad_frames["non_finite"] += 1
            raise BadFrame("non_finite", f"chunk {index}")
        self._tensors[chunk.tensor][chunk.start : chunk.stop] = values
        self._missing.remove(index)
