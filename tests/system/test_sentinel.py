"""Liars and the blacklist, on real daemons."""

import json

from benchmarks.byzantine.real import lying_machine
from protocol.errors import Banned
from tests.support import forked_swarm
from tests.system.conftest import PACE


def test_a_liar_is_banned_and_told_why_and_an_operators_decrees_hold_at_once(start_run, forks):
    cluster = start_run(rotation__interval_s=2, sentinel__reserve="first")
    coordinator = cluster.coordinator("--wait-for", "4")
    first = cluster.worker(*PACE)
    cluster.wait(lambda: cluster.of_stage(0), "the owner's node to take the first stage")
    shared = cluster.invite("pair", owner=False, uses=2)
    honest = [cluster.worker(*PACE, invite=invite) for invite in (shared, cluster.invite("solo", owner=False))]
    liar = cluster.worker(*PACE, invite=cluster.invite("liar", owner=False), machine=lying_machine(45_000))

    assert liar.process.wait(120) == Banned.exit_code
    assert "banned from the run: other replicas recomputed its work" in liar.log.splitlines()[-1]
    status = cluster.wait(lambda: s if (s := cluster.status()).banned else None, "the status to show it")
    assert (status.banned, status.quarantined) == ([liar.peer_id], [])
    assert sorted(peer.stage for peer in status.peers) == [0, 1, 1, 1]
    flags = json.loads(forked_swarm(forks, "flags", cluster.folder.path, "--json").stdout)
    lied = [flag for flag in flags["flags"] if flag["verdict"] == "lied"]
    assert {(flag["peer"], flag["by"], flag["verified"]) for flag in lied} == {(liar.peer_id, first.peer_id, True)}
    assert [(decree["action"], decree["by"]) for decree in flags["decrees"]] == [("ban", "SENTINEL")]
    for peer in cluster.status().peers:
        assert 0.5 * peer.tokens < peer.credited_tokens <= peer.tokens + 8192

    forked_swarm(forks, "ban", cluster.folder.path, "pair", "--invite", "--reason", "two words")
    assert honest[0].process.wait(30) == Banned.exit_code and honest[0].log.endswith("two words\n")
    assert coordinator.stop() == 0
    coordinator.start()
    assert cluster.worker(invite=shared).process.wait(60) == Banned.exit_code
    forked_swarm(forks, "unban", cluster.folder.path, "pair", "--invite")
    cluster.wait(lambda: cluster.status().banned == [liar.peer_id], "the pardon")
    honest[0].start()
    cluster.wait_for_work(honest[0])
    assert cluster.status().loss < status.loss


def test_a_quarantined_liar_waits_for_the_operator(start_run, forks):
    cluster = start_run(sentinel__penalty="quarantine", sentinel__reserve="first")
    cluster.coordinator("--wait-for", "4")
    cluster.worker(*PACE)
    cluster.wait(lambda: cluster.of_stage(0), "the owner's node to take the first stage")
    for name in ("ann", "bob"):
        cluster.worker(*PACE, invite=cluster.invite(name, owner=False))
    liar = cluster.worker(*PACE, invite=cluster.invite("liar", owner=False), machine=lying_machine(45_000))
    cluster.wait_for_log(liar, "until the operator decides")
    cluster.wait_for_tokens()
    assert cluster.status().quarantined == [liar.peer_id] and liar.process.poll() is None
    forked_swarm(forks, "unban", cluster.folder.path, "liar")
    cluster.wait_for_log(liar, "Training stage 1", times=2)
    forked_swarm(forks, "ban", cluster.folder.path, "liar")
    assert liar.process.wait(60) == Banned.exit_code
