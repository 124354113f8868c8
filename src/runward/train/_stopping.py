"""`RunConfig.stop`, turned into the rule that the controller asks after each result."""

from collections.abc import Callable, Mapping
from typing import Any

from runward._core.children.search import StopRule, Warn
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


Stop = Mapping[str, float] | Callable[[str, dict[str, Any]], bool]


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


def rule_for(stop: Stop, *, validates: bool) -> StopRule:
    if isinstance(stop, Mapping):
        return _Goals(stop, validates)
    return _OfStopper(stop) if isinstance(stop, Stopper) else _OfFunction(stop)


class _OfFunction(StopRule):
    def __init__(self, function: Callable[[str, dict[str, Any]], bool]) -> None:
        self._function = function

    def judge(self, run: str, metrics: Mapping[str, Any], warn: Warn) -> str | None:
        return "the stop function said so" if self._function(run, dict(metrics)) else None


class _OfStopper(StopRule):
    has_memory = True

    def __init__(self, stopper: Stopper) -> None:
        self._stopper, self._name = stopper, type(stopper).__name__

    def judge(self, run: str, metrics: Mapping[str, Any], warn: Warn) -> str | None:
        return f"{self._name} said so" if self._stopper(run, dict(metrics)) else None

    def why_end_all(self) -> str | None:
        return f"{self._name}.stop_all() said so" if self._stopper.stop_all() else None


class _Goals(StopRule):
    """Met when any metric reaches its goal. A mistyped name never would, so it gets a warning."""

    def __init__(self, goals: Mapping[str, float], validates: bool) -> None:
        self._goals, self._validates = dict(goals), validates
        self._unseen = list(goals)
        self._iterations: dict[str, int] = {}

    def judge(self, run: str, metrics: Mapping[str, Any], warn: Warn) -> str | None:
        metrics = dict(metrics)
        if self._unseen:
            self._look_for_mistakes(run, metrics, warn)
        for metric, goal in self._goals.items():
            if (value := number(metrics, metric)) is not None and value >= goal:
                return f"{metric} reached {brief_value(goal)}"
        return None

    def _look_for_mistakes(self, run: str, metrics: dict[str, Any], warn: Warn) -> None:
        self._unseen = [metric for metric in self._unseen if number(metrics, metric) is None]
        # A validation's result is told apart by coming after the report of its iteration.
        iteration = metrics["training_iteration"]
        if self._validates and iteration > self._iterations.get(run, -1):
            self._iterations[run] = iteration
            return
        known = [key for key in flatten(metrics) if number(metrics, key) is not None]
        for metric in self._unseen:
            close = closest(metric, known)
            advice = f"did you mean {close!r}?" if close else f"there are {', '.join(known[:10])}"
            warn(f"stop names {metric!r}, for which no result has had a number so far; {advice}")
        self._unseen = []
