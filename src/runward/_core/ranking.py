"""Which report a trial is ranked on, and which of its checkpoints goes with that report."""

from collections.abc import Iterable, Mapping, Sequence
from operator import ge, itemgetter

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


def joined(scored: Row | None, last: Row, keeping: Iterable[str] = ()) -> Row:
    """The last report that has the metric, with the closing one that lacks it.

    Those in `keeping` stay as the closing report has them.
    """
    earlier = hiding(scored, [name for name in keeping if has(last, name)]) if scored else last
    return replace(last, metrics=last.metrics | earlier.metrics)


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
    own = (k for k in run.reported if k.generation == kept[-1].generation)
    carried = [k for k in own if (k.manifest.row.attempt, k.manifest.row.report) == place]
    earned = any(validation.row is row for validation in run.validations)
    return next(reversed(carried or ([] if earned else kept)), None)


def undominated(points: Mapping[str, Sequence[float]]) -> list[str]:
    """The names of the points that no other equals or beats in every place, and beats in one.

    Greater is better. They come in order of their first place, best first.
    """
    front: dict[str, Sequence[float]] = {}
    for name, point in sorted(points.items(), key=itemgetter(1), reverse=True):
        if not any(other != point and all(map(ge, other, point)) for other in front.values()):
            front[name] = point
    return list(front)
