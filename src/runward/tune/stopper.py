"""Rules for `RunConfig(stop=...)`. Each passes over a result that lacks its metric."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from runward._model.reports import Mode
from runward._values.arguments import amount, instance, one_of, whole
from runward._values.metrics import number
from runward.train._stopping import Stopper

__all__ = [
    "CombinedStopper",
    "ExperimentPlateauStopper",
    "MaximumIterationStopper",
    "Stopper",
    "TimeoutStopper",
    "TrialPlateauStopper",
]


@dataclass
class MaximumIterationStopper(Stopper):
    """Stops each trial at its report of this number."""

    max_iter: int

    def __post_init__(self) -> None:
        whole("max_iter", self.max_iter, 1)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return bool(result["training_iteration"] >= self.max_iter)


@dataclass
class TrialPlateauStopper(Stopper):
    """Stops a trial once its last `num_results` values have a standard deviation below `std`.

    It needs `grace_period` values first. With `metric_threshold`, the last must also be at least as
    good as that, by `mode`.
    """

    metric: str
    std: float = 0.01
    num_results: int = 4
    grace_period: int = 4
    metric_threshold: float | None = None
    mode: Mode | None = None

    def __post_init__(self) -> None:
        amount("std", self.std)
        whole("num_results", self.num_results, 2)
        whole("grace_period", self.grace_period, 0)
        if self.metric_threshold is not None:
            one_of("mode", self.mode, "max", "min")

    @cached_property
    def _values(self) -> dict[str, dict[float, float]]:
        """By trial and iteration, so that a report that is made again counts once."""
        return defaultdict(dict)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (value := number(result, self.metric)) is None:
            return False
        own, goal = self._values[trial_id], self.metric_threshold
        own[iteration := result["training_iteration"]] = value
        earlier = (own[at] for at in reversed(own) if at <= iteration)
        last = list(itertools.islice(earlier, max(self.num_results, self.grace_period)))
        if len(last) < max(self.num_results, self.grace_period):
            return False
        is_good = goal is None or (value >= goal if self.mode == "max" else value <= goal)
        return is_good and _spread(last[: self.num_results]) < self.std


@dataclass
class ExperimentPlateauStopper(Stopper):
    """Stops the sweep once the `top` best values of all trials lie close together.

    Their standard deviation must have been at most `std` for `patience` results in a row.
    """

    metric: str
    std: float = 0.001
    top: int = 10
    mode: Mode = "min"
    patience: int = 0

    _streak = 0

    def __post_init__(self) -> None:
        amount("std", self.std)
        whole("top", self.top, 2)
        whole("patience", self.patience, 0)
        one_of("mode", self.mode, "max", "min")

    @cached_property
    def _best(self) -> dict[tuple[str, float], float]:
        return {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (value := number(result, self.metric)) is not None and not math.isnan(value):
            best = self._best
            best[trial_id, result["training_iteration"]] = value
            if len(best) > self.top:
                del best[(min if self.mode == "max" else max)(best, key=best.__getitem__)]
            is_flat = len(best) == self.top and _spread(best.values()) <= self.std
            self._streak = self._streak + 1 if is_flat else 0
        return self.stop_all()

    def stop_all(self) -> bool:
        return self._streak >= max(1, self.patience)


@dataclass
class TimeoutStopper(Stopper):
    """Stops everything after this many seconds. Time with no controller is not counted."""

    timeout: float | timedelta

    _ends_at = math.inf

    def __post_init__(self) -> None:
        amount("timeout", self._budget_s)

    @property
    def _budget_s(self) -> float:
        return self.timeout.total_seconds() if isinstance(self.timeout, timedelta) else self.timeout

    def _start(self, elapsed_s: float) -> None:
        self._ends_at = time.monotonic() + self._budget_s - elapsed_s

    def stop_all(self) -> bool:
        if self._ends_at == math.inf:  # It is inside a stopper of the user's.
            self._start(0.0)
        return time.monotonic() >= self._ends_at


class CombinedStopper(Stopper):
    """Stops when any of these does. Each is shown every result."""

    def __init__(self, *stoppers: Stopper) -> None:
        self.stoppers = [instance("each stopper", each, Stopper) for each in stoppers]

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return sum(bool(stopper(trial_id, result)) for stopper in self.stoppers) > 0

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self.stoppers)

    def _start(self, elapsed_s: float) -> None:
        for stopper in self.stoppers:
            stopper._start(elapsed_s)

    @property
    def _budget_s(self) -> float | None:
        return min(filter(None, (stopper._budget_s for stopper in self.stoppers)), default=None)


def _spread(values: Collection[float]) -> float:
    return statistics.pstdev(values) if all(map(math.isfinite, values)) else math.inf
