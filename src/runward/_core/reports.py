"""Which of a run's reports count, when restarts have gone back over some."""

from collections.abc import Iterable

from runward._core.history import History
from runward._model.reports import COUNTERS, Row
from runward._values.metrics import number


def that_count(rows: Iterable[Row], run: History) -> list[Row]:
    """Each step once, as the attempt that made it last reported it."""
    unread = {a.number for a in run.attempts if a.workers and a.checkpoint is None}
    kept: list[Row] = []
    for row in rows:
        if row.attempt < run.first_attempt:
            continue
        while kept and kept[-1].is_printed and _replaces(row, kept[-1]):
            kept.pop()
        if kept and kept[-1].attempt != row.attempt:
            if row.attempt in unread:
                _rewind_by_counter(kept, row)
            else:
                while kept and kept[-1].report >= row.report:
                    kept.pop()
        kept.append(row)
    return kept


def _replaces(row: Row, printed: Row) -> bool:
    """A script that reports has no use for what was read from its output."""
    return not row.is_printed or (row.attempt, row.report) == (printed.attempt, printed.report)


def _rewind_by_counter(kept: list[Row], first: Row) -> None:
    """An attempt that read no checkpoint began at its top, unless its own count shows otherwise.

    It does for a script that finds its checkpoints by itself.
    """
    for name in COUNTERS:
        if (start := number(first.metrics, name)) is not None:
            while kept and ((at := number(kept[-1].metrics, name)) is None or at >= start):
                kept.pop()
            return
    kept.clear()
