"""What a run's machine asks of the controller, once the records before it are on disk."""

from runward._core.events import Event, Reported
from runward._core.history import Validation
from runward._core.job_steps import Step
from runward._model.checkpoints import KeptCheckpoint, Manifest
from runward._model.data import Data
from runward._model.records import CloneStarted, Role
from runward._model.retry import Spent
from runward._model.spec import Spec, TrainSpec
from runward._model.tasks import LogLine, Ranges

# For the agents. These orders reach them through the allocation pool.


class StartGroup(Data, frozen=True, tag="StartGroup"):
    """All that a group needs to train, commit and restart without its controller."""

    spec: TrainSpec
    attempt: int
    spent: Spent
    latest: Manifest | None
    next_index: int
    can_resume: bool = False
    """An earlier attempt has read its checkpoint, or has handled warnings."""
    may_move: bool = False
    """The pool knows of another node that could take the place of a bad one."""
    has_reported: bool = False
    wanted: int = 0
    expected: int = 0
    """For an elastic group: the size to aim for, and the one that the pool has nodes for now."""


class JoinGroup(Data, frozen=True, tag="JoinGroup"):
    """Offer this allocation's nodes to the lead agent of the one that an elastic group is in."""

    home: str
    address: tuple[str, int]
    guest: str
    """This allocation's own name."""


class Resize(Data, frozen=True, tag="Resize"):
    size: int
    forgives: bool = False
    """The request is new, so bad nodes are to be tried again."""


class StopGroup(Data, frozen=True, tag="StopGroup"):
    grace_s: float


class SaveAndStop(Data, frozen=True, tag="SaveAndStop"):
    """Stop once the last report's checkpoint is committed, or a loop has saved after its step."""


class HoldRestarts(Data, frozen=True, tag="HoldRestarts"):
    """While this holds, a group ends where it would have restarted."""

    hold: bool


class WarnGroup(Data, frozen=True, tag="WarnGroup"):
    signal: str


class Proceed(Data, frozen=True, tag="Proceed"):
    """Release the ranks, if they wait for a verdict on this report."""

    report: int
    attempt: int | None = None
    """None stands for whichever attempt is running."""


class ListCheckpoints(Data, frozen=True, tag="ListCheckpoints"):
    rank: int
    checkpoints: tuple[KeptCheckpoint, ...]
    question: int
    """The number of the news that asked. A new controller may answer an old question again."""


class GiveTasks(Data, frozen=True, tag="GiveTasks"):
    question: int
    """The number of the news that asked."""
    ranges: Ranges = ()


class StartValidation(Data, frozen=True, tag="StartValidation"):
    spec: TrainSpec
    manifest: Manifest


class CancelValidation(Data, frozen=True, tag="CancelValidation"):
    index: int
    grace_s: float


Start = StartGroup | StartValidation
GroupOrder = (
    StopGroup
    | SaveAndStop
    | HoldRestarts
    | WarnGroup
    | Proceed
    | ListCheckpoints
    | GiveTasks
    | Resize
)
Order = Start | GroupOrder | CancelValidation | JoinGroup


def calls_off(order: Order) -> bool:
    """Whether a group or validation that has not yet started should no longer do so."""
    stops = isinstance(order, StopGroup | SaveAndStop | CancelValidation)
    return stops or order == HoldRestarts(True)


# For the checkpoint store.


class DeleteCheckpoint(Data, frozen=True):
    manifest: Manifest


class ForgetCheckpoint(Data, frozen=True):
    """Remove what runward kept about a checkpoint that a person has deleted."""

    manifest: Manifest


class CheckCheckpoints(Data, frozen=True):
    """Look for the kept checkpoints, and answer `CheckpointsChecked`."""


class CopyCheckpoint(Data, frozen=True):
    """Commit a copy of the donor's checkpoint as this trial's, and answer `CheckpointCopied`."""

    clone: CloneStarted


class ProbeStorage(Data, frozen=True):
    """Try the checkpoints' storage once, and answer `StorageProbed`."""


ForStorage = DeleteCheckpoint | ForgetCheckpoint | CheckCheckpoints | CopyCheckpoint | ProbeStorage

# For the user's searcher, scheduler and stop rule.


class Judge(Data, frozen=True):
    """Get a verdict on a report or a validation, and answer `Judged`."""

    result: Reported | Validation


class ProposeChild(Data, frozen=True):
    """Get the next child's spec, and answer `ChildProposed`."""

    index: int


class TellResult(Data, frozen=True):
    """Tell the searcher how a child has ended, and answer `ResultTold`."""

    name: str


class ChooseTurns(Data, frozen=True):
    """Ask the scheduler which paused children go on, and answer `TurnsChosen`."""

    can_grow: bool
    """The room could go to a new child instead."""


ForSearch = Judge | ProposeChild | TellResult | ChooseTurns

# For a map's task log.


class LoadTasks(Data, frozen=True):
    """Read the log, and answer `TasksLoaded`."""


class LogTasks(Data, frozen=True):
    """The line is on disk before any other instruction that comes with it is performed."""

    line: LogLine


# For the controller itself.


class OpenChild(Data, frozen=True):
    """Create a child, or carry on one that has ended."""

    name: str
    role: Role
    spec: Spec


class Post(Data, frozen=True):
    """Queue an event for a run."""

    run: str
    event: Event


class Begin(Data, frozen=True):
    """The wait for other runs is over, so the run's own machine takes over."""


class Tidy(Data, frozen=True):
    """Clear up and answer `Tidied`. It is the last step before a terminal state."""


class Leave(Data, frozen=True):
    """Stop controlling, though the run has not ended."""


Instruction = (
    Order
    | Step
    | ForStorage
    | ForSearch
    | LoadTasks
    | LogTasks
    | OpenChild
    | Post
    | Begin
    | Tidy
    | Leave
)
