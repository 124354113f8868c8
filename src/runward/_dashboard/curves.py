"""A metrics file, thinned for plotting so that spikes survive.

Reports fall into buckets of equal width, and a bucket keeps only its lowest and highest point.
Widths are powers of two, so buckets merge exactly as a run grows: the file is read once, and then
only what is appended. Memory doesn't grow with the run, but for a small index that zooming uses.
"""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from runward._dashboard.columns import Column, columns
from runward._store.metrics import last_row

MAX_METRICS = 100
BLOCK_BYTES = 1 << 17
MAX_LINE_BYTES = 1 << 22

Point = tuple[int, float]
Window = tuple[int, int]
"""A first and a last report."""


class Curve(NamedTuple):
    kept: list[Point]
    lost: list[list[Point]]
    """The stretches that a restart went back over."""
    not_finite: list[int]


class Curves(NamedTuple):
    by_metric: dict[str, Curve]
    starts: dict[int, int]
    """Each attempt's first report."""
    is_complete: bool
    """False if there are more than `MAX_METRICS`."""


class _Block(NamedTuple):
    offset: int
    length: int
    reports: Window


class _Envelope:
    """The extremes of one attempt's values of one metric, and its two ends."""

    def __init__(self, first: Point) -> None:
        self._first = self._last = first
        self._buckets: dict[int, tuple[Point, Point]] = {}

    def add(self, reports: Sequence[int], values: Sequence[float], width: int) -> None:
        start = 0
        while start < len(reports):
            bucket = reports[start] // width
            end = bisect_left(reports, (bucket + 1) * width, start + 1)
            part = values[start:end]
            low, high = min(part), max(part)
            lowest, highest = reports[start + part.index(low)], reports[start + part.index(high)]
            self._merge(bucket, (lowest, low), (highest, high))
            start = end
        self._last = reports[-1], values[-1]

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


class _Sketch:
    """The envelopes of every attempt and metric, in buckets of one width."""

    def __init__(self, buckets: int) -> None:
        self._buckets, self._width = buckets, 1
        self._metrics: dict[str, dict[tuple[int, bool], _Envelope]] = {}
        self.is_complete = True

    def emptied(self) -> "_Sketch":
        """With the same metrics, in the same order."""
        sketch = _Sketch(self._buckets)
        sketch._metrics = {metric: {} for metric in self._metrics}
        return sketch

    def make_room(self, reports: int) -> None:
        factor = 1 << (max(0, reports - 1) // (self._buckets * self._width)).bit_length()
        if factor > 1:
            self._width *= factor
            for envelopes in self._metrics.values():
                for envelope in envelopes.values():
                    envelope.widen(factor)

    def add(self, column: Column) -> None:
        if column.metric not in self._metrics and len(self._metrics) == MAX_METRICS:
            self.is_complete = False
            return
        values = column.values or [0.0] * len(column.reports)
        envelopes = self._metrics.setdefault(column.metric, {})
        key, first = (column.attempt, column.values is not None), (column.reports[0], values[0])
        envelopes.setdefault(key, _Envelope(first)).add(column.reports, values, self._width)

    def curves(self, starts: dict[int, int]) -> Iterator[tuple[str, Curve]]:
        redone_from: dict[int, float] = {}
        earliest = float("inf")
        for attempt in sorted(starts, reverse=True):
            redone_from[attempt], earliest = earliest, min(earliest, starts[attempt])
        for metric, envelopes in self._metrics.items():
            curve = Curve([], [], [])
            for (attempt, is_finite), envelope in envelopes.items():
                points = envelope.points()
                cut = bisect_left(points, (redone_from[attempt],))
                if not is_finite:
                    curve.not_finite.extend(report for report, _ in points[:cut])
                    continue
                curve.kept.extend(points[:cut])
                if cut < len(points):
                    curve.lost.append(points[max(0, cut - 1) :])
            yield metric, curve


class Follower:
    """Keeps up with one metrics file, for any number of threads."""

    def __init__(self, path: Path, buckets: int) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._sketch = _Sketch(buckets)
        self._starts: dict[int, int] = {}
        self._index: list[_Block] = []
        self._offset = 0

    def curves(self, window: Window | None = None) -> Curves:
        """With a window, those reports are read again, to show them in more detail."""
        with self._lock:
            if self._path.is_file():
                self._catch_up()
            sketch = self._zoom(*window) if window and self._index else self._sketch
            curves = dict(sketch.curves(self._starts))
            return Curves(curves, dict(self._starts), self._sketch.is_complete)

    def _catch_up(self) -> None:
        if last := last_row(self._path):  # Saves filling narrow buckets only to merge them.
            self._sketch.make_room(last.report)
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while (block := file.read(BLOCK_BYTES) + file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                self._take(block)
            if whole := block[: block.rfind(b"\n") + 1]:
                self._take(whole)

    def _take(self, block: bytes) -> None:
        if found := columns(block):
            first = min(column.reports[0] for column in found)
            last = max(column.reports[-1] for column in found)
            self._index.append(_Block(self._offset, len(block), (first, last)))
            self._sketch.make_room(last)
        for column in found:
            start = column.reports[0]
            self._starts[column.attempt] = min(start, self._starts.get(column.attempt, start))
            self._sketch.add(column)
        self._offset += len(block)

    def _zoom(self, first: int, last: int) -> _Sketch:
        sketch = self._sketch.emptied()
        sketch.make_room(last - first)
        with self._path.open("rb") as file:
            for block in self._index:
                if block.reports[1] < first or block.reports[0] > last:
                    continue
                file.seek(block.offset)
                for attempt, metric, reports, values in columns(file.read(block.length)):
                    inside = slice(bisect_left(reports, first), bisect_right(reports, last))
                    if shown := reports[inside]:
                        sketch.add(Column(attempt, metric, shown, values and values[inside]))
        return sketch
