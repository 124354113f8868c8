"""What a would-be controller means to do with a run."""

from pathlib import Path

from runward._core.experiment import Allowed
from runward._core.opening import Errored
from runward._model.data import Data
from runward._model.provenance import Invocation
from runward._model.spec import RootSpec, TrialSpec
from runward._store.folder import Folder


class Intent(Data, frozen=True):
    """What a would-be controller is to do: start a run, carry it on, or abort it."""

    root: str
    spec: RootSpec | None = None
    """By default, the one that the run has."""
    errored: Errored = "keep"
    only: str | None = None
    """The one trial that a person has asked to resume."""
    abort: bool = False
    """The run is only to be ended."""
    allowed: Allowed = False
    """The changes with which a run that has results may be carried on."""
    trials: dict[str, TrialSpec] = {}
    """New configs for a sweep's unfinished trials."""
    fresh: bool = False
    moved_to: str | None = None
    """The name that the earlier run has been given, for `fresh`."""
    is_resume: bool = False
    """`spec` is the run's own, with its files as they now are."""
    token: str | None = None
    """The controller's token, if a process that it is to own has been started already."""
    unless_ended: bool = False
    """The run was live when it was asked for, so an ending that has come since then stands."""
    carries_on: bool = False
    """Only a controller is wanted. The run is to go on just as it was."""
    hands_over: bool = False
    """No person waits for this controller. It leaves the run to a job, or to a person who asks."""
    invocation: Invocation | None = None
    """Set if the attempts to come get the project's files as they now are."""

    @property
    def folder(self) -> Folder:
        return Folder(Path(self.root))
