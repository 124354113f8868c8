"""A map's tasks. Each is known by the position of its item among those that the map now has."""

from runward._model.data import Data
from runward._model.faults import Fault
from runward._model.reasons import Text

Ranges = tuple[tuple[int, int], ...]
"""Positions, as pairs of the first and the one after the last."""


class TaskResult(Data, frozen=True, array_like=True, tag="R"):
    """What came of one task. A worker writes a list of these at a time, which is a chunk."""

    value: bytes = b""
    """What a function returned, pickled."""
    output: bytes = b""
    errors: bytes = b""
    """A command's standard error. A function's is in its `output`."""
    item: str = ""
    """The item as text, if there is anything to show under it."""
    fault: Fault | None = None


class TaskFailure(Data, frozen=True):
    position: int
    item: str
    kind: str
    """The same for failures that differ only by their items."""
    summary: Text
    fault: Fault | None = None
    """Given for the first of its kind."""


class Chunk(Data, frozen=True):
    """The results of some tasks, and where in the run's `results` folder they are."""

    ranges: Ranges
    file: str = ""
    """Empty for a task that failed by ending its workers, which wrote nothing."""
    offset: int = 0
    size: int = 0
    failures: tuple[TaskFailure, ...] = ()


class TaskGroup(Data, frozen=True):
    """The tasks that have failed in one way."""

    kind: str
    summary: Text
    count: int
    items: tuple[str, ...]
    """The first few."""


class TaskCounts(Data, frozen=True):
    done: int = 0
    failed: int = 0
    running: int = 0
    """Those that are with a worker."""
    rate: float = 0.0
    """In tasks a second, of late."""
    groups: tuple[TaskGroup, ...] = ()
    """The largest."""


# The lines of the task log.


class Source(Data, frozen=True):
    """The news that a line answers. A new controller hears all news again."""

    worker: str
    attempt: int
    number: int


class Given(Data, frozen=True, tag="Given"):
    source: Source
    ranges: Ranges
    is_first: bool = False
    """The worker has had no batch before, in this attempt."""


class Recorded(Data, frozen=True, tag="Recorded"):
    source: Source | None
    chunk: Chunk | None
    returned: Ranges = ()
    """Tasks that the worker has not begun, and leaves to others."""
    keys: bytes = b""
    """The keys of the chunk's items, by which a later list of items finds its results."""


class Struck(Data, frozen=True, tag="Struck"):
    """A worker has ended in a way that one of these tasks may have caused."""

    ranges: Ranges


class LogHeader(Data, frozen=True, tag="Header"):
    """The first line of each controller's part of the log."""

    digest: str
    """That of the items to which its positions refer."""
    generation: int


LogLine = Given | Recorded | Struck
