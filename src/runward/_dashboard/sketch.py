"""Metrics, thinned for plotting so that spikes survive.

Reports fall into buckets of equal width, and a bucket keeps only its lowest and highest point.
Widths are powers of two, so buckets merge exactly as a run grows, or when sketches are joined.
For curves that are to be smoothed, a bucket keeps the mean of its points instead.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runward._dashboard.columns import Column

MAX_METRICS = 100

Point = tuple[float, float]


_Summaries = dict[tuple[int, bool], Any]
"""All `_Envelope`s or all `_Means`, by attempt and by whether their values are finite."""


class Curve(NamedTuple):
    """One metric's points to draw, and the reports at which it was NaN or infinite."""

    kept: list[Point]
    lost: list[list[Point]]
    """The stretches that a restart went back over."""
    not_finite: list[float]


class _Envelope:
    """The extremes of one attempt's values of one metric, and its two ends."""

    def __init__(self, first: Point) -> None:
        self._first = self._last = first
        self._buckets: dict[int, tuple[Point, Point]] = {}

    def add(self, reports: Sequence[int], values: Sequence[float], width: int) -> None:
        for bucket, start, end in _stretches(reports, width):
            part = values[start:end]
            low, high = min(part), max(part)
            lowest, highest = reports[start + part.index(low)], reports[start + part.index(high)]
            self._merge(bucket, (lowest, low), (highest, high))
        self._last = reports[-1], values[-1]

    def extend(self, later: "_Envelope") -> None:
        for bucket, (low, high) in later._buckets.items():
            self._merge(bucket, low, high)
        self._last = later._last

    def widen(self, factor: int) -> None:
        narrow, self._buckets = self._buckets, {}
        for bucket, (low, high) in narrow.items():
            self._merge(bucket // factor, low, high)

    def points(self) -> list[Point]:
        extremes = (point for pair in self._buckets.values() for point in pair)
        return sorted({self._first, self._last, *extremes})

    def _merge(self, bucket: int, low: Point, high: Point) -> None:
        old_low, old_high = self._buckets.get(bucket, (low, high))
        self._buckets[bucket] = (
            low if low[1] < old_low[1] else old_low,
            high if high[1] > old_high[1] else old_high,
        )


class _Means:
    """The means of one attempt's values of one metric, each at the mean of its reports."""

    def __init__(self) -> None:
        self._buckets: dict[int, tuple[int, int, float]] = {}
        """The count, the sum of the reports' numbers, and the sum of the values."""

    def add(self, reports: Sequence[int], values: Sequence[float], width: int) -> None:
        for bucket, start, end in _stretches(reports, width):
            self._merge(bucket, end - start, sum(reports[start:end]), sum(values[start:end]))

    def extend(self, later: "_Means") -> None:
        for bucket, sums in later._buckets.items():
            self._merge(bucket, *sums)

    def widen(self, factor: int) -> None:
        narrow, self._buckets = self._buckets, {}
        for bucket, sums in narrow.items():
            self._merge(bucket // factor, *sums)

    def points(self) -> list[Point]:
        return sorted((at / count, total / count) for count, at, total in self._buckets.values())

    def _merge(self, bucket: int, count: int, reports: int, total: float) -> None:
        old_count, old_reports, old_total = self._buckets.get(bucket, (0, 0, 0.0))
        self._buckets[bucket] = old_count + count, old_reports + reports, old_total + total


def _stretches(reports: Sequence[int], width: int) -> Iterator[tuple[int, int, int]]:
    """Yield each bucket that has some of these reports, with where those start and end."""
    start = 0
    while start < len(reports):
        bucket = reports[start] // width
        end = bisect_left(reports, (bucket + 1) * width, start + 1)
        yield bucket, start, end
        start = end


class Sketch:
    """A summary of bounded size of every metric in every attempt, in buckets of one width."""

    def __init__(self, buckets: int, *, is_averaged: bool = False) -> None:
        self._buckets, self._width, self.is_averaged = buckets, 1, is_averaged
        self._metrics: dict[str, _Summaries] = {}
        self.is_complete = True

    def empty_copy(self) -> "Sketch":
        """Return a sketch with no points, but with the same metrics in the same order."""
        sketch = Sketch(self._buckets, is_averaged=self.is_averaged)
        sketch._metrics = {metric: {} for metric in self._metrics}
        return sketch

    def widen_for(self, reports: int) -> None:
        """Widen the buckets until they cover this many reports."""
        factor = 1 << (max(0, reports - 1) // (self._buckets * self._width)).bit_length()
        if factor > 1:
            self._width *= factor
            for summaries in self._metrics.values():
                for summary in summaries.values():
                    summary.widen(factor)

    def add(self, column: Column) -> None:
        values = column.values or [0.0] * len(column.reports)
        key, first = (column.attempt, column.values is not None), (column.reports[0], values[0])
        empty = _Means() if self.is_averaged else _Envelope(first)
        summary = self._summaries_of(column.metric).setdefault(key, empty)
        summary.add(column.reports, values, self._width)

    def extend(self, later: "Sketch") -> None:
        for sketch in (self, later):
            sketch.widen_for(self._buckets * max(self._width, later._width))
        self.is_complete &= later.is_complete
        for metric, summaries in later._metrics.items():
            own = self._summaries_of(metric)
            for key, summary in summaries.items():
                if own.setdefault(key, summary) is not summary:
                    own[key].extend(summary)

    def curves(self, starts: dict[int, int]) -> Iterator[tuple[str, Curve]]:
        """Yield each metric's curve over the attempts whose first reports are in `starts`."""
        redone_from: dict[int, float] = {}
        earliest = float("inf")
        for attempt in sorted(starts, reverse=True):
            redone_from[attempt], earliest = earliest, min(earliest, starts[attempt])
        for metric, summaries in self._metrics.items():
            curve = Curve([], [], [])
            for (attempt, is_finite), summary in summaries.items():
                if attempt not in starts:
                    continue
                points = summary.points()
                cut = bisect_left(points, (redone_from[attempt],))
                if not is_finite:
                    curve.not_finite.extend(report for report, _ in points[:cut])
                    continue
                curve.kept.extend(points[:cut])
                if cut < len(points):
                    curve.lost.append(points[max(0, cut - 1) :])
            if not summaries or any(attempt in starts for attempt, _ in summaries):
                yield metric, curve

    def _summaries_of(self, metric: str) -> _Summaries:
        """Return a metric's summaries. Past `MAX_METRICS`, the dict is a throwaway."""
        if metric not in self._metrics and len(self._metrics) == MAX_METRICS:
            self.is_complete = False
            return {}
        return self._metrics.setdefault(metric, {})
