"""Finding the rank that the others wait for, from each one's own time in its recent steps."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from runward._core.group.messages import Lap

WINDOW = 36
"""The steps that are compared. With those of the warm-up, a straggler is found within 50."""
WARM_UP = 4
_HIGH = WINDOW - 1 - WINDOW // 4

SLOW, RECOVERED = 1.15, 1.08
"""A rank is named at the first of these ratios, and stays so until it is under the second."""
MIN_SHARE, MIN_EXCESS_S = 0.04, 0.001
"""An excess that is a smaller part of the step, or that is shorter, holds nobody up."""


class Slow(NamedTuple):
    rank: int
    ratio: float
    is_data: bool


class StragglerFinder:
    """Noise and batches of random sizes move a rank's times both ways, and a fault one way."""

    def __init__(self, size: int) -> None:
        self._laps = [deque[Lap](maxlen=WINDOW) for _ in range(size)]
        self._seen = [0] * size

    def add(self, rank: int, laps: Iterable[Lap]) -> None:
        for lap in laps:
            self._seen[rank] += 1
            if self._seen[rank] > WARM_UP:
                self._laps[rank].append(lap)

    def slowest(self, step_s: float, named: int | None) -> Slow | None:
        """Three quarters of its steps must be slower than three quarters of a typical rank's."""
        times = {
            rank: sorted(lap.data_s + lap.compute_s for lap in laps)
            for rank, laps in enumerate(self._laps)
            if len(laps) == WINDOW
        }
        if len(times) < 2:
            return None
        rank = max(times, key=lambda rank: times[rank][WINDOW // 2])
        own = times.pop(rank)
        usual_s, high_s = (_median(x[at] for x in times.values()) for at in (WINDOW // 2, _HIGH))
        excess_s, ratio = own[WINDOW // 2] - usual_s, own[WINDOW // 2] / max(usual_s, 1e-6)
        is_clear = ratio >= SLOW and own[WINDOW // 4] > high_s
        if excess_s < max(MIN_SHARE * step_s, MIN_EXCESS_S):
            return None
        if not (is_clear or (rank == named and ratio >= RECOVERED)):
            return None
        waits = {each: _median(lap.data_s for lap in self._laps[each]) for each in (rank, *times)}
        return Slow(rank, ratio, waits.pop(rank) - _median(waits.values()) > excess_s / 2)


def _median(values: Iterable[float]) -> float:
    """Importing `statistics` would slow the start of every agent."""
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
