"""What a batch job of the user's runs, and what it has brought back."""

from typing import NamedTuple

from runward._dashboard.storage import Storage
from runward._model.records import ROOT
from runward._model.spec import JobSpec
from runward._store.files import names_in
from runward._store.snapshot import Snapshot

MAX_OUTPUTS = 1000


class Job(NamedTuple):
    spec: JobSpec
    script: str
    outputs: list[str]
    """The names in the folder of outputs, up to `MAX_OUTPUTS`."""
    unlisted: int
    folder: str


def job_of(storage: Storage, snapshot: Snapshot) -> Job | None:
    """A job that holds a run's nodes is runward's own, and has neither to show."""
    spec, folder = snapshot.run.spec, snapshot.folder
    if not isinstance(spec, JobSpec) or folder.run != ROOT:
        return None
    names = names_in(folder.outputs) if storage.holds(folder.outputs) else []
    listed = names[:MAX_OUTPUTS]
    script = (spec.script or b"").decode(errors="replace")
    return Job(spec, script, listed, len(names) - len(listed), folder.locate(folder.outputs.name))
