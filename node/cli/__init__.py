"""The `swarm` command. Commands import what they need when they run, so that `--help` and `status` load no torch."""

import sys

import typer

from node.cli import delegating, exporting, hosting, operating, policing, using, volunteering
from protocol.errors import SwarmError

app = typer.Typer(
    help="Train one language model across volunteers' GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    hosting.local,
    hosting.init,
    hosting.coordinator,
    hosting.invite,
    volunteering.join,
    volunteering.doctor,
    operating.status,
    policing.flags,
    policing.ban,
    policing.unban,
    using.eval,
    using.generate,
    exporting.export,
    operating.probe,
    operating.health,
):
    app.command()(command)
app.add_typer(delegating.app, name="operator")


def main() -> None:
    try:
        app(prog_name="swarm")
    except SwarmError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        if error.filename is None:
            raise
        _fail(f"Cannot use {error.filename}: {error.strerror}. Check the path, its permissions and the free space.", 1)


def _fail(message: str, exit_code: int) -> None:
    from node.logs import log_last_words

    log_last_words(message)
    sys.exit(exit_code)
