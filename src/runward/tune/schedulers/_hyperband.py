"""HyperBand. It remembers nothing: each decision follows from the turns that are on record."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from runward._core.children.members import Member
from runward._core.children.search import Config, Turn
from runward._core.verdicts import Continue, Pause, Stop, TrialVerdict
from runward._model.reports import Mode
from runward._values.unsupported import unsupported
from runward.tune._base import require
from runward.tune.schedulers._ranking import RankingScheduler


class _Bracket(NamedTuple):
    """Trials that compete with each other."""

    indexes: range
    rungs: list[float]
    """The times at which they are compared. A milestone is the number of rungs reached."""


@unsupported()
class HyperBandScheduler(RankingScheduler):
    """HyperBand (https://arxiv.org/abs/1603.06560), whose trials wait for each other.

    Trials are dealt to brackets in order. At each of its rungs, a bracket's trials are paused until
    all have come, and the best 1 / `reduction_factor` go on from their last checkpoints. Each
    bracket has more trials, and one more rung, than the one before. All trials stop at `max_t`,
    unless `stop_last_trials` is False.
    """

    _STORED = (*RankingScheduler._STORED, "max_t", "reduction_factor", "stop_last_trials")
    _takes_turns = True

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: Mode | None = None,
        max_t: float = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        require(self, 1 <= max_t < math.inf, "max_t to be finite and at least 1", max_t)
        require(self, reduction_factor >= 1.1, "reduction_factor of 1.1 or more", reduction_factor)
        self._max_t, self._reduction_factor = max_t, reduction_factor
        self._stop_last_trials = stop_last_trials
        self._reset()

    def _reset(self) -> None:
        factor, max_t = self._reduction_factor, self._max_t
        count = math.floor(math.log(max_t, factor) + 1e-9) + 1
        self._rungs = [
            [math.floor(max_t / factor**step + 1e-9) for step in range(halvings, 0, -1)]
            for halvings in range(count)
        ]
        sizes = (math.ceil(count / (s + 1) * factor**s - 1e-9) for s in range(count))
        self._starts = [0, *accumulate(sizes)]
        self._brackets: dict[str, _Bracket] = {}
        self._stops: dict[str, Stop] = {}

    def _add(self, trial: str, index: int, config: Callable[[], Config]) -> None:
        band, place = divmod(index, self._starts[-1])
        at, first = bisect_right(self._starts, place) - 1, band * self._starts[-1]
        indexes = range(first + self._starts[at], first + self._starts[at + 1])
        self._brackets[trial] = _Bracket(indexes, [*self._rungs[at]])

    def _judge(self, trial: str, metrics: Mapping[str, Any]) -> TrialVerdict:
        if (time := self._read(metrics)[0]) is None:
            return Continue()
        if time >= self._max_t:
            return self._completed_at(self._max_t) if self._stop_last_trials else Continue()
        reached = bisect_right(self._brackets[trial].rungs, time)
        return Pause(reached, needs_score=True) if reached else Continue()

    def _choose(self, members: Mapping[str, Member], *, can_grow: bool) -> Iterator[Turn]:
        in_order = list(members.values())
        rounds = {(self._brackets[m.name].indexes, m.milestone) for m in in_order if m.is_paused}
        for indexes, rung in sorted(rounds, key=lambda each: (each[0].start, each[1])):
            bracket = in_order[indexes.start : indexes.stop]
            is_filled = len(bracket) == len(indexes) or not can_grow
            if is_filled and not any(member.holds_up(rung) for member in bracket):
                yield from self._halve(bracket, rung)

    def _halve(self, bracket: list[Member], rung: float) -> Iterator[Turn]:
        """Trials that have ended since they came still count, so a resume decides the same."""
        scores = {
            m.name: m.score(turn, self._objective) for m in bracket if (turn := m.turn_at(rung))
        }
        kept = math.ceil(len(scores) / self._reduction_factor)
        best = sorted(scores, key=scores.__getitem__, reverse=True)[:kept]
        for member in bracket:
            if not (member.is_paused and member.milestone == rung):
                continue
            if member.name in best:
                yield Turn(member.name)
            else:
                time = self._brackets[member.name].rungs[int(rung) - 1]
                result = self._describe(self._signed(scores[member.name]), time)
                reason = f"{result} is not among the best {kept} of its bracket's {len(scores)}"
                self._stops[member.name] = Stop(reason)

    def _take_stops(self) -> dict[str, Stop]:
        stops, self._stops = self._stops, {}
        return stops
