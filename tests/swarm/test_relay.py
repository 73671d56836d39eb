import socket

from swarm.relay import dial_back, reserve
from tests.support import in_loop
from tests.swarm.peers import peers


@in_loop
async def test_every_relay_grants_the_limit_that_it_was_given(tmp_path):
    async with peers(tmp_path, 0, 0, 0, 0, relay=True, circuit_bytes=5_000_000) as (me, *relays):
        for relay in relays:
            assert await reserve(me.host, relay.host.peer_id, relay.host.addresses) == 5_000_000


@in_loop
async def test_a_dial_back_finds_libp2p_and_nothing_else(tmp_path):
    async with peers(tmp_path, 0) as (me,):
        assert await dial_back("/ip4/127.0.0.1/tcp/1", me.host.port) == me.host.addresses
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            assert await dial_back("/ip4/127.0.0.1/tcp/1", closed.getsockname()[1]) == ()
        assert await dial_back(f"/ip4/127.0.0.1/tcp/1/p2p/{me.host.peer_id}/p2p-circuit", me.host.port) == ()
