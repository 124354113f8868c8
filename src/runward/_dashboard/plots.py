"""What to plot for a run, and for a sweep."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from runward._core.history import History
from runward._core.lineage import Stage, lineage
from runward._dashboard.curves import CurveReader, Curves, Window
from runward._dashboard.figures import Mark, Plot, Plots, trace_of
from runward._dashboard.query import Query
from runward._dashboard.scatter import front_plot, parameter_plot
from runward._dashboard.sketch import MAX_METRICS, Curve, Point
from runward._dashboard.storage import Storage
from runward._dashboard.trials import TrialTable
from runward._model.spec import JobSpec, SweepSpec
from runward._present.trial_failures import flat
from runward._present.views.sweep import varied_in
from runward._store.snapshot import Snapshot
from runward._values.metrics import number

MAX_OVERLAID = 30


class Detail(NamedTuple):
    """How a metrics file is thinned: see `Sketch`."""

    buckets: int
    is_averaged: bool = False


_OF_A_RUN, _OF_A_TRIAL = Detail(1024), Detail(128)


def plots_of(storage: Storage, snapshot: Snapshot, query: Query) -> Plots:
    if isinstance(snapshot.run.spec, JobSpec):
        return Plots([], "A batch job reports no metrics.")
    if isinstance(snapshot.run.spec, SweepSpec):
        return _sweep_plots(storage, TrialTable(snapshot, query), query.window)
    return _run_plots(storage, snapshot, query)


def _run_plots(storage: Storage, snapshot: Snapshot, query: Query) -> Plots:
    curves = curves_of(storage, snapshot, query.rank, _OF_A_RUN, query.window)
    validated = validated_points(snapshot.run) if query.rank == 0 else {}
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
            *(trace_of("lost", stretch) for stretch in curve.lost),
            trace_of("kept", curve.kept),
            trace_of("validation", results),
        ]
        odd = curve.not_finite + [report for report, value in results if not math.isfinite(value)]
        marks = restarts + [Mark("not-finite", report) for report in odd]
        plots.append(Plot(metric, [trace for trace in traces if trace.x], marks))
    if not plots:
        return Plots([], "No numbers have been reported. Those given to report() appear here.")
    plots += _schedule_plots(stages, snapshot.last.report if snapshot.last else 0, "")
    is_complete = curves.is_complete and len(validated) <= MAX_METRICS
    return Plots(plots, "" if is_complete else f"Only the first {MAX_METRICS} metrics are plotted.")


def validated_points(run: History) -> dict[str, list[Point]]:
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
    reported = [trial for trial in table.best_first() if trial.reports]
    reported.sort(key=lambda t: (t.name != table.best, not t.snapshot.run.open_attempt))
    traces = []
    for trial in sorted(reported[:MAX_OVERLAID], key=lambda trial: trial.name == table.best):
        curves = curves_of(storage, trial.snapshot, 0, _OF_A_TRIAL, window)
        points = validated_points(trial.snapshot.run).get(metric)
        if not points and metric in curves.by_metric:
            points = curves.by_metric[metric].kept
        role = "best" if trial.name == table.best else "trial"
        traces.append(trace_of(role, points or [], [trial.name]))
    reports = next((trial.reports for trial in table.trials if trial.name == table.best), 0)
    plots = [
        *(front_plot(table, *pair) for pair in itertools.combinations(table.trade_offs[:4], 2)),
        Plot(f"{metric} of each trial", [trace for trace in traces if trace.x]),
        *_schedule_plots(table.lineage, reports, "the best trial's "),
        *(parameter_plot(table, metric, parameter) for parameter in table.parameters),
    ]
    notes = []
    if len(reported) > MAX_OVERLAID:
        notes.append(f"Curves are drawn for {MAX_OVERLAID} trials: those under way, then the best.")
    if left_out := [name for name in table.searched if name not in table.parameters]:
        notes.append(
            f"Parameters are in order of their importance for {metric}. "
            f"Left out of the plots and the table: {', '.join(left_out)}."
        )
    return Plots(plots, " ".join(notes))


def _schedule_plots(stages: Sequence[Stage], reports: int, whose: str) -> Iterator[Plot]:
    """Each mutated number along a lineage, with a step for each trial that it passed through."""
    ends = [*(stage.first_report - 1 for stage in stages[1:]), reports]
    for name in varied_in(stages) if stages else ():
        traces = [
            trace_of(
                "stage", dict.fromkeys([(stage.first_report, value), (end, value)]), [stage.trial]
            )
            for stage, end in zip(stages, ends, strict=True)
            if (value := number(flat(stage.config), name)) is not None and end >= stage.first_report
        ]
        if traces:
            clones = [Mark("clone", stage.first_report - 0.5) for stage in stages[1:]]
            yield Plot(f"{whose}schedule of {name}", traces, clones)


def curves_of(
    storage: Storage, snapshot: Snapshot, rank: int, detail: Detail, window: Window | None
) -> Curves:
    path = snapshot.folder.metrics(rank)
    if not storage.has_file(path):
        return Curves({}, {}, is_complete=True)
    reader = _reader(path, snapshot.run.created_at, detail)
    return reader.curves(window, snapshot.run.first_attempt)


@lru_cache(maxsize=4 * MAX_OVERLAID)
def _reader(path: Path, created_at: float, detail: Detail) -> CurveReader:
    """Cache the readers. `created_at` tells a run from an earlier one that had its folder."""
    return CurveReader(path, detail.buckets, is_averaged=detail.is_averaged)
