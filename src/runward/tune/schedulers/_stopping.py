"""The schedulers that only stop trials.

Results can come late, twice and in any order, so what such a scheduler remembers depends only on
the set of results that it has seen.
"""

import math
import random
import statistics
from array import array
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from runward._core.verdicts import Continue, Stop, TrialVerdict
from runward._model.reports import Mode
from runward._values.metrics import brief_value
from runward._values.unsupported import unsupported
from runward.tune._base import require
from runward.tune.schedulers._ranking import RankingScheduler

_MEDIAN_SAMPLE = 50


class ASHAScheduler(RankingScheduler):
    """Asynchronous successive halving (https://arxiv.org/abs/1810.05934).

    Rungs lie at `grace_period`, and at each `reduction_factor` times the one before. A trial goes
    on from a rung only if it is in the best 1 / `reduction_factor` of those that have reached it.
    All stop at `max_t`, unless `stop_last_trials` is False. With several `brackets`, each has its
    first rung one later than the last, and fewer of the trials.
    """

    _STORED = (
        *RankingScheduler._STORED,
        "grace_period",
        "max_t",
        "reduction_factor",
        "brackets",
        "stop_last_trials",
    )

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: Mode | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        require(self, 0 < max_t < math.inf, "max_t to be finite and above 0", max_t)
        require(self, grace_period > 0, "grace_period to be above 0", grace_period)
        require(self, grace_period <= max_t, f"grace_period to be at most {max_t=}", grace_period)
        require(self, reduction_factor > 1, "reduction_factor to be above 1", reduction_factor)
        require(self, brackets >= 1, "brackets to be 1 or more", brackets)
        self._grace_period, self._max_t = grace_period, max_t
        self._reduction_factor, self._brackets = reduction_factor, brackets
        self._stop_last_trials = stop_last_trials
        self._reset()

    def _reset(self) -> None:
        times = [self._grace_period]
        while (later := times[-1] * self._reduction_factor) <= self._max_t:
            times.append(later)
        self._rungs = [[_Rung(time) for time in times[skip:]] for skip in range(self._brackets)]

    def _judge(self, trial: str, metrics: Mapping[str, Any]) -> TrialVerdict:
        time, value = self._read(metrics)
        if time is None:
            return Continue()
        verdict = Continue() if value is None else self._rank(trial, time, value)
        if self._stop_last_trials and time >= self._max_t:
            return self._completed_at(self._max_t)
        return verdict

    def _rank(self, trial: str, time: float, value: float) -> TrialVerdict:
        rungs = self._bracket_of(trial)
        reached = bisect_right(rungs, time, key=lambda rung: rung.time)
        if not reached:
            return Continue()
        rung, score = rungs[reached - 1], self._score(value)
        if not rung.enter(trial, time, score):
            return Continue()
        if any(trial in later.entries for later in rungs[reached:]):
            return Continue()  # The result is late: the trial has been judged on a newer one.
        total = len(rung.scores)
        ahead = total - bisect_right(rung.scores, score)
        if ahead < (1 if math.isnan(value) else total / self._reduction_factor):
            return Continue()
        share = f"{100 / self._reduction_factor:.3g}%"
        return Stop(f"{self._describe(value, time)} is not in the best {share} of {total} trials")

    def _bracket_of(self, trial: str) -> list["_Rung"]:
        if self._brackets == 1:
            return self._rungs[0]
        # Seeded by the name, so that a trial is in the same bracket after a resume.
        weights = [math.exp(-skip) for skip in range(self._brackets)]
        return random.Random(trial).choices(self._rungs, weights)[0]


