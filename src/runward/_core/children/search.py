"""The interfaces of a sweep's searcher, its scheduler and a run's stop rule.

Only their settings are stored, never what they have learned. A controller that resumes a sweep
rebuilds them and replays the history into them. The classes that users pick among are public and
these protocols are not, which is why their methods have private names.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from runward._core.verdicts import Continue, TrialVerdict
from runward._model.data import Data
from runward._model.spec import Objective, Resources

Config = dict[str, Any]
Warn = Callable[[str], None]


class Searcher(Protocol):
    """Chooses the config of each trial."""

    @property
    def _own_objective(self) -> Objective | None:
        """The metric and mode that the searcher itself was given, if it was given both."""

    @property
    def _own_settings(self) -> Config:
        """The searcher's arguments that say where to search, and so are part of the experiment."""

    def _plan(self, space: Config, num_samples: int, objective: Objective | None) -> int | None:
        """Take the search space, or refuse it with `UsageError`. Called before storing.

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
    """Compares trials by their results, and stops the unpromising ones."""

    def _plan(self, objective: Objective | None) -> Objective | None:
        """Take the sweep's objective, or refuse with `UsageError`. Returns the one it ranks on."""

    def _judge(self, trial: str, metrics: Mapping[str, Any]) -> TrialVerdict:
        """Learn of a report or a validation's result, and say whether the trial goes on.

        `metrics` has `training_iteration` and `time_total_s`, and may lack the objective's metric.
        The same iteration can come twice, and validations can come late and out of order.
        """


class StopRule:
    """The controller's form of `RunConfig.stop`. This base class never stops anything."""

    has_memory = False
    """Whether a controller that resumes a sweep must replay the history into the rule."""

    def judge(self, run: str, metrics: Mapping[str, Any], warn: Warn) -> TrialVerdict:
        """Say whether a run goes on after this result. `metrics` is as a scheduler gets it."""
        return Continue()

    def judge_sweep(self) -> TrialVerdict:
        """Say whether the whole sweep goes on."""
        return Continue()


class Plan(Data, frozen=True):
    """The contents of a sweep's code file: how its trials are chosen, judged and sized."""

    searcher: Searcher
    scheduler: TrialScheduler | None
    resources_for: Callable[[Config], Resources]
