"""Every message on the wire. A message is a frame's header; bulk data follows it as the payload."""

from typing import Annotated, Literal

from pydantic import Field

from protocol.credentials import State
from protocol.identity import Signed
from protocol.record import Addresses, Amount, Count, Measure, PeerId, Record, Sha256, Text

Phase = Literal["waiting", "training", "draining", "finished"]
Incarnation = Annotated[bytes, Field(min_length=8, max_length=8)]
Tallies = Annotated[tuple[Signed, ...], Field(max_length=16)]
Counts = Annotated[dict[Annotated[str, Field(pattern=r"^[a-z_-]{1,24}$")], Count], Field(max_length=32)]

# On any stream


class Hello(Record):
    """Opens a stream, in both directions."""

    kind: Literal["hello"] = "hello"
    ticket: Signed
    grant: Signed | None


class Refusal(Record):
    kind: Literal["refusal"] = "refusal"
    text: Text
    final: bool = False
    """Asking again will not help."""


class Done(Record):
    kind: Literal["done"] = "done"


# The door: all that a peer without a ticket may ask


class Probe(Record):
    kind: Literal["probe"] = "probe"


class Probed(Record):
    kind: Literal["probed"] = "probed"
    run: PeerId
    role: Literal["coordinator", "worker"]
    state: State | Phase
    stage: Count | None
    time: Amount


class Join(Record):
    kind: Literal["join"] = "join"
    secret: Annotated[bytes, Field(max_length=64)]
    incarnation: Incarnation
    """Drawn anew by each process, so that two processes with one identity can be told apart."""


class Admitted(Record):
    """The payload is the signed manifest."""

    kind: Literal["admitted"] = "admitted"
    ticket: Signed


# The pipeline


class Forward(Record):
    """The payload is token ids, then coordinates. `id` counts up on each sender."""

    kind: Literal["forward"] = "forward"
    id: Count
    train: bool


class Backward(Record):
    """The payload is the gradient of the coordinates, or empty for a microbatch that was only evaluated."""

    kind: Literal["backward"] = "backward"
    id: Count
    loss: Annotated[float, Field(ge=0, le=1e9)]
    service_us: Count
    """What one microbatch costs the sender, for routing."""


class Abort(Record):
    kind: Literal["abort"] = "abort"
    id: Count
    retry: bool
    """The microbatch is sound, and another node may take it."""


# Averaging


class Offer(Record):
    kind: Literal["offer"] = "offer"
    round: Count
    part: Count


class Answer(Record):
    kind: Literal["answer"] = "answer"
    round: Count
    part: Count
    accepted: bool


class Share(Record):
    """The payload is the sender's values of the part."""

    kind: Literal["share"] = "share"
    round: Count
    part: Count
    weight: Measure


# Heartbeats


class Beat(Record):
    kind: Literal["beat"] = "beat"
    ready: bool
    """The sender takes microbatches, and has a route to the last stage."""
    claim: Signed | None = None
    tallies: Tallies = ()


# Requests to the coordinator


class WorkerStats(Record):
    """Totals since the worker's process started."""

    tokens: Count = 0
    steps: Count = 0
    stale_microbatches: Count = 0
    retries: Count = 0
    averaging_rounds: Count = 0
    busy_s: Measure = 0.0
    window_full_s: Measure = 0.0
    sent_bytes: Counts = Field(default_factory=dict)
    bad_frames: Counts = Field(default_factory=dict)


class Report(Record):
    kind: Literal["report"] = "report"
    incarnation: Incarnation
    state: State
    stage: Count | None
    addresses: Addresses
    note: Text
    """What the worker is waiting for, if anything."""
    loss: Measure | None
    tokens_per_s: Measure
    stats: WorkerStats
    tallies: Tallies
    drained: bool
    """No microbatch or averaging round is open."""
    gone: bool = False
    """This is the process's last report."""


class Settlement(Record):
    """Trained samples, as the coordinator's ledger has them."""

    closed: Count
    open: tuple[tuple[Count, Count], ...]
    """Each open lease's id, and its trained samples."""
    next_lease: Count
    rewound: Count = 0
    """Samples that no longer count, because a stage went back to weights from before them."""


class Directive(Record):
    kind: Literal["directive"] = "directive"
    phase: Phase
    time: Amount
    manifest: Sha256
    settlement: Settlement
    ticket: Signed
    grant: Signed | None
    allowed: tuple[Count, ...]
    """The stages that this peer may take."""
    absent: tuple[PeerId, ...]
    """Peers that fell silent so recently that their claims are still in the DHT."""


class AskStage(Record):
    kind: Literal["ask_stage"] = "ask_stage"
    stage: Count
    seen: Count
    """Other nodes that the asker saw in that stage. If there are more by now, it must look again."""


class Granted(Record):
    kind: Literal["granted"] = "granted"
    grant: Signed


class DialBack(Record):
    """Try this port, at the address that this stream comes from."""

    kind: Literal["dial_back"] = "dial_back"
    port: Annotated[int, Field(ge=1, le=65_535)]


class Dialled(Record):
    kind: Literal["dialled"] = "dialled"
    reached: Addresses


class BackUp(Record):
    """I am leaving. Take a snapshot first, if the stage needs one."""

    kind: Literal["back_up"] = "back_up"


class Restored(Record):
    """My stage had no live replica, and goes on from weights that had seen only this many tokens."""

    kind: Literal["restored"] = "restored"
    run_tokens: Count


class AskLease(Record):
    kind: Literal["ask_lease"] = "ask_lease"
    samples: Count
    next_id: Count
    """Above the id of every lease that the asker knows of, so that one whose answer was lost is sent again."""


class Leased(Record):
    kind: Literal["leased"] = "leased"
    lease: Signed


class GetBlob(Record):
    kind: Literal["get_blob"] = "get_blob"
    hash: Sha256


class Blob(Record):
    """The payload is the shard, index or chunk that was asked for."""

    kind: Literal["blob"] = "blob"


# Requests for a stage's state


class Progress(Record):
    """How far a copy of a stage has come."""

    stage: Count
    run_tokens: Count
    steps: Count
    rounds: Count
    weight: Measure
    """Its weight in an average."""


class OpenSnapshot(Record):
    """Pins a snapshot to this stream until it closes."""

    kind: Literal["open_snapshot"] = "open_snapshot"
    stage: Count


class SnapshotInfo(Record):
    """The payload is the SHA-256 of each chunk, 32 bytes apiece."""

    kind: Literal["snapshot_info"] = "snapshot_info"
    progress: Progress


class GetChunk(Record):
    kind: Literal["get_chunk"] = "get_chunk"
    index: Count


# Orders from the coordinator


class Merge(Record):
    """Take the average of these replicas' weights, and of your own if `keep_own`."""

    kind: Literal["merge"] = "merge"
    peers: Annotated[tuple[PeerId, ...], Field(max_length=1024)]
    keep_own: bool


class Evaluate(Record):
    kind: Literal["evaluate"] = "evaluate"


class Evaluated(Record):
    kind: Literal["evaluated"] = "evaluated"
    loss: Measure
    tokens: Count


Message = (
    Hello
    | Refusal
    | Done
    | Probe
    | Probed
    | Join
    | Admitted
    | Forward
    | Backward
    | Abort
    | Offer
    | Answer
    | Share
    | Beat
    | Report
    | Directive
    | AskStage
    | Granted
    | DialBack
    | Dialled
    | BackUp
    | Restored
    | AskLease
    | Leased
    | GetBlob
    | Blob
    | OpenSnapshot
    | SnapshotInfo
    | GetChunk
    | Merge
    | Evaluate
    | Evaluated
)
