"""The commands of whoever watches a run."""

import json
from typing import Annotated

from typer import Argument

from node.cli import options
from protocol.errors import SwarmError


def status(run: options.Run, as_json: options.Json = False) -> None:
    """Show the run as it stands."""
    from rich.console import Console

    from node.display import render
    from node.run_folder import RunFolder
    from node.status import read_status

    current = read_status(RunFolder(run))
    if as_json:
        print(current.model_dump_json())
    else:
        Console().print(render(current))


def probe(
    multiaddr: Annotated[str, Argument(metavar="MULTIADDR", help="/ip4/HOST/tcp/PORT/p2p/PEER, as the peer logs it.")],
    as_json: options.Json = False,
) -> None:
    """Check a coordinator or worker from outside, with a second implementation of libp2p."""
    from importlib.util import find_spec

    from swarm.addresses import Address

    address = Address.parse(multiaddr.strip())
    if address is None or address.peer is None or address.circuit:
        raise SwarmError(
            f"{multiaddr[:200]!r} is not a peer's address. Write it like /ip4/192.0.2.1/tcp/7447/p2p/12D3Koo…."
        )
    if find_spec("libp2p") is None:
        raise SwarmError("`swarm probe` needs py-libp2p. Install libgmp-dev, then this package's `operator` extra.")
    from swarm.client import probe_peer

    answer = probe_peer(address)
    if as_json:
        print(json.dumps(answer.as_dict()))
        return
    probed = answer.probed
    role = probed.role if probed.stage is None else f"{probed.role} on stage {probed.stage}"
    print(f"{address.peer} is a {role} of the run {probed.run}, and is {probed.state}.")
    print(f"Round trip {1000 * answer.round_trip_s:.1f} ms. Its clock is {answer.clock_offset_s:+.2f} s from ours.")
