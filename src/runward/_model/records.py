"""The journal's records. Their tags and fields are the storage format.

Records are facts, decisions included. Reading a journal therefore decides nothing, and a later
change of policy can't change what an old run says.
"""

from enum import StrEnum
from typing import Any

from runward._model.checkpoints import CheckpointStatus, Manifest
from runward._model.data import Data
from runward._model.exit_codes import Outcome
from runward._model.faults import Failure, Fault
from runward._model.jobs import Submission
from runward._model.reasons import Text
from runward._model.reports import Metrics, Row
from runward._model.retry import Decision, Spent
from runward._model.spec import Spec, StartingPoint, TrialSpec
from runward._model.states import State
from runward._model.tasks import TaskCounts, TaskFailure
from runward._model.timing import Timing


class Role(StrEnum):
    """What a child run is to its parent."""

    TRIAL = "trial"
    ALLOCATION = "allocation"
    """A batch job that holds nodes for the parent's workers."""
    WORKER = "worker"
    """A process that does a map's tasks."""


class Opened(Data, frozen=True, tag="Opened"):
    """A controller took the run on, for the first time or again."""

    spec: Spec
    spent: Spent = Spent()
    outcome: Outcome | None = None
    """Set when only the ending is left to do."""
    from_scratch: bool = False
    """Earlier results no longer count."""
    revalidate: bool = False
    """Kept checkpoints whose validation failed are pending again."""
    parent: str | None = None
    role: Role | None = None
    """A child run's first record has its parent's name, and its role there."""
    is_handover: bool = False
    """Only the controller is another, so a pause and the warnings stand."""
    starts_over: bool = False
    """The attempts to come don't go on from the earlier ones, so trackers keep them apart."""


class Moved(Data, frozen=True, tag="Moved"):
    state: State
    reason: Text = ""


class Concluded(Data, frozen=True, tag="Concluded"):
    """The outcome is known. It stays hidden until the run is terminal."""

    outcome: Outcome


class PauseChanged(Data, frozen=True, tag="PauseChanged"):
    wanted: bool


class Noted(Data, frozen=True, tag="Noted"):
    warning: Text


class WaitEnded(Data, frozen=True, tag="WaitEnded"):
    """The run no longer waits for others, and is INITIALIZING again."""

    is_met: bool
    """False if it is only to be ended."""
    start_from: StartingPoint | None = None
    """The checkpoint that it has taken from one of those runs."""


class AttemptStarted(Data, frozen=True, tag="AttemptStarted"):
    attempt: int
    checkpoint: str | None = None
    """The checkpoint that the attempt goes on from, if its agent will send no `CheckpointRead`."""
    at: float | None = None
    """The time of the start, if that was well before a controller heard of it."""
    allocation: str | None = None
    """The batch job, among the runs of this journal, that holds its nodes."""
    size: int = 0
    """How many workers it has, if the group is elastic."""
    guests: dict[str, int] = {}
    """How many of those are in each of the other allocations that have joined the group."""
    invocation: str = ""
    """Whose code its agent runs. A job that was adopted still has an earlier one's."""


class NodeDescribed(Data, frozen=True, tag="NodeDescribed"):
    """With what one node runs the attempt's workers."""

    host: str
    environment: str
    """The name of a file in the `provenance` folder."""
    gpus: tuple[str, ...] = ()
    """The models of those that the workers can see."""


class Worker(Data, frozen=True):
    rank: int
    host: str
    pid: int
    gpus: tuple[str, ...] = ()


class WorkersReady(Data, frozen=True, tag="WorkersReady"):
    workers: tuple[Worker, ...]
    at: float | None = None


class Timed(Data, frozen=True, tag="Timed"):
    """It replaces the attempt's earlier ones."""

    timing: Timing


class CheckpointRead(Data, frozen=True, tag="CheckpointRead"):
    """A worker has asked for the checkpoint to go on from."""

    checkpoint: str | None = None
    """None if there was none, or if the attempt had already made one of its own."""


class WarningHandled(Data, frozen=True, tag="WarningHandled"):
    """A script has shown that it acts on a warning of preemption."""


class JobChanged(Data, frozen=True, tag="JobChanged"):
    job: Submission


class Delayed(Data, frozen=True, tag="Delayed"):
    """A step of a batch job has to wait. With no reason, it no longer does."""

    reason: Text


