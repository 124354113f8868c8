"""A trainer inside a trial's function, as Ray Tune has it.

Giving the trainer itself to the `Tuner` is better: then the sweep counts its workers, keeps its
checkpoints, and stops it at the very report that was judged.
"""

from typing import Any

from runward._store import requests
from runward._store.finding import find_run
from runward._store.snapshot import Snapshot
from runward._worker.session import current
from runward.train import Checkpoint, RunContext, UserCallback, report

__all__ = ["TuneReportCallback"]


class TuneReportCallback(UserCallback):
    """Makes each of rank 0's reports the trial's, with `checkpoint_path` if it has a checkpoint."""

    _stopped = False

    def __init__(self) -> None:
        current("TuneReportCallback()")

    def after_report(
        self, run_context: RunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        if self._stopped:
            return
        try:
            report(metrics[0] | ({"checkpoint_path": checkpoint.path} if checkpoint else {}))
        except SystemExit:  # The trial was stopped, which on this thread would unwind nothing.
            self._stopped = True
            _abort(run_context.path)


def _abort(path: str) -> None:
    """`Run.abort` would wait for the controller, which in turn waits for its callbacks."""
    snapshot = Snapshot.read(find_run(path))
    if not snapshot.run.is_terminal:
        requests.send(snapshot.folder, requests.Kind.ABORT, snapshot.journal.segments)
