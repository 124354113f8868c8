"""What can happen to a run. Events name facts; `instructions` name actions."""

from runward._core.job_steps import StepEnded
from runward._core.task_queue import TaskQueue
from runward._core.verdicts import Continue, TrialVerdict
from runward._model import records as r
from runward._model.checkpoints import Manifest
from runward._model.data import Data
from runward._model.faults import Fault
from runward._model.reasons import Text
from runward._model.reports import Metrics, Row
from runward._model.spec import StartingPoint, TrialSpec
from runward._model.tasks import Chunk, Ranges, Source

# From the group machine. Most of its news is a record, and goes into the journal as it comes.


class Preempting(Data, frozen=True, tag="Preempting"):
    signal: Text


class Reported(Data, frozen=True, tag="Reported"):
    """Every rank has made this report, and it needs a verdict."""

    row: Row
    is_saved: bool = False
    """It has a checkpoint, or the workers can save one on request."""
    validates: bool = False
    is_repeat: bool = False
    """It is the report of an attempt's first checkpoint, whose verdict a fault may have lost."""


class CheckpointsWanted(Data, frozen=True, tag="CheckpointsWanted"):
    """A rank waits for the list of kept checkpoints."""

    rank: int
    validated: bool
    timeout_s: float | None = None


class TasksWanted(Data, frozen=True, tag="TasksWanted"):
    """A map's worker has nothing to do, and waits for up to this many tasks."""

    count: int


class TasksDone(Data, frozen=True, tag="TasksDone"):
    """The chunk is on disk. The tasks that are `returned` have not been begun."""

    chunk: Chunk | None
    returned: Ranges = ()


class GroupEnded(Data, frozen=True, tag="GroupEnded"):
    """No worker is left, and none will be started."""

    start_error: Text | None = None


GroupNews = (
    r.AttemptStarted
    | r.NodeDescribed
    | r.WorkersReady
    | r.Timed
    | r.CheckpointRead
    | r.WarningHandled
    | r.CheckpointCommitted
    | r.AttemptFailed
    | r.Resizing
    | r.AttemptEnded
    | r.Noted
    | Preempting
    | Reported
    | CheckpointsWanted
    | TasksWanted
    | TasksDone
    | GroupEnded
)


class FromGroup(Data, frozen=True, tag="FromGroup"):
    """A group's news. It is numbered from 1, also across requeues, so that repeats are known."""

    number: int
    news: GroupNews
    at: float | None = None
    """When the news was sent, if it went through a file."""


# From the allocation pool and the checkpoint store.


class StoredState(Data, frozen=True):
    """What is in a run's storage, which may be ahead of its journal."""

    manifests: tuple[Manifest, ...] = ()
    last: Row | None = None
    cleaned: frozenset[int] = frozenset()
    """The indexes of the checkpoints that clean-ups have deleted, and that nobody will miss."""


class Surveyed(Data, frozen=True):
    """A new controller has looked at what its predecessor left."""

    stored: StoredState
    has_group: bool = False
    """The run's group is still alive in a batch job. All its news will come again."""
    validating: tuple[int, ...] = ()
    """The checkpoints whose validations are still alive."""


class Admitted(Data, frozen=True):
    """The run may start. For a child, its turn has come."""


class GroupLost(Data, frozen=True):
    """The group's agents are gone, with all that they had started."""

    fault: Fault | None
    """None if the allocation was cancelled because the group was to stop."""
    stored: StoredState = StoredState()


class Requeued(Data, frozen=True):
    """The group's job is back in the queue. Its next agent will tell what happened."""


class Noticed(Data, frozen=True):
    """The controller has found something out that a person should know."""

    warning: Text


class Awaiting(Data, frozen=True):
    """What the backend waits for. The reason is empty once it waits for nothing."""

    reason: Text
    stalled: bool = False
    """The backend's backoff has run out."""


class ValidationGone(Data, frozen=True, tag="ValidationGone"):
    """A validation's processes are gone. With no metrics, fault or timeout, it was cancelled."""

    index: int
    metrics: Metrics | None = None
    fault: Fault | None = None
    timed_out: bool = False


class CheckpointsChecked(Data, frozen=True):
    gone: tuple[int, ...] = ()
    """The indexes of the kept checkpoints that a person has deleted."""


class CheckpointCopied(Data, frozen=True):
    """The answer to `CopyCheckpoint`."""

    manifest: Manifest | None
    """None if the original is gone."""


