"""A process that gives tracker runs their true status, once what wrote to them is gone.

The clients are slow to load, and may wait for minutes on a server, so the controller loads none.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runward._core.trackers import corrections
from runward._model.data import Data
from runward._model.states import State
from runward._model.trackers import OwnRun, TrackerRun
from runward._store import trackers
from runward._store.folder import Folder
from runward._trackers.base import hiding_credentials
from runward._trackers.mlflow import MLflowConnection
from runward._trackers.wandb import SERVICE, WandbConnection
from runward._values.words import one_line

_NAMING = ("NAME", "NOTES", "TAGS", "RUN_GROUP", "JOB_TYPE", "SWEEP_ID", "FORK_FROM", "RESUME_FROM")
"""These variables of W&B's would overwrite what the user's code had chosen."""


class Rest(Data, frozen=True):
    """A run or trial that has no workers, with its status and its last attempt."""

    run: str
    status: State
    attempt: int
    is_abandoned: bool = False
    """No controller is coming, so its callbacks will hear no more."""


def due(root: Path, rest: Rest) -> Iterator[tuple[TrackerRun, State, Callable[[TrackerRun], None]]]:
    """The tracker runs with a wrong status, each with the right one and what stores the result."""
    folder = Folder(root, rest.run)
    for path in trackers.own_runs_files(folder):
        runs = list(trackers.read_own_runs(path).values())
        if all(each.attempt <= rest.attempt for each in runs):  # Or it has been resumed since.
            for own, status in corrections(runs, rest.status):
                yield own.run, status, partial(_store_own, path, own)
    for path, run in trackers.callbacks_runs(folder) if rest.is_abandoned else ():
        if run.tracker == "mlflow" and run.status is State.RUNNING:  # W&B misses the heartbeat.
            yield run, rest.status, partial(trackers.save, path)


def _store_own(path: Path, own: OwnRun, run: TrackerRun) -> None:
    trackers.append(path, replace(own, run=run))


def main(root: str) -> None:
    """Takes a list of `Rest` on its standard input, and prints the last error, if there is one."""
    for name in (SERVICE, *(f"WANDB_{name}" for name in _NAMING)):
        os.environ.pop(name, None)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"  # A run is there only if the code allowed it.
    problem, stdout, sys.stdout = "", sys.stdout, sys.stderr
    for rest in msgspec.json.decode(sys.stdin.buffer.read(), type=list[Rest]):
        for run, status, store in due(Path(root), rest):
            connect = MLflowConnection if run.tracker == "mlflow" else WandbConnection
            try:
                with hiding_credentials():
                    connection = connect(run)
                    connection.close(status, {})
                store(connection.run)
            except Exception as error:
                problem = one_line(f"{run.tracker} run {run.id}: {error}", 300)
    stdout.write(problem)