class Waiting(Data, frozen=True, tag="Waiting"):
    """What stands between a run and its nodes. With no reason, nothing does any more."""

    reason: Text


class AttemptFailed(Data, frozen=True, tag="AttemptFailed"):
    """Recorded as soon as the root cause is known, while the other workers are being stopped."""

    failure: Failure
    decision: Decision


class SizeWanted(Data, frozen=True, tag="SizeWanted"):
    """A person has asked for this many workers."""

    size: int


class Resizing(Data, frozen=True, tag="Resizing"):
    """The attempt is being stopped, with no failure, for another on other nodes."""

    reason: Text
    slow_node: str = ""
    """The run keeps off this node from now on."""


class AttemptEnded(Data, frozen=True, tag="AttemptEnded"):
    """The attempt's workers are gone, with all their descendants."""

    last: Row | None = None
    """Rank 0's last report."""
    returned: bool = False
    value: Any = None
    """What rank 0 returned, in the stored form of metrics."""
    at: float | None = None
    value_file: str | None = None
    """A file in the run's folder, for a value that is large or is not plain data."""
    was_lost: bool = False
    """Its agent vanished, so the attempt ended at some unknown time before this record."""
    saved_to_stop: bool = False
    """The workers were asked to save what they could and to stop, and did."""


class CheckpointCommitted(Data, frozen=True, tag="CheckpointCommitted"):
    manifest: Manifest


class CheckpointDropped(Data, frozen=True, tag="CheckpointDropped"):
    index: int


class ValidationStarted(Data, frozen=True, tag="ValidationStarted"):
    index: int


class ValidationEnded(Data, frozen=True, tag="ValidationEnded"):
    index: int
    status: CheckpointStatus
    """Still PENDING_VALIDATION if it was cancelled, or lost and will be tried again."""
    metrics: Metrics = {}
    fault: Fault | None = None


class TurnEnded(Data, frozen=True, tag="TurnEnded"):
    """A scheduler pauses a trial at this report, to compare it with others or to let them run."""

    milestone: float
    """The scheduler's number for this point in training. A trial pauses once at each."""
    row: Row


class TurnGiven(Data, frozen=True, tag="TurnGiven"):
    """A trial that a scheduler had paused is to go on."""

    is_repeat: bool = False
    """A fault kept it from saving, so it has to reach its last milestone again."""


class CloneStarted(Data, frozen=True, tag="CloneStarted"):
    """A paused trial is to become a copy of another. It has, once it next commits a checkpoint."""

    donor: str
    manifest: Manifest
    """The donor's checkpoint."""
    turn: TurnEnded
    """The end of the donor's turn that made that checkpoint."""
    inherited: TrialSpec
    """The trial's spec with the donor's config, and then with the mutated one."""
    mutated: TrialSpec
    attempt: int = 0
    index: int = 0
    """The numbers of the clone's first attempt, and of its copy of the checkpoint."""


class CloneAbandoned(Data, frozen=True, tag="CloneAbandoned"):
    """A person had deleted the donor's checkpoint."""


class TasksCounted(Data, frozen=True, tag="TasksCounted"):
    """How far a map is. Its task log has the same in full, and may be ahead."""

    counts: TaskCounts


class TaskFailed(Data, frozen=True, tag="TaskFailed"):
    """The first failure of a kind."""

    failure: TaskFailure


Record = (
    Opened
    | Moved
    | Concluded
    | PauseChanged
    | Noted
    | WaitEnded
    | AttemptStarted
    | NodeDescribed
    | WorkersReady
    | Timed
    | CheckpointRead
    | WarningHandled
    | JobChanged
    | Delayed
    | Waiting
    | AttemptFailed
    | SizeWanted
    | Resizing
    | AttemptEnded
    | CheckpointCommitted
    | CheckpointDropped
    | ValidationStarted
    | ValidationEnded
    | TurnEnded
    | TurnGiven
    | CloneStarted
    | CloneAbandoned
    | TasksCounted
    | TaskFailed
)

ROOT = "."


class Entry(Data, frozen=True):
    """One line of a journal."""

    run: str
    """`ROOT` for the run that owns the journal, as a folder can be renamed; or a child's name."""
    time: float
    record: Record
