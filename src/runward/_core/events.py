"""What can happen to a run. Events name facts; `instructions` name actions."""

from runward._core.job.steps import StepEnded
from runward._model import records as r
from runward._model.checkpoints import Manifest
from runward._model.data import Data, Tagged
from runward._model.faults import Fault
from runward._model.reports import Metrics, Row

# From the group machine. Most of what it tells is recorded as it comes.


class Preempting(Tagged, frozen=True):
    signal: str


class Reported(Tagged, frozen=True):
    """Every rank has made this report, and waits to hear whether to go on."""

    row: Row


class CheckpointsWanted(Tagged, frozen=True):
    rank: int
    validated: bool
    timeout_s: float | None = None


class GroupEnded(Tagged, frozen=True):
    """No worker is left, and none will be started."""

    start_error: str | None = None


GroupNews = (
    r.AttemptStarted
    | r.WorkersReady
    | r.CheckpointRead
    | r.WarningHandled
    | r.CheckpointCommitted
    | r.AttemptFailed
    | r.AttemptEnded
    | r.Noted
    | Preempting
    | Reported
    | CheckpointsWanted
    | GroupEnded
)


class FromGroup(Tagged, frozen=True):
    """Numbered from 1 within a group, through all its job's lives, so it can be heard twice."""

    number: int
    news: GroupNews
    at: float | None = None
    """When it was told, if it has since lain in a file."""


# From the backend and the disk.


class StoredState(Data, frozen=True):
    """What is in a run's folder, which may be ahead of its journal."""

    manifests: tuple[Manifest, ...] = ()
    last: Row | None = None


class Surveyed(Tagged, frozen=True):
    """A new controller has looked at what its predecessor left."""

    found: StoredState
    has_group: bool = False
    """The group has outlived it, in a batch job. All its news will be told again."""
    validating: tuple[int, ...] = ()
    """The checkpoints whose validations outlived it."""


class Admitted(Tagged, frozen=True):
    """The run may start. For a trial, its turn has come."""


class GroupLost(Tagged, frozen=True):
    """The agent is gone, with all that it had started."""

    fault: Fault | None
    """None if its job was cancelled because the group was to stop."""
    found: StoredState = StoredState()


class Requeued(Tagged, frozen=True):
    """The group's job is back in the queue. Its next agent will tell what happened."""


class Awaiting(Tagged, frozen=True):
    """What the backend waits for, if anything."""

    reason: str
    stalled: bool = False
    """Its backoff has run out."""


class ValidationGone(Tagged, frozen=True):
    """Its processes are gone. With no metrics, fault or timeout, it was cancelled."""

    index: int
    metrics: Metrics | None = None
    fault: Fault | None = None
    timed_out: bool = False


class CheckpointsChecked(Tagged, frozen=True):
    gone: tuple[int, ...] = ()
    """The indexes of the kept checkpoints that a person has deleted."""


class StorageProbed(Tagged, frozen=True):
    is_back: bool


class Tidied(Tagged, frozen=True):
    pass


class Tick(Tagged, frozen=True):
    """The machine's deadline may have come."""


# From people, signals and the user's code in the controller.


class AbortRequested(Tagged, frozen=True):
    reason: str
    force: bool = False


class PauseRequested(Tagged, frozen=True):
    pass


class ResumeRequested(Tagged, frozen=True):
    pass


class Signalled(Tagged, frozen=True):
    """The controller got a preemption warning. If it is `fatal`, the controller must go too."""

    signal: str
    fatal: bool


class Dismissed(Tagged, frozen=True):
    """The controller's caller has to go. What can outlive the controller is left running."""


class Judged(Tagged, frozen=True):
    """The answer to `Reported`, when it is to go on."""


class StopRequested(Tagged, frozen=True):
    """End early, as a success."""

    reason: str


class FailedOutright(Tagged, frozen=True):
    """Outside the workers, and for good: the backend has refused, or a searcher has raised."""

    fault: Fault


# For a sweep alone.


class RoomFound(Tagged, frozen=True):
    """The backend could place another trial."""


class TrialAdopted(Tagged, frozen=True):
    """Something of it has outlived the last controller, so it needs no room."""

    name: str


class TrialSettled(Tagged, frozen=True):
    """It has become terminal or PAUSED."""

    name: str


class SearchExhausted(Tagged, frozen=True):
    name: str
    """The trial that was not created."""


Event = (
    FromGroup
    | Surveyed
    | Admitted
    | GroupLost
    | Requeued
    | Awaiting
    | ValidationGone
    | CheckpointsChecked
    | StorageProbed
    | Tidied
    | Tick
    | AbortRequested
    | PauseRequested
    | ResumeRequested
    | Signalled
    | Dismissed
    | StepEnded
    | Judged
    | StopRequested
    | FailedOutright
    | RoomFound
    | TrialAdopted
    | TrialSettled
    | SearchExhausted
)
