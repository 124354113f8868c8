"""What the commands share."""

import sys
from typing import NoReturn

import click

from runward._cli import completion
from runward._model.errors import UsageError
from runward._model.states import State
from runward._present.views import view_of
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot
from runward._values.units import parse_duration_s
from runward.runs._reading import locate, mirrors_of, say

NO_CONTROLLER = 3
_EXIT_CODES = {State.FINISHED: 0, State.ERRORED: 1, State.ABORTED: 130}


def _find(_: object, __: object, text: str) -> Folder:
    folder = locate(text)
    if not folder.mirror and (others := mirrors_of(text.partition("/")[0])):
        say(f"this is the run on this machine, and not {others[0].name}")
    return folder


run_argument = click.argument(
    "folder",
    metavar="RUN",
    callback=_find,
    shell_complete=completion.runs,
)
after_option = click.option(
    "--after",
    multiple=True,
    metavar="RUN",
    shell_complete=completion.runs,
    help="Wait, holding no nodes, until this run has finished.",
)
backend_option = click.option(
    "--on",
    default="local",
    metavar="BACKEND",
    shell_complete=completion.backends,
    help="local, ray, a scheduler, or a named cluster.",
)
tag_option = click.option(
    "--tag", "tags", multiple=True, metavar="TAG", help="A label for ls and compare to choose by."
)
tag_filter = click.option(
    "--tag", "tags", multiple=True, metavar="TAG", help="Only runs that have this tag."
)
input_option = click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="PATH",
    shell_complete=completion.files,
    help="Send this to a cluster's host, although git ignores it or it is large.",
)
detach_option = click.option("--detach", is_flag=True, help="Run the controller in the background.")


def age_s(_: click.Context, option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_duration_s(text)
    except UsageError:
        raise UsageError(f"{option.opts[0]} takes an age such as 90m or 7d, not {text!r}") from None


def status_line(snapshot: Snapshot) -> str:
    return f"{snapshot.folder.name}  {snapshot.status}  {view_of(snapshot).detail()}"


def exit_as(snapshot: Snapshot) -> NoReturn:
    sys.exit(_EXIT_CODES.get(snapshot.run.state, NO_CONTROLLER))
