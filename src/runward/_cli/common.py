"""What the commands share."""

import sys
from typing import NoReturn

import click

from runward._cli import completion
from runward._model.states import State
from runward._present.views import view_of
from runward._store.finding import find_run
from runward._store.snapshot import Snapshot

NO_CONTROLLER = 3
_EXIT_CODES = {State.FINISHED: 0, State.ERRORED: 1, State.ABORTED: 130}

run_argument = click.argument(
    "folder",
    metavar="RUN",
    callback=lambda _, __, text: find_run(text),
    shell_complete=completion.runs,
)
detach_option = click.option("--detach", is_flag=True, help="Run the controller in the background.")


def status_line(snapshot: Snapshot) -> str:
    return f"{snapshot.folder.name}  {snapshot.status}  {view_of(snapshot).detail()}"


def exit_as(snapshot: Snapshot) -> NoReturn:
    sys.exit(_EXIT_CODES.get(snapshot.run.state, NO_CONTROLLER))
