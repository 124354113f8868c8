"""The plots of a sweep that have a dot for each trial."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from runward._core.experiment import Part
from runward._dashboard.cells import digits_for, sort_key, spelled
from runward._dashboard.figures import Mark, Plot, Trace, trace_of
from runward._dashboard.trials import Trial, TrialTable

MAX_LABELS = 12
MAX_LABEL_CHARS = 300
LOG_SPREAD = 30
_DISTRIBUTION = re.compile(r"q?(log)?(uniform|randint|randn)\(")


def front_plot(table: TrialTable, across: str, up: str) -> Plot:
    dots = [
        ("front" if trial.name in table.front else "dot", float(trial.metrics[across]), trial)
        for trial in table.trials
        if _has_score(trial, across)
    ]
    traces = _traces(dots, up, ("dot", "front"))
    return Plot(f"Pareto front of {up} and {across}", traces, parameter=across)


def parameter_plot(table: TrialTable, metric: str, parameter: str) -> Plot:
    trials = [trial for trial in table.trials if parameter in trial.parameters]
    values = [trial.parameters[parameter] for trial in trials]
    plot = Plot(f"{metric} against {parameter}", [], parameter=parameter)
    if all(map(_is_measure, values)) and len(set(values)) > min(MAX_LABELS, len(values) / 2):
        places, plot.log_x = values, _is_logarithmic(table, parameter, values)
    else:
        distinct = sorted({repr(value): value for value in values}.values(), key=sort_key)
        place_of = {repr(value): place for place, value in enumerate(distinct)}
        places, plot.labels = [place_of[repr(value)] for value in values], _labels(distinct)
    placed = list(zip(places, trials, strict=True))
    dots = [(_role(trial, table.best), x, trial) for x, trial in placed]
    plot.traces = _traces(dots, metric, ("dot", "failed-dot", "best-dot"))
    unscored = [(x, trial) for x, trial in placed if not _has_score(trial, metric)]
    failed = Counter(x for x, trial in unscored if trial.has_failed)
    diverged = Counter(
        x for x, trial in unscored if metric in trial.metrics and not trial.has_failed
    )
    plot.marks = [Mark("failed", *counted) for counted in sorted(failed.items())]
    plot.marks += [Mark("not-finite", *counted) for counted in sorted(diverged.items())]
    return plot


def _is_logarithmic(table: TrialTable, parameter: str, values: Sequence[float]) -> bool:
    """As the search space has it. For a list, if a log axis puts the median nearer the middle."""
    low, middle, high = min(values), median(values), max(values)
    if low <= 0 or high < LOG_SPREAD * low:
        return False
    for name in (parameter, f"train_loop_config/{parameter}"):
        if drawn := _DISTRIBUTION.match(table.experiment.get(Part.SPACE.key(name), "")):
            return bool(drawn[1])
    on_linear = (middle - low) / (high - low)
    on_log = (math.log(middle) - math.log(low)) / (math.log(high) - math.log(low))
    return abs(on_log - 0.5) <= abs(on_linear - 0.5)


def _labels(values: Sequence[Any]) -> list[str]:
    """The browser shortens them to the room that it has."""
    digits = digits_for(values)
    labels = [" ".join(spelled(value, digits).split()) for value in values]
    if len(set(labels)) < len(labels):  # Such as 1 and "1".
        labels = list(map(repr, values))
    return [label[:MAX_LABEL_CHARS] for label in labels]


def _role(trial: Trial, best: str | None) -> str:
    return "failed-dot" if trial.has_failed else "best-dot" if trial.name == best else "dot"


def _traces(
    dots: Sequence[tuple[str, float, Trial]], metric: str, roles: Sequence[str]
) -> list[Trace]:
    """A trace for each of the roles that has a trial with a score. The last is drawn on top."""
    traces = []
    for role in roles:
        own = [(x, trial) for its, x, trial in dots if its == role and _has_score(trial, metric)]
        points = [(x, trial.metrics[metric]) for x, trial in own]
        traces.append(trace_of(role, points, [trial.name for _, trial in own]))
    return [trace for trace in traces if trace.x]


def _has_score(trial: Trial, metric: str) -> bool:
    return math.isfinite(trial.metrics.get(metric, math.nan))


def _is_measure(value: Any) -> bool:
    """True and false are choices, and get labels."""
    return type(value) in (int, float) and math.isfinite(value)
