"""What an attempt's workers and agents measure of its speed. It is stored in the journal."""

from runward._model.data import Data


class Straggler(Data, frozen=True):
    """A rank that the others keep waiting for."""

    rank: int
    ratio: float
    """Its own time in a step, over that of a typical other rank."""
    is_data: bool
    """Most of the excess is spent waiting for batches, and not computing."""
    since_s: float
    """From the attempt's start."""


class GpuUse(Data, frozen=True):
    """Shares of 1: the mean of the utilisation, and the most memory that any GPU had in use."""

    busy: float
    memory: float


class Timing(Data, frozen=True):
    """An attempt so far."""

    age_s: float = 0.0
    loop_s: float = 0.0
    """The time in `State`'s loops. The next two are parts of it, for the slowest rank."""
    data_s: float = 0.0
    saving_s: float = 0.0
    straggler: Straggler | None = None
    gpus: GpuUse | None = None
