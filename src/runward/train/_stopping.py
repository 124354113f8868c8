"""`RunConfig.stop`, turned into the rule that the controller asks after each result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from runward._core.children.search import StopRule, Warn
from runward._core.verdicts import Continue, Stop, TrialVerdict
from runward._model.errors import UsageError
from runward._values.arguments import closest
from runward._values.metrics import brief_value, flatten, number


class Stopper:
    """A rule for `RunConfig(stop=...)` that can end a whole sweep. Override either method or both.

    The controller works on a copy. When a sweep is resumed, a fresh copy is shown its history.
    """

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Whether the trial of this name should stop, now that it has this result."""
        return False

    def stop_all(self) -> bool:
        """Whether to stop every trial, and start no more. Asked before each, and after results."""
        return False

    def _start(self, elapsed_s: float) -> None:
        """Called once in each controller, with the time that earlier ones have had."""

    @property
    def _budget_s(self) -> float | None:
        """The time after which `stop_all` is true in any case."""
        return None


StopCondition = Mapping[str, float] | Callable[[str, dict[str, Any]], bool]


def check_stop(stop: object) -> None:
    if isinstance(stop, Mapping):
        for metric, goal in stop.items():
            if not isinstance(metric, str):
                raise UsageError(f"stop's keys must be the names of metrics, not {metric!r}")
            if not isinstance(goal, int | float):
                raise UsageError(f"stop[{metric!r}] must be a number, not {goal!r}")
    elif isinstance(stop, type):
        raise UsageError(f"give stop an instance, not the class: {stop.__name__}()")
    elif hasattr(stop, "stop_all") and not isinstance(stop, Stopper):
        raise UsageError(f"derive {type(stop).__name__} from runward.tune.Stopper")
    elif not callable(stop):
        raise UsageError(
            "stop must be a dict of metrics, a function of a name and metrics, or a tune.Stopper"
        )


def rule_for(stop: StopCondition, *, validates: bool) -> StopRule:
    if isinstance(stop, Mapping):
        return GoalRule(dict(stop), validates)
    return StopperRule(stop) if isinstance(stop, Stopper) else FunctionRule(stop)


@dataclass
class FunctionRule(StopRule):
    """Stops a run when the user's function of its name and metrics returns True."""

    function: Callable[[str, dict[str, Any]], bool]

    def judge(self, run: str, metrics: Mapping[str, Any], warn: Warn) -> TrialVerdict:
        stops = self.function(run, dict(metrics))
        return Stop("the stop function said so") if stops else Continue()


@dataclass
class StopperRule(StopRule):
    """Stops a run, or the whole sweep, when the user's `Stopper` says so."""

    stopper: Stopper
    has_memory = True

    def start(self, elapsed_s: float) -> None:
        self.stopper._start(elapsed_s)

    def judge(self, run: str, metrics: Mapping[str, Any], warn: Warn) -> TrialVerdict:
        stops = self.stopper(run, dict(metrics))
        return Stop(f"{type(self.stopper).__name__} said so") if stops else Continue()

    def judge_sweep(self) -> TrialVerdict:
        stops = self.stopper.stop_all()
        return Stop(f"{type(self.stopper).__name__}.stop_all() said so") if stops else Continue()


@dataclass
class GoalRule(StopRule):
    """Stops a run when any metric reaches its goal, and warns of a metric that no result has."""

    goals: dict[str, float]
    validates: bool

    def __post_init__(self) -> None:
        self._unseen = list(self.goals)
        self._iterations: dict[str, int] = {}

    def judge(self, run: str, metrics: Mapping[str, Any], warn: Warn) -> TrialVerdict:
        metrics = dict(metrics)
        if self._unseen:
            self._warn_of_unseen(run, metrics, warn)
        for metric, goal in self.goals.items():
            if (value := number(metrics, metric)) is not None and value >= goal:
                return Stop(f"{metric} reached {brief_value(goal)}")
        return Continue()

    def _warn_of_unseen(self, run: str, metrics: dict[str, Any], warn: Warn) -> None:
        self._unseen = [metric for metric in self._unseen if number(metrics, metric) is None]
        # A validation's result is told apart by coming after the report of its iteration.
        iteration = metrics["training_iteration"]
        if self.validates and iteration > self._iterations.get(run, -1):
            self._iterations[run] = iteration
            return
        known = [key for key in flatten(metrics) if number(metrics, key) is not None]
        for metric in self._unseen:
            close = closest(metric, known)
            advice = f"did you mean {close!r}?" if close else f"there are {', '.join(known[:10])}"
            warn(f"stop names {metric!r}, for which no result has had a number so far; {advice}")
        self._unseen = []
