"""What a scheduler or a stop rule can say of a result."""

from runward._model.data import Data


class Continue(Data, frozen=True):
    """The verdict that a trial goes on."""


class Stop(Data, frozen=True):
    """The verdict that a trial, or a whole sweep, ends early."""

    reason: str
    is_complete: bool = False
    """The trial has had all the training that any was to have."""


class Pause(Data, frozen=True):
    """The verdict that a trial's turn ends, unless one has ended at this milestone or a later."""

    milestone: float
    needs_score: bool = False
    """It holds only for a report that has the ranked metric, or whose validation will."""
    needs_checkpoint: bool = False


TrialVerdict = Continue | Stop | Pause
