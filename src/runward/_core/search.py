"""What a sweep asks of its searcher and its scheduler.

Neither is ever saved in mid-sweep. Each is pickled once, unused; a controller that carries a sweep
on loads that copy and replays the history into it.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from runward._core.data import Data
from runward._core.spec import Objective, Resources

Config = dict[str, Any]


class Searcher(Protocol):
    def plan(self, space: Config, num_samples: int, objective: Objective | None) -> int | None:
        """Take the search space, or refuse it with `UsageError`. Called before pickling.

        Returns the number of trials, or None if `num_samples` is -1.
        """

    def start(self, seed: int) -> None:
        """Called once in each controller, before the methods below."""

    def suggest(self, index: int) -> Config | None:
        """The config of the next trial, or None if there are no more. Indexes start at 0."""

    def recall(self, index: int, config: Config) -> None:
        """Learn of a trial that an earlier controller suggested. These come first, in order."""

    def tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
        """Learn a trial's result, at most once. `metrics` is None if it failed."""


class TrialScheduler(Protocol):
    def plan(self, objective: Objective | None) -> Objective | None:
        """Take the sweep's objective, or refuse with `UsageError`. Returns the one it ranks on."""

    def judge(self, trial: str, metrics: Mapping[str, Any]) -> str | None:
        """Learn of a report or a validation's result. Returns why the trial should stop, or None.

        `metrics` has `training_iteration` and `time_total_s`, and may lack the objective's metric.
        The same iteration can come twice, and validations can come late and out of order.
        """


StopRule = Callable[[str, Mapping[str, Any]], str | None]
"""`RunConfig.stop`, in the shape of `TrialScheduler.judge`."""


class Plan(Data, frozen=True):
    """What a sweep's code file holds."""

    searcher: Searcher
    scheduler: TrialScheduler | None
    resources_for: Callable[[Config], Resources]
