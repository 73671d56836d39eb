"""Finding the weights to start a stage from. They are drawn from the seed only while nothing has been trained."""

import asyncio
import logging
import random
import time

from node.lifecycle import until
from node.worker.session import Session
from protocol.layout import state_sizes
from protocol.messages.control import Directive, Restored
from protocol.snapshot import Mean, Snapshot
from swarm.link import LINK_ERRORS, Refused
from swarm.transfer import Download

log = logging.getLogger(__name__)

_RECENT_STEPS = 16
"""Averaging closes a gap this small, so it is not worth a download."""

_DONOR_PATIENCE_S = 10.0
_COORDINATOR_PATIENCE_S = 30.0


async def find_weights(session: Session, stage: int) -> Snapshot | None:
    """In order: our checkpoint if it is recent, live replicas, then the newer of the owner's snapshot and ours."""
    manifest = session.manifest
    checkpoint = await asyncio.to_thread(session.checkpoints(stage).load)
    own = None if checkpoint is None else checkpoint.snapshot
    if (
        own is not None
        and session.run_tokens - own.progress.run_tokens <= _RECENT_STEPS * manifest.pipeline.tokens_per_step
    ):
        return _announce(session, own, "this node's checkpoint")
    download = Download(session.network, stage, state_sizes(manifest, stage))
    newer_than = -1 if own is None else own.progress.run_tokens
    backup = Download(session.network, stage, state_sizes(manifest, stage), newer_than=newer_than)
    stuck_since = time.monotonic()
    while True:
        untrained = session.run_tokens == 0 and session.control.online
        if own is None and untrained and session.control.directive.phase == "waiting":
            log.info("The run has not begun, so stage %d starts from the run's seed", stage)
            return None
        if not (donors := _donors(session, stage)):
            await session.directory.refresh([stage])
            donors = _donors(session, stage)
        if donors:
            session.standing.say(f"Downloading stage {stage} from its replicas.")
            done_before = download.share_done
            if (snapshot := await download.fetch(random.sample(donors, len(donors)))) is not None:
                return _announce(session, snapshot, f"{len(download.chunks_from)} of its replicas")
            stuck_since = time.monotonic() if download.share_done > done_before else stuck_since
        if not donors or time.monotonic() - stuck_since > _DONOR_PATIENCE_S:
            # After a power cut it may be only moments behind us, with newer weights and the count to take back.
            await until(lambda: session.control.online, _COORDINATOR_PATIENCE_S)
            backed_up = manifest.custody == "owner" and session.control.online
            if backed_up and (snapshot := await backup.fetch([session.network.run])) is not None:
                return await _restore(session, snapshot, "the coordinator's snapshot")
            # A transfer that merely broke is no reason to go back to older weights.
            if own is not None and (backup.declined or not backed_up):
                return await _restore(session, own, "this node's checkpoint")
            if session.run_tokens == 0 and session.control.online:
                log.info("No token has been trained, so stage %d starts from the run's seed", stage)
                return None
            session.standing.say(f"Waiting for a peer that has the weights of stage {stage}.")
        await asyncio.sleep(1.0)
        await session.directory.refresh([stage])


async def merged_weights(session: Session, stage: int, peers: tuple[str, ...], own: Snapshot | None) -> Mean:
    """The mean of these replicas' weights and of `own`, each by how much it has trained lately."""
    sizes = {"weights": state_sizes(session.manifest, stage)["weights"]}
    mean = None if own is None else Mean(own.tensors["weights"], own.progress.weight)
    for peer in peers:
        snapshot = await Download(session.network, stage, sizes).fetch([peer])
        if snapshot is None:
            log.warning("Leaving %s out of the average, since its weights could not be fetched", peer)
        elif mean is None:
            mean = Mean(snapshot.tensors["weights"], snapshot.progress.weight)
        else:
            mean.add(snapshot.tensors["weights"], snapshot.progress.weight)
    if mean is None:
        raise Refused("the averaged weights could not be fetched")
    return mean


def _donors(session: Session, stage: int) -> list[str]:
    return [member.peer for member in session.members(stage) if member.claim.state in ("training", "leaving")]


async def _restore(session: Session, snapshot: Snapshot, source: str) -> Snapshot:
    """The whole stage goes back to these weights, so the run's count should go back with it."""
    _announce(session, snapshot, source)
    try:
        session.control.follow(await session.control.ask(Restored(run_tokens=snapshot.progress.run_tokens), Directive))
    except LINK_ERRORS:
        log.warning("The coordinator does not answer, so the tokens since then stay counted")
    return snapshot


def _announce(session: Session, snapshot: Snapshot, source: str) -> Snapshot:
    progress = snapshot.progress
    log.info(
        "Stage %d goes on from %s, taken at step %d and %d tokens (the run is at %d)",
        *(progress.stage, source, progress.steps, progress.run_tokens, session.run_tokens),
    )
    return snapshot
