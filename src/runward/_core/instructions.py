"""What a run's machine asks of the controller, once the records before it are on disk."""

from runward._core.events import Event
from runward._core.job.steps import Step
from runward._model.checkpoints import KeptCheckpoint, Manifest
from runward._model.data import Tagged
from runward._model.retry import Spent
from runward._model.spec import TrainSpec

# For the backend.


class StartGroup(Tagged, frozen=True):
    """All that a group needs to train, commit and restart without its controller."""

    spec: TrainSpec
    attempt: int
    spent: Spent
    latest: Manifest | None
    next_index: int
    can_resume: bool = False
    """An earlier attempt has read its checkpoint, or has handled warnings."""


class StopGroup(Tagged, frozen=True):
    grace_s: float


class HoldRestarts(Tagged, frozen=True):
    """While this holds, a group ends where it would have restarted."""

    hold: bool


class WarnGroup(Tagged, frozen=True):
    signal: str


class Proceed(Tagged, frozen=True):
    """Release the ranks, if they wait for a verdict on this report."""

    report: int


class ListCheckpoints(Tagged, frozen=True):
    rank: int
    checkpoints: tuple[KeptCheckpoint, ...]
    question: int
    """The number of the news that asked. A new controller may answer an old question again."""


class StartValidation(Tagged, frozen=True):
    spec: TrainSpec
    manifest: Manifest


class CancelValidation(Tagged, frozen=True):
    index: int
    grace_s: float


Start = StartGroup | StartValidation
GroupOrder = StopGroup | HoldRestarts | WarnGroup | Proceed | ListCheckpoints
Order = Start | GroupOrder | CancelValidation


def calls_off(order: Order) -> bool:
    """Whether a group or validation that has not yet started should no longer do so."""
    return isinstance(order, StopGroup | CancelValidation) or order == HoldRestarts(True)


# For the controller itself.


class DeleteCheckpoint(Tagged, frozen=True):
    manifest: Manifest


class ForgetCheckpoint(Tagged, frozen=True):
    """It is gone. Remove what runward kept about it, and none of its files."""

    manifest: Manifest


class CheckCheckpoints(Tagged, frozen=True):
    """Look for the kept checkpoints at their URL, and answer `CheckpointsChecked`."""


class ProbeStorage(Tagged, frozen=True):
    """Try the checkpoints' URL once, and answer `StorageProbed`."""


class Tidy(Tagged, frozen=True):
    """Clear up and answer `Tidied`. It is the last step before a terminal state."""


class Leave(Tagged, frozen=True):
    """Stop controlling, though the run has not ended."""


class CreateTrial(Tagged, frozen=True):
    """Open a trial with the searcher's next config, or answer `SearchExhausted`."""

    name: str
    index: int


class TellTrial(Tagged, frozen=True):
    """Queue an event for a trial or, if `name` is `ROOT`, for the sweep itself."""

    name: str
    event: Event


ForStorage = DeleteCheckpoint | ForgetCheckpoint | CheckCheckpoints | ProbeStorage
Instruction = Order | Step | ForStorage | Tidy | Leave | CreateTrial | TellTrial
