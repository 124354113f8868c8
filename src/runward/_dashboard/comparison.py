"""The curves of several runs over each other, against the step or the time."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import itemgetter

from runward._dashboard.columns import ELAPSED
from runward._dashboard.curves import Window
from runward._dashboard.figures import Mark, Plot, Plots, Trace, trace_of
from runward._dashboard.plots import Detail, curves_of, validated_points
from runward._dashboard.query import Query
from runward._dashboard.sketch import Curve, Point
from runward._dashboard.storage import Storage
from runward._model.reports import COUNTERS
from runward._store.snapshot import Snapshot

MAX_RUNS = 10
"""As many as `style.css` has colours."""
MAX_PLOTS = 24
_DETAIL = Detail(512, is_averaged=True)
_STEPS = [name for name in COUNTERS if name != "epoch"]


def picked(storage: Storage, query: Query) -> list[Snapshot]:
    return [storage.open(name) for name in list(dict.fromkeys(query.run))[:MAX_RUNS]]


def comparison_plots(storage: Storage, query: Query) -> Plots:
    runs = [_Run(storage, snapshot, at) for at, snapshot in enumerate(picked(storage, query))]
    runs = [run for run in runs if run.points(ELAPSED)]
    clock = ELAPSED if query.x == "time" else _step_of(runs)
    words = query.q.casefold().split()
    metrics = [
        metric
        for metric in dict.fromkeys(metric for run in runs for metric in run.metrics)
        if metric not in (ELAPSED, clock) and all(word in metric.casefold() for word in words)
    ]
    if not metrics:
        return Plots([], "No metric matches." if words else "No run here has reported a number.")
    for run in runs:
        run.place(clock, query.window)
    along = "second" if clock == ELAPSED else clock or "report"
    plots = [_plot(runs, metric, along, query.smoothing) for metric in metrics[:MAX_PLOTS]]
    notes = []
    if clock is None:
        notes.append("Reports are counted, since the runs share no step that only rises.")
    if len(metrics) > MAX_PLOTS:
        notes.append(f"These are {MAX_PLOTS} of {len(metrics)} metrics. The filter finds the rest.")
    return Plots(plots, " ".join(notes))


class _Run:
    """One run's curves, and where its reports lie on the shared x axis."""

    def __init__(self, storage: Storage, snapshot: Snapshot, colour: int) -> None:
        self._storage, self._snapshot, self._colour = storage, snapshot, colour
        self._curves = curves_of(storage, snapshot, 0, _DETAIL, None).by_metric
        self._validated = validated_points(snapshot.run)
        self._clock: list[Point] = []
        """Some reports, each with its x. With none, x is the report's number."""

    @property
    def metrics(self) -> list[str]:
        return [*self._curves, *self._validated]

    def points(self, metric: str) -> list[Point]:
        return self._validated.get(metric) or self._curve(metric).kept

    def counts_by(self, metric: str) -> bool:
        values = [value for _, value in self._curve(metric).kept]
        return bool(values) and all(earlier <= later for earlier, later in pairwise(values))

    def place(self, clock: str | None, window: Window | None) -> None:
        """Take x from this column. A window of x is read again, to show it in more detail."""
        self._clock = self._curve(clock).kept if clock else []
        if window:
            reports = [(x, report) for report, x in self._clock]
            first, last = (_interpolated(reports, x) for x in window)
            margin = 1 + (last - first) / 10
            around = math.floor(first - margin), math.ceil(last + margin)
            self._curves = curves_of(self._storage, self._snapshot, 0, _DETAIL, around).by_metric
            if clock and len(finer := self._curve(clock).kept) > 1:
                before = [point for point in self._clock if point[0] < finer[0][0]]
                after = [point for point in self._clock if point[0] > finer[-1][0]]
                self._clock = before + finer + after

    def traces(self, metric: str, smoothing: float) -> Iterator[Trace]:
        points = [(_interpolated(self._clock, at), value) for at, value in self.points(metric)]
        plain = trace_of("run", points, [self._snapshot.folder.name])
        plain.colour = self._colour
        if plain.x and smoothing:
            yield Trace("unsmoothed", plain.x, plain.y, colour=self._colour)
            plain.y = smoothed(plain.y, smoothing)
        if plain.x:
            yield plain

    def marks(self, metric: str) -> list[Mark]:
        odd = [at for at, value in self.points(metric) if not math.isfinite(value)]
        odd += self._curve(metric).not_finite
        return [Mark("not-finite", _interpolated(self._clock, at)) for at in odd]

    def _curve(self, metric: str) -> Curve:
        return self._curves.get(metric, Curve([], [], []))


def smoothed(values: Sequence[float], weight: float) -> list[float]:
    """An exponential moving average that is not drawn towards zero at its start."""
    averages, average, share = [], 0.0, 0.0
    for value in values:
        share = weight * share + 1
        average += (value - average) / share
        averages.append(average)
    return averages


def _step_of(runs: Sequence[_Run]) -> str | None:
    return next((name for name in _STEPS if all(run.counts_by(name) for run in runs)), None)


def _plot(runs: Sequence[_Run], metric: str, along: str, smoothing: float) -> Plot:
    traces = [trace for run in runs for trace in run.traces(metric, smoothing)]
    traces.sort(key=lambda trace: trace.role == "run")
    return Plot(metric, traces, [mark for run in runs for mark in run.marks(metric)], along)


def _interpolated(known: Sequence[Point], x: float) -> float:
    """The y at x on the line through these points, which goes straight on past its ends."""
    if len(known) < 2:
        return known[0][1] if known else x
    at = min(max(1, bisect_left(known, x, key=itemgetter(0))), len(known) - 1)
    (x0, y0), (x1, y1) = known[at - 1], known[at]
    return y1 if x == x1 or x0 == x1 else y0 + (y1 - y0) * (x - x0) / (x1 - x0)
