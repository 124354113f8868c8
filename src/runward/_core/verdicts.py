"""What a scheduler or a stop rule can say of a result."""

from runward._model.data import Data


class Continue(Data, frozen=True):
    """The verdict that a trial goes on."""


class Stop(Data, frozen=True):
    """The verdict that a trial, or a whole sweep, ends early."""

    reason: str


TrialVerdict = Continue | Stop
