"""What both trackers can be asked to do."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from runward._model.states import State
from runward._model.trackers import Point, TrackerRun


class Title(NamedTuple):
    """What a new tracker run is called, and what it belongs to."""

    key: str
    """Unique to the run or trial, and the same for each of its controllers."""
    name: str
    sweep: str | None = None
    parent: TrackerRun | None = None
    """The sweep's own tracker run, where it has one."""
    tags: Sequence[str] = ()


class Connection(Protocol):
    """A tracker run that is open, and so shows as running."""

    run: TrackerRun
    """What to store, in order to open it again."""

    def configure(self, config: Mapping[str, Any]) -> None: ...

    def log(self, points: Sequence[Point], first: int) -> None:
        """`first` is the number of the run's points that come before these."""

    def close(self, status: State, latest: Mapping[str, float]) -> None:
        """With RUNNING, the run goes on under another controller."""
