"""A process that gives the user's own tracker runs their true status, once their workers are gone.

The clients are slow to load, and may wait for minutes on a server, so the controller loads none.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runward._core.trackers import corrections
from runward._model.data import Data
from runward._model.states import State
from runward._model.trackers import OwnRun
from runward._store import trackers
from runward._store.folder import Folder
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


def due(root: Path, rest: Rest) -> Iterator[tuple[Path, OwnRun, State]]:
    for path in trackers.own_runs_files(Folder(root, rest.run)):
        runs = list(trackers.read_own_runs(path).values())
        if all(each.attempt <= rest.attempt for each in runs):  # Or it has been resumed since.
            yield from ((path, each, status) for each, status in corrections(runs, rest.status))


def main(root: str) -> None:
    """Takes a list of `Rest` on its standard input, and prints the last error, if there is one."""
    for name in (SERVICE, *(f"WANDB_{name}" for name in _NAMING)):
        os.environ.pop(name, None)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"  # A run is there only if the code allowed it.
    problem, stdout, sys.stdout = "", sys.stdout, sys.stderr
    for rest in msgspec.json.decode(sys.stdin.buffer.read(), type=list[Rest]):
        for path, own, status in due(Path(root), rest):
            try:
                connect = MLflowConnection if own.run.tracker == "mlflow" else WandbConnection
                connection = connect(own.run)
                connection.close(status, {})
                trackers.append(path, replace(own, run=connection.run))
            except Exception as error:
                problem = one_line(f"{own.run.tracker} run {own.run.id}: {error}", 300)
    stdout.write(problem)
