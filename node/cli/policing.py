"""The commands of whoever keeps liars out of a run."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from node.cli import options
from protocol.errors import SwarmError

if TYPE_CHECKING:
    from protocol.blacklist import Action

Peer = Annotated[str, Argument(metavar="PEER", help="A peer's id, the end of one, or its volunteer's name.")]
WholeInvite = Annotated[bool, Option("--invite", help="Act on the peer's invite, and on every node that it admits.")]
Reason = Annotated[str, Option(metavar="TEXT", help="For the log. A banned volunteer is told it.")]


def flags(
    run: options.Run,
    everything: Annotated[bool, Option("--all", help="List every flag, and not only the latest that stood.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show who was flagged, by whom and on what evidence, and the blacklist's log."""
    from rich.console import Console

    from node.decrees import logged_decrees
    from node.flag_display import render_flags
    from node.flags import read_flags
    from node.run_folder import RunFolder
    from node.status import read_status

    folder = RunFolder(run)
    status = read_status(folder)
    found, decrees = read_flags(folder, status.run), logged_decrees(folder, status.run)
    if as_json:
        print(json.dumps({"flags": [f.model_dump() for f in found], "decrees": [d.model_dump() for d in decrees]}))
    else:
        Console().print(render_flags(status, found, decrees, everything=everything))


def ban(run: options.Run, peer: Peer, reason: Reason = "", invite: WholeInvite = False) -> None:
    """Shut a peer out of the run."""
    _decree(run, "ban", peer, reason, invite=invite)


def unban(run: options.Run, peer: Peer, reason: Reason = "", invite: WholeInvite = False) -> None:
    """Let a banned or quarantined peer back in, with a clean record."""
    _decree(run, "unban", peer, reason, invite=invite)


def _decree(run: Path, action: "Action", who: str, reason: str, *, invite: bool) -> None:
    from node.decrees import draft, find_target, logged_decrees, store_decree
    from node.files import is_held
    from node.run_folder import RunFolder
    from node.status import read_status
    from protocol.blacklist import Rulebook
    from protocol.record import printable

    folder = RunFolder(run)
    identity, status = folder.identity(), read_status(folder)
    target, described = find_target(status, who, invite=invite)
    earlier = logged_decrees(folder, status.run)
    concerned, rulebook = [peer for peer in status.peers if target in (peer.id, peer.invite)], Rulebook(earlier)
    listed = rulebook.against(target) or any(
        rulebook.against(peer.id, peer.invite) or peer.state in ("banned", "quarantined") for peer in concerned
    )
    if action == "unban" and not listed:
        raise SwarmError(f"The blacklist does not hold {described}.")
    store_decree(folder, identity, draft(status.run, earlier, action, target, reason=reason, by="the owner"))
    later = "" if is_held(folder.path) else " The coordinator is not running, so it holds once that starts."
    print(printable(f"{action.capitalize()}ned {described}.{later}"))
