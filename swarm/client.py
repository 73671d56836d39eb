"""Talking to a peer from outside, with py-libp2p. It cannot share a process with hivemind, and it needs no torch."""

import logging
import time
from dataclasses import dataclass

import trio
from libp2p import new_host
from libp2p.abc import IHost, INetStream
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.exceptions import BaseLibp2pError
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from libp2p.security.noise.transport import PROTOCOL_ID as NOISE
from libp2p.security.noise.transport import Transport as NoiseTransport
from multiaddr import Multiaddr

from protocol.errors import BadFrame, SwarmError
from protocol.framing import MAX_GREETING_BYTES, PREFIX, Frame, Lane, VersionMismatch, parse_header, parse_prefix
from protocol.messages.door import Probe, Probed
from swarm.addresses import Address

_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class ProbeAnswer:
    probed: Probed
    round_trip_s: float
    clock_offset_s: float

    def as_dict(self) -> dict[str, object]:
        fields = self.probed.model_dump(exclude={"kind", "time"})
        return fields | {"round_trip_s": self.round_trip_s, "clock_offset_s": self.clock_offset_s}


def probe_peer(address: Address) -> ProbeAnswer:
    logging.getLogger("libp2p").setLevel(logging.CRITICAL)
    result = trio.run(_probe, address)
    if isinstance(result, SwarmError):
        raise result
    return result


async def _probe(address: Address) -> ProbeAnswer | SwarmError:
    """Errors are returned, since raising one through the host's nurseries would wrap it in groups."""
    keys = ed25519.create_new_key_pair()
    # Noise alone: the library's default list would also accept plaintext.
    noise = NoiseTransport(keys, noise_privkey=x25519.create_new_key_pair().private_key)
    host = new_host(key_pair=keys, sec_opt={NOISE: noise})
    async with host.run(listen_addrs=[]):
        try:
            with trio.fail_after(_TIMEOUT_S):
                return await _ask(host, address)
        except VersionMismatch as error:
            return SwarmError(f"Protocol mismatch: {error}. Install the version that the peer runs.")
        except BadFrame as error:
            return SwarmError(f"The peer's answer makes no sense ({error}). Check that it is a swarm-train peer.")
        except (BaseLibp2pError, OSError, trio.TooSlowError):
            return SwarmError(
                f"No swarm-train peer with that id answers at {address.tcp}. "
                "Check that it is running, that its port is open, and the id."
            )


async def _ask(host: IHost, address: Address) -> ProbeAnswer:
    peer = ID.from_base58(str(address.peer))
    await host.connect(PeerInfo(peer, [Multiaddr(address.tcp)]))
    stream = await host.new_stream(peer, [TProtocol(Lane.DOOR.protocol_id)])
    asked_at = time.time()
    await stream.write(Frame(Probe()).head())
    size, _ = parse_prefix(await _read(stream, PREFIX.size), max_payload_bytes=0, max_header_bytes=MAX_GREETING_BYTES)
    answer = parse_header(await _read(stream, size))
    answered_at = time.time()
    if not isinstance(answer, Probed):
        raise BadFrame("unsolicited", answer.kind)
    return ProbeAnswer(answer, answered_at - asked_at, answer.time - (asked_at + answered_at) / 2)


async def _read(stream: INetStream, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := await stream.read(size - len(data))):
            raise BadFrame("truncated")
        data += piece
    return data
