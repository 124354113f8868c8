"""The interfaces of a sweep's searcher, its scheduler and a run's stop rule.

Only their settings are stored, never what they have learned. A controller that resumes a sweep
rebuilds them and replays the history into them. Users derive from some of the classes that have
these interfaces, which is why the methods have private names.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from runward._core.children.members import Member
from runward._core.verdicts import Continue, Stop, TrialVerdict
from runward._model.data import Data
from runward._model.reports import Metrics
from runward._model.spec import Objective, Resources

Config = dict[str, Any]
Warn = Callable[[str], None]


class NoConfig(Enum):
    """Why a searcher suggests nothing."""

    FOR_NOW = auto()
    """It waits for the results of trials that are under way."""


class SearchRule:
    """Chooses the config of each trial. Trials are known by their indexes, which start at 0."""

    _wants_reports = False
    """Whether `_observe` is to be called."""
    _is_independent = False
    """Whether a config depends on its index alone, and so can be asked for early."""
    _repeat = 1

    @property
    def _own_objectives(self) -> tuple[Objective, ...]:
        """The metrics and modes that the searcher itself was given, if it was given both."""
        return ()

    @property
    def _own_settings(self) -> Config:
        """The searcher's arguments that say where to search, and so are part of the experiment."""
        return {}

    @property
    def _parameters(self) -> Config | None:
        """What its configs have besides the sweep's space, or None if that shows only later."""
        return {}

    def _plan(self, space: Config, num_samples: int, objectives: Sequence[Objective]) -> int | None:
        """Take the search space, or refuse it with `UsageError`. Called before storing.

        Returns the number of trials, or None if `num_samples` is -1.
        """
        raise NotImplementedError

    def _skip_covered(self, configs: Sequence[Metrics], planned: int | None) -> int | None:
        """Leave out what earlier trials with these configs cover. Returns the new total."""
        return planned

    def _start(self, seed: int, warn: Warn) -> None:
        """Called once in each controller, before the methods below."""

    def _suggest(self, index: int) -> Config | NoConfig | None:
        """The config of the next trial, or None if there are no more."""
        raise NotImplementedError

    def _recall(self, index: int, config: Config) -> None:
        """Learn of a trial that an earlier controller suggested. These come in order."""

    def _observe(self, index: int, metrics: Mapping[str, Any]) -> None:
        """Learn of a report."""

    def _tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
        """Learn a trial's result, at most once. `metrics` is None if it failed."""


class Turn(Data, frozen=True):
    """A paused trial goes on: as it was, or from a donor's checkpoint with a new config."""

    trial: str
    donor: Member | None = None
    config: Config | None = None


class SchedulingRule:
    """Compares trials by their results, and stops, pauses or clones them."""

    _takes_turns = False
    """Whether it may give the verdict `Pause`."""
    _looks_ahead = 0
    """How many trials it is told of before they start, if the searcher knows them."""

    @property
    def _has_own_objective(self) -> bool:
        """Whether it can do without the sweep's."""
        return True

    @property
    def _length(self) -> float | None:
        """The time at which it ends every trial, if there is one."""
        return None

    @property
    def _parameters(self) -> Config:
        """What `_completed` may add to a config."""
        return {}

    def _plan(self, objective: Objective | None, planned: int | None) -> Objective | None:
        """Take the sweep's objective, or refuse with `UsageError`. Returns the one it ranks on."""
        raise NotImplementedError

    @property
    def _ranked_on(self) -> Objective | None:
        raise NotImplementedError

    def _start(self, seed: int) -> None:
        """Called once in each controller, before the methods below."""

    def _completed(self, index: int, config: Config) -> Config:
        """Add what a new trial's config lacks. This alone is called on the searcher's thread."""
        return config

    def _add(self, trial: str, index: int, config: Callable[[], Config]) -> None:
        """Learn of a trial, before any of its results. One that is resumed comes again."""

    def _judge(self, trial: str, metrics: Mapping[str, Any]) -> TrialVerdict:
        """Learn of a report or a validation's result, and say whether the trial goes on.

        `metrics` has `training_iteration` and `time_total_s`, and may lack the objective's metric.
        The same iteration can come twice, and validations can come late and out of order.
        """
        return Continue()

    def _end(self, trial: str, metrics: Mapping[str, Any] | None) -> None:
        """Learn that a trial has ended. `metrics` is None if it did not finish."""

    def _choose(self, members: Mapping[str, Member], *, can_grow: bool) -> Iterable[Turn]:
        """There is room. Say which paused trials go on; with none, a new trial gets it."""
        return ()

    def _take_stops(self) -> dict[str, Stop]:
        """The trials that the last call has stopped, besides any that it gave a verdict on."""
        return {}


class StopRule:
    """The controller's form of `RunConfig.stop`. This base class never stops anything."""

    has_memory = False
    """Whether a controller that resumes a sweep must replay the history into the rule."""

    def start(self, elapsed_s: float) -> None:
        """Called once in each controller, with the time that the run has had under earlier ones."""

    def judge(self, run: str, metrics: Mapping[str, Any], warn: Warn) -> TrialVerdict:
        """Say whether a run goes on after this result. `metrics` is as a scheduler gets it."""
        return Continue()

    def judge_sweep(self) -> TrialVerdict:
        """Say whether the whole sweep goes on."""
        return Continue()


class Plan(Data, frozen=True):
    """The contents of a sweep's code file: how its trials are chosen, judged and sized."""

    searcher: SearchRule
    scheduler: SchedulingRule | None
    resources_for: Callable[[Config], Resources]
    name_for: Callable[[int, Config], str] | None = None
