"""What each page shows, gathered for its template."""

import time
from collections import Counter
from typing import Any

from runward._core.checkpoints import best
from runward._core.metrics import flatten
from runward._core.timeline import Span, timeline, totals
from runward._dashboard import listing, logs
from runward._dashboard.paging import PAGE_ROWS, page_of
from runward._dashboard.query import Query
from runward._dashboard.steering import Steering, verbs_for
from runward._dashboard.storage import Storage
from runward._dashboard.trials import TrialTable
from runward._store.entries import entries_of
from runward._store.export import export
from runward._store.files import names_in
from runward._store.snapshot import Snapshot
from runward.runs._why import findings, next_step

MAX_SPANS = 1000

Context = dict[str, Any]


def list_page(storage: Storage, query: Query) -> Context:
    runs, now = storage.listings(), time.time()
    chosen = listing.select(runs, query, now)
    return {
        "home": storage.home,
        "page": page_of(chosen, query.page),
        "groups": Counter(group for group, _ in chosen),
        "statuses": Counter(run.status for run in runs),
        "kinds": Counter(run.kind for run in runs if run.kind),
    }


def run_page(storage: Storage, steering: Steering, snapshot: Snapshot, query: Query) -> Context:
    is_sweep = snapshot.kind == "sweep"
    return {
        "snapshot": snapshot,
        "verbs": verbs_for(snapshot),
        "under_way": steering.under_way(snapshot),
        "refusal": steering.refusal(snapshot),
        "findings": findings(snapshot),
        "next_step": next_step(snapshot),
        **_timeline(snapshot),
        **_logs(storage, snapshot, query),
        **(_trials(snapshot, query) if is_sweep else _attempts(storage, snapshot, query)),
    }


def spans_of(snapshot: Snapshot) -> list[Span]:
    seen_at = max(snapshot.last.time if snapshot.last else 0.0, snapshot.polled_at or 0.0)
    entries, run = list(entries_of(snapshot)), snapshot.folder.run
    return timeline(entries, run, now=time.time(), attended=snapshot.attended, seen_at=seen_at)


def _timeline(snapshot: Snapshot) -> Context:
    spans = spans_of(snapshot)
    return {"spans": spans[-MAX_SPANS:], "totals": totals(spans)}


def _logs(storage: Storage, snapshot: Snapshot, query: Query) -> Context:
    found = logs.logs_in(storage, snapshot.folder)
    latest = snapshot.folder.job_log(snapshot.run.next_attempt - 1, "out").name
    log = found.get(query.log) or found.get(latest) or next(iter(found.values()), None)
    return {"logs": found, "log": log, "tail": logs.tail(log) if log else None}


def _trials(snapshot: Snapshot, query: Query) -> Context:
    table = TrialTable(snapshot, query)
    return {"table": table, "page": page_of(table.in_order(), query.page)}


def _attempts(storage: Storage, snapshot: Snapshot, query: Query) -> Context:
    exported = export(snapshot)
    top = best(snapshot.run.checkpoints.values(), snapshot.retention.objective)
    metrics = snapshot.folder.metrics(0).parent
    names = names_in(metrics) if storage.holds(metrics) else []
    ranks = (name.removeprefix("rank-").removesuffix(".jsonl") for name in names)
    return {
        "attempts": exported["attempts"][-PAGE_ROWS:],
        "page": page_of(exported["checkpoints"][::-1], query.page),
        "best_checkpoint": top.manifest.name if top else None,
        "validated": {k.manifest.name: k.validated for k in snapshot.run.checkpoints.values()},
        "config": flatten(exported["config"] or {}),
        "ranks": sorted(int(rank) for rank in ranks if rank.isdecimal()),
    }
