"""What to plot, as plain data that `static/plots.js` draws."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from runward._core.history import History
from runward._core.lineage import Stage, lineage
from runward._dashboard.curves import CurveReader, Curves, Window
from runward._dashboard.query import Query
from runward._dashboard.sketch import MAX_METRICS, Curve, Point
from runward._dashboard.storage import Storage
from runward._dashboard.trials import MAX_PARAMETERS, Trial, TrialTable, sort_key
from runward._model.spec import JobSpec, SweepSpec
from runward._present.trial_failures import flat
from runward._present.views.sweep import varied_in
from runward._store.snapshot import Snapshot
from runward._values.metrics import brief_value, number

RUN_BUCKETS = 1024
TRIAL_BUCKETS = 128
MAX_OVERLAID = 30
MAX_LABELS = 12
LOG_SPREAD = 30
"""A parameter whose values span this factor gets a logarithmic axis."""


class Trace(msgspec.Struct, omit_defaults=True):
    """A line or a set of dots. Its role chooses how it is drawn."""

    role: Literal[
        "kept",
        "lost",
        "validation",
        "trial",
        "best",
        "dot",
        "best-dot",
        "failed-dot",
        "front",
        "stage",
    ]
    x: list[float]
    y: list[float]
    trials: list[str] = []
    """The trial of each point, or one that all the points belong to."""


class Mark(msgspec.Struct):
    """An event at one place on the x axis."""

    role: Literal["restart", "clone", "not-finite", "failed"]
    x: float


class Plot(msgspec.Struct, omit_defaults=True):
    title: str
    traces: list[Trace]
    marks: list[Mark] = []
    parameter: str | None = None
    """What is along the x axis, if not reports."""
    log_x: bool = False
    labels: list[str] = []
    """For a parameter that is no number: the values at x = 0, 1, 2 and so on."""


class Plots(msgspec.Struct):
    plots: list[Plot]
    note: str = ""


def plots_of(storage: Storage, snapshot: Snapshot, query: Query) -> Plots:
    if isinstance(snapshot.run.spec, JobSpec):
        return Plots([], "A batch job reports no metrics.")
    if isinstance(snapshot.run.spec, SweepSpec):
        return _sweep_plots(storage, TrialTable(snapshot, query), query.window)
    return _run_plots(storage, snapshot, query)


def _run_plots(storage: Storage, snapshot: Snapshot, query: Query) -> Plots:
    curves = _curves(storage, snapshot, query.rank, RUN_BUCKETS, query.window)
    validated = _validated(snapshot.run) if query.rank == 0 else {}
    stages = lineage(snapshot.tree, snapshot.folder.run)
    turns = (
        {turn.row.attempt + 1 for turn in snapshot.run.turns.ended} if snapshot.run.turns else ()
    )
    later = (report for attempt, report in list(curves.starts.items())[1:] if attempt not in turns)
    restarts = [Mark("restart", report - 0.5) for report in later]
    clones = snapshot.run.turns.clones if snapshot.run.turns else ()
    restarts += [Mark("clone", clone.turn.row.report + 0.5) for clone in clones]
    plots = []
    for metric in dict.fromkeys([*curves.by_metric, *list(validated)[:MAX_METRICS]]):
        curve = curves.by_metric.get(metric, Curve([], [], []))
        results = validated.get(metric, [])
        traces = [
            *(_trace("lost", stretch) for stretch in curve.lost),
            _trace("kept", curve.kept),
            _trace("validation", results),
        ]
        odd = curve.not_finite + [report for report, value in results if not math.isfinite(value)]
        marks = restarts + [Mark("not-finite", report) for report in odd]
        plots.append(Plot(metric, [trace for trace in traces if trace.x], marks))
    if not plots:
        return Plots([], "No numbers have been reported. Those given to report() appear here.")
    plots += _schedule_plots(stages, snapshot.last.report if snapshot.last else 0, "")
    is_complete = curves.is_complete and len(validated) <= MAX_METRICS
    return Plots(plots, "" if is_complete else f"Only the first {MAX_METRICS} metrics are plotted.")


def _validated(run: History) -> dict[str, list[Point]]:
    """Collect what validations returned. The rest of their rows is plotted already."""
    found: dict[str, list[Point]] = {}
    for validation in sorted(run.validations, key=lambda validation: validation.row.report):
        for name in validation.returned:
            if (value := number(validation.row.metrics, name)) is not None:
                found.setdefault(name, []).append((validation.row.report, float(value)))
    return found


def _sweep_plots(storage: Storage, table: TrialTable, window: Window | None) -> Plots:
    if (metric := table.metric) is None:
        return Plots([], "No trial has reported a number.")
    # The trials under way are what a person is watching, however they rank so far.
    ranked = sorted(table.in_order(), key=lambda trial: not trial.snapshot.run.open_attempt)
    traces = []
    for trial in sorted(ranked[:MAX_OVERLAID], key=lambda trial: trial.name == table.best):
        curves = _curves(storage, trial.snapshot, 0, TRIAL_BUCKETS, window)
        points = _validated(trial.snapshot.run).get(metric)
        if not points and metric in curves.by_metric:
            points = curves.by_metric[metric].kept
        role = "best" if trial.name == table.best else "trial"
        traces.append(_trace(role, points or [], [trial.name]))
    reports = next((trial.reports for trial in table.trials if trial.name == table.best), 0)
    plots = [
        *(_front_plot(table, *pair) for pair in itertools.combinations(table.trade_offs[:4], 2)),
        Plot(f"{metric} of each trial", [trace for trace in traces if trace.x]),
        *_schedule_plots(table.lineage, reports, "the best trial's "),
        *(_parameter_plot(table, metric, parameter) for parameter in table.searched),
    ]
    note = f"Curves are drawn for {MAX_OVERLAID} trials: those under way, then the table's first."
    return Plots(plots, note if len(ranked) > MAX_OVERLAID else "")


def _front_plot(table: TrialTable, across: str, up: str) -> Plot:
    traces = {role: _trace(role, [], []) for role in ("dot", "front")}
    for trial in table.trials:
        if _is_finite(x := trial.metrics.get(across)) and _is_finite(y := trial.metrics.get(up)):
            trace = traces["front" if trial.name in table.front else "dot"]
            trace.x.append(x or 0.0)
            trace.y.append(y or 0.0)
            trace.trials.append(trial.name)
    shown = [trace for trace in traces.values() if trace.x]
    return Plot(f"Pareto front of {up} and {across}", shown, parameter=across)


def _schedule_plots(stages: Sequence[Stage], reports: int, whose: str) -> Iterator[Plot]:
    """Each mutated number along a lineage, with a step for each trial that it passed through."""
    ends = [*(stage.first_report - 1 for stage in stages[1:]), reports]
    for name in varied_in(stages)[:MAX_PARAMETERS] if stages else ():
        traces = [
            _trace(
                "stage", dict.fromkeys([(stage.first_report, value), (end, value)]), [stage.trial]
            )
            for stage, end in zip(stages, ends, strict=True)
            if (value := number(flat(stage.config), name)) is not None and end >= stage.first_report
        ]
        if traces:
            clones = [Mark("clone", stage.first_report - 0.5) for stage in stages[1:]]
            yield Plot(f"{whose}schedule of {name}", traces, clones)


def _parameter_plot(table: TrialTable, metric: str, parameter: str) -> Plot:
    trials = [trial for trial in table.trials if parameter in trial.parameters]
    values = [trial.parameters[parameter] for trial in trials]
    plot = Plot(f"{metric} against {parameter}", [], parameter=parameter)
    if all(map(_is_finite, values)) and len(set(values)) > min(MAX_LABELS, len(values) / 2):
        places = values
        plot.log_x = min(values) > 0 and max(values) >= LOG_SPREAD * min(values)
    else:
        distinct = sorted({repr(value): value for value in values}.values(), key=sort_key)
        place_of = {repr(value): place for place, value in enumerate(distinct)}
        places = [place_of[repr(value)] for value in values]
        plot.labels = [brief_value(value) for value in distinct]
    placed = list(zip(places, trials, strict=True))
    plot.traces = list(_dots(placed, metric, table.best))
    unscored = [(x, trial) for x, trial in placed if not _is_finite(trial.metrics.get(metric))]
    failed = {x for x, trial in unscored if trial.has_failed}
    diverged = {x for x, trial in unscored if metric in trial.metrics and not trial.has_failed}
    plot.marks = [Mark("failed", x) for x in sorted(failed)]
    plot.marks += [Mark("not-finite", x) for x in sorted(diverged)]
    return plot


def _dots(placed: Sequence[tuple[float, Trial]], metric: str, best: str | None) -> Iterator[Trace]:
    traces = {role: _trace(role, [], []) for role in ("dot", "failed-dot", "best-dot")}
    for x, trial in placed:
        if _is_finite(trial.metrics.get(metric)):
            role = "failed-dot" if trial.has_failed else "best-dot" if trial.name == best else "dot"
            traces[role].x.append(x)
            traces[role].y.append(trial.metrics[metric])
            traces[role].trials.append(trial.name)
    return (trace for trace in traces.values() if trace.x)


def _trace(role: Any, points: Iterable[Point], trials: Sequence[str] = ()) -> Trace:
    finite = [point for point in points if math.isfinite(point[1])]
    return Trace(role, [x for x, _ in finite], [y for _, y in finite], list(trials))


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _curves(
    storage: Storage, snapshot: Snapshot, rank: int, buckets: int, window: Window | None
) -> Curves:
    path = snapshot.folder.metrics(rank)
    if not storage.has_file(path):
        return Curves({}, {}, is_complete=True)
    reader = _reader(path, snapshot.run.created_at, buckets)
    return reader.curves(window, snapshot.run.first_attempt)


@lru_cache(maxsize=4 * MAX_OVERLAID)
def _reader(path: Path, created_at: float, buckets: int) -> CurveReader:
    """Cache the readers. `created_at` tells a run from an earlier one that had its folder."""
    return CurveReader(path, buckets)
