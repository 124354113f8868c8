"""What a sweep asks of its searcher and its scheduler.

Neither is ever saved in mid-sweep. Each is pickled once, unused; a controller that carries a sweep
on loads that copy and replays the history into it. The classes that users pick among are public and
these protocols are not, which is why their methods have private names.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from runward._model.data import Data
from runward._model.spec import Objective, Resources

Config = dict[str, Any]
Warn = Callable[[str], None]


class Continue(Data, frozen=True):
    pass


class Stop(Data, frozen=True):
    reason: str


TrialVerdict = Continue | Stop


class Searcher(Protocol):
    @property
    def _own_objective(self) -> Objective | None:
        """What it was told to look for, if it was."""

    @property
    def _own_settings(self) -> Config:
        """What it was told of where to search, which is as much the experiment as the space."""

    def _plan(self, space: Config, num_samples: int, objective: Objective | None) -> int | None:
        """Take the search space, or refuse it with `UsageError`. Called before pickling.

        Returns the number of trials, or None if `num_samples` is -1.
        """

    def _start(self, seed: int) -> None:
        """Called once in each controller, before the methods below."""

    def _suggest(self, index: int) -> Config | None:
        """The config of the next trial, or None if there are no more. Indexes start at 0."""

    def _recall(self, index: int, config: Config) -> None:
        """Learn of a trial that an earlier controller suggested. These come first, in order."""

    def _tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
        """Learn a trial's result, at most once. `metrics` is None if it failed."""


class TrialScheduler(Protocol):
    def _plan(self, objective: Objective | None) -> Objective | None:
        """Take the sweep's objective, or refuse with `UsageError`. Returns the one it ranks on."""

    def _judge(self, trial: str, metrics: Mapping[str, Any]) -> str | None:
        """Learn of a report or a validation's result. Returns why the trial should stop, or None.

        `metrics` has `training_iteration` and `time_total_s`, and may lack the objective's metric.
        The same iteration can come twice, and validations can come late and out of order.
        """


class StopRule:
    """`RunConfig.stop`. This one never stops anything."""

    has_memory = False
    """Whether a controller that carries a sweep on must replay the history into it."""

    def judge(self, run: str, metrics: Mapping[str, Any], warn: Warn) -> str | None:
        """Like a scheduler's."""
        return None

    def why_end_all(self) -> str | None:
        return None


class Plan(Data, frozen=True):
    """What a sweep's code file holds."""

    searcher: Searcher
    scheduler: TrialScheduler | None
    resources_for: Callable[[Config], Resources]
