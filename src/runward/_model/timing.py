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


class Overhead(Data, frozen=True):
    """The time that the slowest rank has spent on other things than its steps."""

    data_s: float = 0.0
    saving_s: float = 0.0


class Timing(Data, frozen=True):
    """An attempt so far."""

    age_s: float = 0.0
    first_step_s: float | None = None
    """Its age when `State`'s first loop began."""
    overhead: Overhead = Overhead()
    saved_overhead: Overhead = Overhead()
    """As of the last checkpoint that a run can go on from."""
    straggler: Straggler | None = None
    gpus: GpuUse | None = None
