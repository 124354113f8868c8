"""What both trackers have in common."""

import os
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from runward._model.errors import RunwardError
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


@contextmanager
def hiding_credentials() -> Iterator[None]:
    """A client's error quotes the URL that it asked, and errors are written to the run's folder."""
    try:
        yield
    except Exception as error:
        whole = "".join(traceback.format_exception(error))
        if _masked(whole) != whole:
            raise RunwardError(_masked(f"{type(error).__name__}: {error}")) from None
        raise


def _masked(text: str) -> str:
    query = os.environ.get("MLFLOW_TRACKING_URI", "").partition("?")[2]
    return re.sub(r"(?<=://)\S+@", "", text.replace(f"?{query}", "") if query else text)
