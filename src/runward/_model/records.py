"""The journal's records. Their names and fields are the storage format.

Records are facts, decisions included. Reading a journal therefore decides nothing, and a later
change of policy can't change what an old run says.
"""

from typing import Any

from runward._model.checkpoints import CheckpointStatus, Manifest
from runward._model.data import Data, Tagged
from runward._model.exit_codes import ExitCode
from runward._model.faults import Failure, Fault
from runward._model.jobs import Submission
from runward._model.reports import Metrics, Row
from runward._model.retry import Decision, Spent
from runward._model.spec import Spec
from runward._model.states import State


class Opened(Tagged, frozen=True):
    """A controller took the run on, for the first time or again."""

    spec: Spec
    spent: Spent = Spent()
    outcome: ExitCode | None = None
    """Set when only the ending is left to do."""
    from_scratch: bool = False
    """Earlier results no longer count."""
    revalidate: bool = False
    """KeptCheckpoint checkpoints whose validation failed are pending again."""


class Moved(Tagged, frozen=True):
    state: State
    reason: str = ""


class Concluded(Tagged, frozen=True):
    """The outcome is known. It stays hidden until the run is terminal."""

    outcome: ExitCode


class PauseChanged(Tagged, frozen=True):
    wanted: bool


class Noted(Tagged, frozen=True):
    warning: str


class AttemptStarted(Tagged, frozen=True):
    attempt: int
    checkpoint: str | None = None
    """Only in format 1, which has no `CheckpointRead`."""
    at: float | None = None
    """When, if that was well before a controller heard of it."""
    allocation: str | None = None
    """The batch job, among the runs of this journal, that holds its nodes."""


class Worker(Data, frozen=True):
    rank: int
    host: str
    pid: int
    gpus: tuple[str, ...] = ()


class WorkersReady(Tagged, frozen=True):
    workers: tuple[Worker, ...]


class CheckpointRead(Tagged, frozen=True):
    """A worker has asked for the checkpoint to go on from."""

    checkpoint: str | None = None
    """None if there was none, or if the attempt had already made one of its own."""


class WarningHandled(Tagged, frozen=True):
    """A script has shown that it acts on a warning of preemption."""


class JobChanged(Tagged, frozen=True):
    job: Submission


class Delayed(Tagged, frozen=True):
    """A step of a batch job has to wait. With no reason, it no longer does."""

    reason: str


class Waiting(Tagged, frozen=True):
    """What stands between a run and its nodes. With no reason, nothing does any more."""

    reason: str


class AttemptFailed(Tagged, frozen=True):
    """Recorded as soon as the culprit is known, while the other workers are being stopped."""

    failure: Failure
    decision: Decision


class AttemptEnded(Tagged, frozen=True):
    """Its workers are gone, with all their descendants."""

    last: Row | None = None
    """Rank 0's last report."""
    returned: bool = False
    value: Any = None
    """What rank 0 returned, in the stored form of metrics."""
    at: float | None = None
    value_file: str | None = None
    """In the run's folder, for a value that is large or is not plain data."""


class CheckpointCommitted(Tagged, frozen=True):
    manifest: Manifest


class CheckpointDropped(Tagged, frozen=True):
    index: int


class ValidationStarted(Tagged, frozen=True):
    index: int


class ValidationEnded(Tagged, frozen=True):
    index: int
    status: CheckpointStatus
    """Still PENDING_VALIDATION if it was cancelled, or lost and will be tried again."""
    metrics: Metrics = {}
    fault: Fault | None = None


Record = (
    Opened
    | Moved
    | Concluded
    | PauseChanged
    | Noted
    | AttemptStarted
    | WorkersReady
    | CheckpointRead
    | WarningHandled
    | JobChanged
    | Delayed
    | Waiting
    | AttemptFailed
    | AttemptEnded
    | CheckpointCommitted
    | CheckpointDropped
    | ValidationStarted
    | ValidationEnded
)

ROOT = "."


class Entry(Data, frozen=True):
    """One line of a journal."""

    run: str
    """`ROOT` for the run that owns the journal, as a folder can be renamed; or a trial or job."""
    time: float
    record: Record
