"""What is stored of the runs that MLflow and W&B keep for a run."""

from typing import Literal

from runward._model.data import Data
from runward._model.states import State

Tracker = Literal["mlflow", "wandb"]

Place = dict[str, str]
"""Where a tracker keeps a run, such as its server and its project. It never has a credential."""


class TrackerRun(Data, frozen=True):
    """A run in a tracker."""

    tracker: Tracker
    place: Place
    id: str
    status: State = State.RUNNING
    """What the tracker was last told."""
    file: str = ""
    """The file of an offline W&B session that has not been finished."""
    sent: int = 0
    """How many of a callback's points the tracker is known to have."""


class OwnRun(Data, frozen=True):
    """A tracker run that the user's own code has opened."""

    run: TrackerRun
    attempt: int
    """The last attempt that opened it."""
    scope: str = ""
    """A digest of its place and the gist of its name. It is empty if the user chose the id."""
    label: str = ""
    """A digest of the name and the settings that the code gave it. It is empty with neither."""
    verdict: State | None = None
    """The status that the code gave it, unless an interruption or the exit made it do so."""
    is_complete: bool = False
    """The attempt that last opened it has run to its end."""


class Point(Data, frozen=True):
    """The numbers of one report or validation, as text, since JSON has no NaN."""

    step: int
    time: float
    values: dict[str, str]
    is_validation: bool = False