class _Rung:
    """Each trial's earliest result from this rung's time up to the next rung's."""

    def __init__(self, time: float) -> None:
        self.time = time
        self.entries: dict[str, tuple[float, float]] = {}
        self.scores: list[float] = []  # ascending

    def enter(self, trial: str, time: float, score: float) -> bool:
        """Keep the result if it is the trial's earliest, or its best at that time, and say so."""
        if trial in self.entries:
            old_time, old_score = self.entries[trial]
            if (time, -score) > (old_time, -old_score):
                return False
            del self.scores[bisect_left(self.scores, old_score)]
        self.entries[trial] = (time, score)
        insort(self.scores, score)
        return True


@unsupported(
    min_time_slice="leave it out; this rule pauses no trial to make way for others",
    hard_stop="leave it out; trials are always stopped, and a longer grace_period stops fewer",
)
class MedianStoppingRule(RankingScheduler):
    """Stop a trial whose best result is worse than the median of the other trials' averages.

    Averages run from `grace_period` to the time of the result being judged, and there must be
    `min_samples_required` of them. Once 100 other trials have got that far, the median is taken
    over an even sample of them, so that a report costs the same in a sweep of any size.
    """

    _STORED = (*RankingScheduler._STORED, "grace_period", "min_samples_required")

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: Mode | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        require(self, grace_period >= 0, "grace_period to be 0 or more", grace_period)
        require(
            self,
            min_samples_required >= 1,
            "min_samples_required to be 1 or more",
            min_samples_required,
        )
        self._grace_period = grace_period
        self._min_samples_required = min_samples_required
        self._reset()

    def _reset(self) -> None:
        self._best: dict[str, float] = {}
        self._curves: defaultdict[str, _Curve] = defaultdict(_Curve)
        self._progress: list[tuple[float, str]] = []  # each curve's last time, ascending

    def _judge(self, trial: str, metrics: Mapping[str, Any]) -> TrialVerdict:
        time, value = self._read(metrics)
        if time is None or value is None:
            return Continue()
        score = self._score(value)
        best = self._best[trial] = max(score, self._best.get(trial, -math.inf))
        if time < self._grace_period:
            return Continue()
        self._record(trial, time, score)
        means = self._others_means(trial, time)
        if len(means) < self._min_samples_required:
            return Continue()
        median = statistics.median(means)
        # An average of equal numbers can come out a hair above them.
        if best >= median or math.isclose(best, median, rel_tol=1e-12):
            return Continue()
        return Stop(
            f"{self._describe(value, time)}, and its best so far is worse than "
            f"the other trials' median of {brief_value(self._signed(median))}"
        )

    def _record(self, trial: str, time: float, score: float) -> None:
        curve = self._curves[trial]
        if curve.times:
            del self._progress[bisect_left(self._progress, (curve.times[-1], trial))]
        curve.add(time, score)
        insort(self._progress, (curve.times[-1], trial))

    def _others_means(self, trial: str, time: float) -> list[float]:
        first = bisect_left(self._progress, (time, ""))
        others = len(self._progress) - first - 1
        step = max(others // max(_MEDIAN_SAMPLE, 2 * self._min_samples_required), 1)
        curves = [self._curves[name] for _, name in self._progress[first::step] if name != trial]
        return [curve.mean_until(time) for curve in curves if curve.times[0] <= time]


class _Curve:
    """One trial's scores in order of time, in arrays since a large sweep has millions."""

    def __init__(self) -> None:
        self.times = array("d")
        self._scores = array("d")
        self._totals = array("d")

    def add(self, time: float, score: float) -> None:
        """Add a score. Of two scores at one time, the better is kept."""
        at = bisect_left(self.times, time)
        if at < len(self.times) and self.times[at] == time:
            self._scores[at] = max(score, self._scores[at])
        else:
            self.times.insert(at, time)
            self._scores.insert(at, score)
        del self._totals[at:]
        for later in self._scores[at:]:
            self._totals.append(later + (self._totals[-1] if self._totals else 0.0))

    def mean_until(self, time: float) -> float:
        count = bisect_right(self.times, time)
        mean = self._totals[count - 1] / count
        return -math.inf if math.isnan(mean) else mean  # both infinities were among the scores
