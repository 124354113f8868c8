"""What there is to tell a callback, and how the controller knows one."""

from typing import Protocol

from runward._model.checkpoints import Manifest
from runward._model.data import Data
from runward._model.faults import Failure, Fault
from runward._model.reports import Metrics, Row
from runward._model.spec import Spec
from runward._model.states import State
from runward._store.folder import Folder


class Reported(Data, frozen=True):
    rows: list[Row]
    """By rank."""
    manifest: Manifest | None


class Validated(Data, frozen=True):
    manifest: Manifest
    metrics: Metrics
    fault: Fault | None


class Failed(Data, frozen=True):
    failure: Failure
    size: int = 0
    """The number of workers, if the group is elastic."""


class StatusChanged(Data, frozen=True):
    status: State
    detail: str


Happening = Reported | Validated | Failed | StatusChanged


class News(Data, frozen=True):
    """What happened, to which run, and when."""

    what: Happening
    folder: Folder
    spec: Spec
    created_at: float
    attempt: int
    report: int | None
    time: float
    starts_over: int = 0
    """How often the run had started over by then."""


class Listener(Protocol):
    """One of the user's callbacks, as the controller calls it."""

    @property
    def name(self) -> str: ...

    @property
    def wants_reports(self) -> bool:
        """If not, the metrics files are left unread."""

    def hear(self, news: News) -> None:
        """Runs the user's code, and so may raise anything or never return."""

    def leave(self) -> None:
        """This controller has nothing more to tell, though the run may go on."""


class Stored(Data, frozen=True):
    """A run's code file of callbacks holds a list of these, so that each can fail alone."""

    name: str
    pickled: bytes | None
    """A `Listener`, or None if it couldn't be pickled."""
