"""Which report a trial is ranked on, and which of its checkpoints goes with that report."""

from collections.abc import Iterable

from msgspec.structs import replace

from runward._core.history import History
from runward._model.checkpoints import KeptCheckpoint
from runward._model.reports import Row
from runward._model.spec import Objective
from runward._values.metrics import number, score, without


def validated_rows(run: History, metric: str) -> list[Row]:
    return [done.row for done in run.validations if metric in done.returned]


def best_validation(run: History, objective: Objective, last: Row | None) -> Row | None:
    """The checkpoint that earned the score is what the user takes away, so the best counts.

    A trial that has none is left with its last report, less the metric that it isn't ranked on.
    """
    rows = validated_rows(run, objective.metric)
    unscored = last and hiding(last, [objective.metric])
    return max(rows, key=lambda row: (merit(row, objective), row.report), default=unscored)


def hiding(row: Row, names: Iterable[str]) -> Row:
    for name in names:
        row = replace(row, metrics=without(row.metrics, name))
    return row


def joined(scored: Row | None, last: Row) -> Row:
    """The last report that has the metric, with the closing one that lacks it."""
    return replace(last, metrics=last.metrics | scored.metrics) if scored else last


def has(row: Row, metric: str) -> bool:
    return number(row.trial_metrics, metric) is not None


def merit(row: Row | None, objective: Objective) -> tuple[bool, float]:
    """A sort key, greater for better. NaN and no value at all come last."""
    value = score(row.trial_metrics, objective.metric, objective.mode) if row else None
    return value is not None, value or 0.0


def result_checkpoint(run: History, row: Row | None) -> KeptCheckpoint | None:
    """The checkpoint that came with that report, or else the latest."""
    kept = list(run.checkpoints.values())
    place = row and (row.attempt, row.report)
    carried = [k for k in run.reported if (k.manifest.row.attempt, k.manifest.row.report) == place]
    earned = any(validation.row is row for validation in run.validations)
    return next(reversed(carried or ([] if earned else kept)), None)
