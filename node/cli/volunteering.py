"""The volunteer's command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from node.cli import options
from protocol.errors import SwarmError

if TYPE_CHECKING:
    from protocol.invite import Invite


def join(
    invite: Annotated[
        str | None,
        Argument(
            metavar="INVITE", envvar="SWARM_INVITE", help="An invite, or a file that holds one. Default: the last."
        ),
    ] = None,
    folder: Annotated[
        Path | None, Option("--dir", metavar="DIR", help="This node's files. Default: ~/.local/share/swarm-train.")
    ] = None,
    listen: Annotated[str, Option(metavar="MULTIADDR", help="Where peers reach this node.")] = "/ip4/0.0.0.0/tcp/0",
    announce: options.Announce = None,
    http: options.Http = None,
    device: options.Device = "auto",
    precision: Annotated[Literal["auto", "fp32", "bf16"], Option(help="auto is bf16 on a GPU that has it.")] = "auto",
    threads: Annotated[int | None, Option(metavar="N", min=1, help="CPU threads for computing.")] = None,
    max_memory: Annotated[str | None, Option(metavar="SIZE", help="Device memory, such as 10GB.")] = None,
    max_disk: Annotated[str | None, Option(metavar="SIZE", help="Disk for checkpoints and text, such as 20GB.")] = None,
    max_upload: Annotated[str | None, Option(metavar="RATE", help="Upload per second, such as 20Mbit.")] = None,
    max_speed: Annotated[float | None, Option(metavar="N", min=1, help="Tokens per second.")] = None,
    relay: Annotated[bool, Option("--relay", help="Relay for nodes behind a router, outside --max-upload.")] = False,
    upnp: options.Upnp = False,
    verbose: options.Verbose = False,
) -> None:
    """Lend this machine to a run, until it is finished or you press Ctrl+C."""
    from node.files import hold
    from node.http import HttpAddress
    from node.lifecycle import importing, run_daemon, start_logging
    from node.worker.settings import Limits, WorkerSettings
    from swarm.addresses import Address, check_can_listen

    folder = folder or Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "swarm-train")
    parsed = _read_invite(invite, folder)
    settings = WorkerSettings(
        folder=folder,
        listen=Address.from_option("--listen", listen),
        announce=tuple(Address.from_option("--announce", text) for text in announce or ()),
        http=HttpAddress.from_option(http, 9471),
        device=device,
        precision=precision,
        threads=threads,
        limits=Limits(
            memory_bytes=options.parse_bytes("--max-memory", max_memory) if max_memory else None,
            disk_bytes=options.parse_bytes("--max-disk", max_disk) if max_disk else None,
            upload_bytes_per_s=options.parse_bytes("--max-upload", max_upload) if max_upload else None,
            tokens_per_s=max_speed,
        ),
        relay=relay,
        upnp=upnp,
    )
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with hold(folder, f"Another node is running in {folder}. Give this one its own folder with --dir."):
        check_can_listen(settings.listen)
        with importing():
            from node.worker.daemon import Worker

        worker = Worker(settings, parsed)
        start_logging(verbose=verbose)
        run_daemon(worker.run)


def _read_invite(given: str | None, folder: Path) -> "Invite":
    from node.corpus.text import read_text
    from protocol.invite import Invite

    if not given and not (folder / "invite").exists():
        raise SwarmError("No invite was given. Pass the one that you were sent: swarm join INVITE.")
    source = given or str(folder / "invite")
    # Not Path.exists: it raises for a name as long as an invite.
    if os.path.exists(source):  # noqa: PTH110
        return Invite.from_text(read_text(Path(source)))
    if "/" in source:
        raise SwarmError(f"There is no file {source[:200]}. Pass an invite, or the path of a file that holds one.")
    return Invite.from_text(source)
