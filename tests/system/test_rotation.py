"""Real daemons whose boundary rotates several times a second."""

import signal

from node.checkpoints import CheckpointStore
from node.coordinator.roster import MAX_MISSED_EPOCHS
from tests.support import forked_swarm


def test_training_goes_on_through_rotations_that_nodes_miss(start_run, forks):
    cluster = start_run(rotation__interval_s=0.4, checkpoint_s=3600)
    cluster.coordinator("--wait-for", "3")
    cluster.workers(3)
    crowded, lonely = sorted(range(2), key=lambda stage: -len(cluster.of_stage(stage)))
    (keeper, other), (only,) = cluster.of_stage(crowded), cluster.of_stage(lonely)

    def wait_for_rotations(count):
        goal = cluster.status().rotations + count
        cluster.wait(lambda: cluster.status().rotations >= goal, "rotations")
        return goal

    def assert_catches_up(worker):
        epoch = wait_for_rotations(1)
        cluster.wait(lambda: cluster.peer(worker).gauges.epoch >= epoch, "it to catch up")
        cluster.wait_for_work(worker)

    wait_for_rotations(10)
    status = cluster.status()
    assert status.tokens_dropped == 0
    assert not any(peer.totals.retries or peer.totals.bad_frames for peer in status.peers)

    other.signal_all(signal.SIGSTOP)
    wait_for_rotations(2)
    other.signal_all(signal.SIGCONT)
    assert_catches_up(other)
    assert cluster.status().tokens_dropped == 0

    other.kill()
    wait_for_rotations(MAX_MISSED_EPOCHS + 2)
    other.start()
    assert_catches_up(other)
    assert other.log.count("goes on from 1 of its replicas") == 1, "its checkpoint is too old to be given keys for"

    # The stage's last copy, stopped and resumed, whose checkpoint is then a few epochs old.
    assert forked_swarm(forks, "ban", cluster.folder.path, other.peer_id).returncode == 0
    assert other.process.wait(60) == 1
    before, banned_in = cluster.status().loss, wait_for_rotations(0)
    assert wait_for_rotations(3) > banned_in >= cluster.peer(other).gauges.epoch

    # Both the coordinator's snapshot and this node's checkpoint are from the first epoch.
    stored = CheckpointStore(cluster.folder.snapshots, status.run, cluster.manifest, lonely).load()
    assert stored.snapshot.progress.epoch < banned_in - MAX_MISSED_EPOCHS
    assert only.stop() == 0
    only.start()
    assert_catches_up(only)
    assert cluster.status().loss < before + 0.1
    assert keeper.process.poll() is None
