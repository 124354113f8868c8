"""Choosing runs by their names, patterns and tags, and giving them as a table."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from runward._store.folder import StrPath
from runward._values.arguments import texts
from runward.runs._reading import matching, read

if TYPE_CHECKING:
    import pandas

    from runward._present.summary import Summary


def dataframe(
    *names: StrPath, tags: Sequence[str] | str = (), storage_path: StrPath | None = None
) -> "pandas.DataFrame":
    """A row for each run, or for each of a sweep's trials. It needs pandas.

    Its columns are `name`, `status`, `tags`, `code`, each setting as `config/NAME`, and each
    metric's last value under its own name, with `min/NAME` and `max/NAME`.

    Args:
        names: Names, paths or patterns such as "lr-*". By default, all runs in storage.
        tags: Only runs that have all of these.
    """
    from runward._present.comparison import versions
    from runward.runs import _result

    runs = summaries(texts("a run's name", names), texts("a tag", tags), storage_path)
    code = versions(runs)
    return _result.dataframe([_row(run, code[run]) for run in runs])


def _row(run: "Summary", code: int) -> dict[str, Any]:
    own = {"name": run.name, "status": run.status, "tags": list(run.tags), "code": code}
    row = own | {f"config/{name}": value for name, value in run.settings.items()}
    for name, span in run.metrics.items():
        last = f"last/{name}" if name in row else name
        row |= {last: span.last, f"min/{name}": span.min, f"max/{name}": span.max}
    return row


def summaries(
    names: Sequence[str], tags: Sequence[str], storage_path: StrPath | None = None
) -> list["Summary"]:
    from runward._present.summary import Summary

    found: dict[str, Summary] = {}
    for folder in matching(names, storage_path, is_whole=True):
        snapshot = read(folder)
        if {*tags} <= {*snapshot.settings.tags}:
            parts = map(snapshot.of, snapshot.trials) if snapshot.kind == "sweep" else [snapshot]
            found |= {str(part.folder.path): Summary(part) for part in parts}
    times = Counter(run.name for run in found.values())
    for path, run in found.items():
        run.name = path if times[run.name] > 1 else run.name
    return list(found.values())