class StorageProbed(Data, frozen=True):
    is_back: bool


class Tidied(Data, frozen=True):
    pass


class Tick(Data, frozen=True):
    """The machine's deadline may have come."""


# From people, signals and the user's code in the controller.


class AbortRequested(Data, frozen=True):
    reason: Text
    force: bool = False


class PauseRequested(Data, frozen=True):
    pass


class ResumeRequested(Data, frozen=True):
    pass


class ResizeRequested(Data, frozen=True):
    size: int


class RetryRequested(Data, frozen=True):
    """A person wants children that have ended to go on: the aborted ones, or the one named."""

    errored_too: bool = False
    only: str | None = None


class Signalled(Data, frozen=True):
    """The controller got a preemption warning. If it is `fatal`, the controller must go too."""

    signal: str
    fatal: bool


class Judged(Data, frozen=True):
    """The answer to the instruction `Judge`."""

    verdict: TrialVerdict = Continue()
    attempt: int | None = None
    """The attempt whose report may go on. A later one's report needs a verdict of its own."""
    row: Row | None = None
    """The report at which a `Pause` holds."""


class StopRequested(Data, frozen=True):
    """The run is to end early, as a success."""

    reason: Text


class FailedOutright(Data, frozen=True):
    """The run has failed outside its workers: its backend has refused, or a searcher has raised."""

    fault: Fault


# For a run that supervises children.


class RoomFound(Data, frozen=True):
    """The allocation pool could place another child."""


class ChildProposed(Data, frozen=True):
    """The answer to `ProposeChild`."""

    spec: TrialSpec | None
    """None if there is no more work."""
    may_come: bool = False
    """There may be more, once other children have results."""
    name: str | None = None
    """By default the child is numbered."""


class TurnsChosen(Data, frozen=True):
    """The answer to `ChooseTurns`: the paused children that are to go on, some as clones."""

    turns: dict[str, r.CloneStarted | None] = {}


class TurnChosen(Data, frozen=True):
    """A paused child is to go on, once it is admitted again."""

    clone: r.CloneStarted | None = None


class ChildAdopted(Data, frozen=True):
    """The child's workers or validations have outlived the last controller, so it needs no room."""

    name: str


class ChildSettled(Data, frozen=True):
    """The child has become terminal or PAUSED."""

    name: str


class ResultTold(Data, frozen=True):
    """The answer to `TellResult`."""


# For a run that waits for others.


class AwaitedRun(Data, frozen=True):
    name: str
    status: str
    """Empty if it can't be read."""
    has_ended: bool = False
    cause: Text = ""
    jobs: tuple[str, ...] = ()
    """Its batch jobs, on the scheduler of the run that waits."""


class AwaitedSeen(Data, frozen=True):
    unfinished: tuple[AwaitedRun, ...]
    start_from: StartingPoint | None = None
    """The checkpoint that has been copied for the run, once all have finished."""


class StartNotTaken(Data, frozen=True):
    """The awaited runs have finished, but the checkpoint to start from can't be had."""

    asked: str
    cause: Text


# For a map and its workers.


class TasksLoaded(Data, frozen=True):
    """The answer to `LoadTasks`."""

    queue: TaskQueue


class FromWorker(Data, frozen=True):
    source: Source
    news: TasksWanted | TasksDone


class WorkerEnded(Data, frozen=True):
    """An attempt of a map's worker is over, and has told all that it will."""

    worker: str
    attempt: int


class TasksChosen(Data, frozen=True):
    """The answer to a worker's `TasksWanted`. With no tasks, the worker is to return."""

    source: Source
    ranges: Ranges


Event = (
    FromGroup
    | Surveyed
    | Admitted
    | GroupLost
    | Requeued
    | Awaiting
    | Noticed
    | ValidationGone
    | CheckpointsChecked
    | CheckpointCopied
    | StorageProbed
    | Tidied
    | Tick
    | AbortRequested
    | PauseRequested
    | ResumeRequested
    | ResizeRequested
    | RetryRequested
    | Signalled
    | StepEnded
    | Judged
    | StopRequested
    | FailedOutright
    | RoomFound
    | ChildProposed
    | TurnsChosen
    | TurnChosen
    | ChildAdopted
    | ChildSettled
    | ResultTold
    | AwaitedSeen
    | StartNotTaken
    | TasksLoaded
    | FromWorker
    | WorkerEnded
    | TasksChosen
)
