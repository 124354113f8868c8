"""The list of runs: which are shown, and in what order."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import msgspec

from runward._dashboard.query import Query
from runward._model.states import TERMINAL, UNATTENDED, State
from runward._present.catalog import UNREADABLE, Listing
from runward._values.metrics import thaw

ERROR_IS_NEWS_S = 3 * 86_400
"""Long enough for a weekend. Older errors would bury the runs that are in progress."""


class Group(IntEnum):
    NEEDS_A_PERSON = 0
    IN_PROGRESS = 1
    ENDED = 2


def group_of(run: Listing, now: float) -> Group:
    if run.status in (UNATTENDED, State.PAUSED, UNREADABLE):
        return Group.NEEDS_A_PERSON
    if run.status == State.ERRORED and now - run.updated_at < ERROR_IS_NEWS_S:
        return Group.NEEDS_A_PERSON
    return Group.ENDED if run.status in TERMINAL else Group.IN_PROGRESS


def select(runs: Iterable[Listing], query: Query, now: float) -> list[tuple[Group, Listing]]:
    """Those that need a person first, and the newest first in each group."""
    words = query.q.casefold().split()
    chosen = [
        (group_of(run, now), run)
        for run in runs
        if query.status.upper() in ("", run.status)
        and query.kind in ("", run.kind)
        and all(word in f"{run.name} {run.detail}".casefold() for word in words)
    ]
    return sorted(chosen, key=lambda pair: (pair[0], -pair[1].created_at))


def as_json(group: Group, run: Listing) -> dict[str, Any]:
    """The fields that the export has too mean the same here."""
    return {
        "name": run.name,
        "kind": run.kind or None,
        "status": run.status,
        "detail": run.detail,
        "attended": run.attended,
        "needs_a_person": group is Group.NEEDS_A_PERSON,
        "exit_code": msgspec.to_builtins(run.exit_code),
        "created_at": run.created_at or None,
        "updated_at": run.updated_at or None,
        "metrics": thaw(run.last.metrics, str) if run.last else None,
    }
