"""What `runward export` prints: the export laid flat, and the metrics. See docs/export.md."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from runward._model.reports import Row
from runward._present.export.document import SCHEMA, export_without_trials
from runward._store.files import names_in
from runward._store.folder import Folder
from runward._store.metrics import read_rows
from runward._store.snapshot import Snapshot
from runward._values.metrics import thaw

Line = dict[str, Any]


def state_lines(snapshot: Snapshot) -> Iterator[Line]:
    """The run, and then each of its attempts with their workers."""
    run, name = export_without_trials(snapshot), snapshot.folder.name
    attempts = run.pop("attempts")
    yield _line("run", **run)
    for attempt in attempts:
        workers = attempt.pop("workers")
        yield _line("attempt", run=name, **attempt)
        for worker in workers:
            yield _line("worker", run=name, attempt=attempt["number"], **worker)


def subject(line: Line) -> tuple[object, ...]:
    """What a state line is about. It replaces any earlier line about the same."""
    return tuple(line.get(key) for key in ("type", "name", "run", "number", "attempt", "rank"))


def metric_lines(snapshot: Snapshot, special: Callable[[str], Any]) -> Iterator[Line]:
    """Each rank's reports, then each validation that succeeded. See `thaw` for `special`."""
    folder, name = snapshot.folder, snapshot.folder.name
    for rank in reporting_ranks(folder):
        for row in read_rows(folder.metrics(rank)):
            yield _line("report", run=name, rank=rank, **_row(row, special))
    for done in snapshot.run.validations:
        if not done.fault:
            yield _line(
                "validation", run=name, checkpoint=done.checkpoint, **_row(done.row, special)
            )


def reporting_ranks(folder: Folder) -> list[int]:
    found = (re.fullmatch(r"rank-(\d+)\.jsonl", n) for n in names_in(folder.metrics(0).parent))
    return sorted(int(match[1]) for match in found if match)


def _row(row: Row, special: Callable[[str], Any]) -> dict[str, Any]:
    return {
        "attempt": row.attempt,
        "report": row.report,
        "time": row.time,
        "elapsed_s": row.elapsed_s,
        "metrics": thaw(row.metrics, special),
    }


def _line(kind: str, /, **fields: Any) -> Line:
    return {"schema": SCHEMA, "type": kind, **fields}
