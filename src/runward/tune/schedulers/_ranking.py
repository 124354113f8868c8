"""The base of runward's own schedulers."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from runward._core.children.search import SchedulingRule
from runward._core.verdicts import Stop
from runward._model.errors import UsageError
from runward._model.reports import Mode
from runward._model.spec import Objective
from runward._values.metrics import brief_value, number
from runward.tune._base import StoredAsSettings, agreed, require

NO_LIMIT = 10**9
"""A `max_t` that no trial reaches."""


class RankingScheduler(StoredAsSettings, SchedulingRule):
    """Compares trials on one metric at equal `time_attr`: its own metric, or else the sweep's.

    Scores are greater for better results, and NaN scores minus infinity.
    """

    _STORED: ClassVar[tuple[str, ...]] = ("metric", "mode", "objective", "time_attr")
    _max_t: float = NO_LIMIT
    _stop_last_trials = True

    def __init__(self, time_attr: str, metric: str | None, mode: Mode | None) -> None:
        if not isinstance(metric, str | None):
            raise UsageError(
                f"{type(self).__name__} ranks on one metric, given by name, not {metric!r}. "
                "To weigh several, report a metric that combines them"
            )
        require(self, mode in ("max", "min", None), 'mode to be "max" or "min"', mode)
        self._time_attr, self._metric, self._mode = time_attr, metric, mode

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset()

    def _reset(self) -> None:
        """Start with no results."""

    @property
    def _has_own_objective(self) -> bool:
        return bool(self._metric and self._mode)

    @property
    def _length(self) -> float | None:
        return float(self._max_t) if self._stop_last_trials and self._max_t < NO_LIMIT else None

    def _plan(self, objective: Objective | None, planned: int | None) -> Objective:
        is_own = self._has_own_objective and not (objective and objective.metric == self._metric)
        sweep = [objective] if objective and not is_own else []
        [self._objective] = agreed(self, self._metric, self._mode, sweep)
        return self._objective

    @property
    def _ranked_on(self) -> Objective:
        return self._objective

    def _read(self, metrics: Mapping[str, Any]) -> tuple[float | None, float | None]:
        """Return a result's time and its value, each None if it is missing."""
        metrics = dict(metrics)
        time, value = number(metrics, self._time_attr), number(metrics, self._objective.metric)
        return (None if time is None or math.isnan(time) else time), value

    def _score(self, value: float) -> float:
        return -math.inf if math.isnan(value) else self._signed(value)

    def _signed(self, value: float) -> float:
        return value if self._objective.mode == "max" else -value

    def _describe(self, value: float, time: float) -> str:
        metric = self._objective.metric
        return f"{metric}={brief_value(value)} at {self._time_attr} {brief_value(time)}"

    def _completed_at(self, max_t: float) -> Stop:
        return Stop(f"{self._time_attr} reached max_t={brief_value(max_t)}", is_complete=True)
