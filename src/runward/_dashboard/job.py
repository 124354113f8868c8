"""What a batch job of the user's runs, and what it has brought back."""

from typing import NamedTuple

from runward._core.job.arrays import exit_statuses
from runward._core.task_queue import ranges_of
from runward._dashboard.storage import Storage
from runward._model.records import ROOT
from runward._model.spec import JobSpec
from runward._present.reasons import spans
from runward._store.files import names_in
from runward._store.snapshot import Snapshot
from runward._values.keys import script_without_keys

MAX_OUTPUTS = 1000


class Outcome(NamedTuple):
    """The tasks of an array that last ended alike."""

    exit_status: int | None
    size: int
    tasks: str


class Job(NamedTuple):
    spec: JobSpec
    script: str
    outputs: list[str]
    """The names in the folder of outputs, up to `MAX_OUTPUTS`."""
    unlisted: int
    folder: str
    array: list[Outcome]


def job_of(storage: Storage, snapshot: Snapshot) -> Job | None:
    """A job that holds a run's nodes is runward's own, and has neither to show."""
    spec, folder = snapshot.run.spec, snapshot.folder
    if not isinstance(spec, JobSpec) or folder.run != ROOT:
        return None
    names = names_in(folder.outputs) if storage.holds(folder.outputs) else []
    listed = names[:MAX_OUTPUTS]
    script = script_without_keys((spec.script or b"").decode(errors="replace"))
    place = folder.locate(folder.outputs.name)
    return Job(spec, script, listed, len(names) - len(listed), place, _outcomes(snapshot))


def _outcomes(snapshot: Snapshot) -> list[Outcome]:
    """Failures come first."""
    alike: dict[int | None, list[int]] = {}
    for task, status in exit_statuses(snapshot.run.attempts).items():
        alike.setdefault(status, []).append(task)
    in_order = sorted(alike, key=lambda status: (not status, status == 0, status))
    return [Outcome(each, len(alike[each]), spans(ranges_of(alike[each]))) for each in in_order]
