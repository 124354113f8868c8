"""What each page shows, gathered for its template."""

import time
from collections import Counter
from typing import Any

from runward._core.lineage import Stage, lineage
from runward._core.timeline import timeline, totals
from runward._dashboard import listing, logs
from runward._dashboard.checkpoints import CheckpointTable, result_of
from runward._dashboard.job import job_of
from runward._dashboard.paging import PAGE_ROWS, page_of
from runward._dashboard.query import Query
from runward._dashboard.steering import Steering, buttons_for
from runward._dashboard.storage import Storage
from runward._dashboard.tails import tail_of
from runward._dashboard.trials import TrialTable
from runward._model.records import ROOT, Role
from runward._model.reports import Row
from runward._present import show
from runward._present.export.document import export
from runward._present.export.lines import reporting_ranks
from runward._present.ledger import ledger_of, straggler_of, summary_of, table_of
from runward._present.provenance import provenance_of
from runward._present.trial_failures import flat
from runward._present.views.map import MapView
from runward._present.views.sweep import varied_in
from runward._present.why import findings, what_next
from runward._store.entries import entries_of
from runward._store.metrics import last_row
from runward._store.snapshot import Snapshot
from runward._values.metrics import flatten

MAX_SPANS = 1000

Context = dict[str, Any]


def list_page(storage: Storage, query: Query) -> Context:
    runs, now = storage.listings(), time.time()
    chosen = listing.select(runs, query, now)
    return {
        "home": storage.home,
        "page": page_of(chosen, query.page),
        "groups": Counter(group for group, _ in chosen),
        "in_need": sum(listing.group_of(run, now) is listing.Group.NEEDS_A_PERSON for run in runs),
        "statuses": Counter(run.status for run in runs),
        "kinds": Counter(run.kind for run in runs if run.kind),
    }


def run_page(storage: Storage, steering: Steering, snapshot: Snapshot, query: Query) -> Context:
    if snapshot.kind == "sweep":
        own = _trials(snapshot, query)
    elif snapshot.kind == "map":
        own = _tasks(snapshot, query)
    else:
        own = _attempts(storage, snapshot, query)
    return {
        "snapshot": snapshot,
        "trains": snapshot.kind != "job" and snapshot.tree.root.spec.kind != "map",
        "awaited": _awaited(storage, snapshot),
        "verbs": buttons_for(snapshot),
        "under_way": steering.under_way(snapshot),
        "refusal": steering.refusal(snapshot),
        "findings": findings(snapshot),
        "next_step": what_next(snapshot),
        "jobs": _jobs(snapshot)[-PAGE_ROWS:],
        **_provenance(storage, snapshot),
        **_timeline(storage, snapshot),
        **_logs(storage, snapshot, query),
        **own,
    }


def _awaited(storage: Storage, snapshot: Snapshot) -> dict[str, str | None]:
    """The runs that this one comes after, each with its name here if it has a page."""
    if snapshot.folder.run != ROOT:
        return {}
    mirrored_from, colon, _ = snapshot.folder.name.partition(":")
    prefix = mirrored_from + colon if snapshot.folder.mirror else ""
    return {
        name: prefix + name if "/" not in name and storage.has_run(prefix + name) else None
        for name in snapshot.run.spec.awaits
    }


def _provenance(storage: Storage, snapshot: Snapshot) -> Context:
    """Of the last attempts. The page has other places for the config and a job's command."""
    if snapshot.run.role is Role.ALLOCATION or not storage.holds(snapshot.folder.provenance):
        return {"made": {}}
    *earlier, last = provenance_of(snapshot)
    made: dict[str, list[str]] = {}
    for name, text in show.facts(last):
        made.setdefault(name or next(reversed(made)), []).append(text)
    told = ("config", "space", "after", "went on from", *["command"] * (snapshot.kind == "job"))
    return {
        "made": {name: texts for name, texts in made.items() if name not in told},
        "made_by": show.attempts_of(last) if earlier else "",
    }


def _jobs(snapshot: Snapshot) -> list[Snapshot]:
    """All the batch jobs of a run or a sweep, or those that a trial has been in."""
    used = {attempt.allocation for attempt in snapshot.run.attempts}
    names = snapshot.tree.allocations
    return [snapshot.of(name) for name in names if snapshot.folder.run == ROOT or name in used]


def _timeline(storage: Storage, snapshot: Snapshot) -> Context:
    in_jobs, last = _reports_in_jobs(storage, snapshot), snapshot.last
    spans = timeline(
        list(entries_of(snapshot, all_attempts=bool(in_jobs and snapshot.trials))),
        snapshot.folder.run,
        now=time.time(),
        attended=snapshot.attended,
        seen_at=max(last.time if last and not in_jobs else 0.0, snapshot.polled_at or 0.0),
        in_jobs=in_jobs,
    )
    ledger = ledger_of(snapshot)
    return {
        "spans": spans[-MAX_SPANS:],
        "totals": totals(spans),
        "ledger": table_of(ledger) if ledger else [],
        "goodput": summary_of(ledger) if ledger else "",
        "straggler": straggler_of(snapshot),
    }


def _reports_in_jobs(storage: Storage, snapshot: Snapshot) -> dict[str, Row | None]:
    """From the metrics files, since a job may have started an attempt that is not on record."""
    if snapshot.kind in ("job", "map") or not snapshot.tree.allocations:
        return {}
    reports: dict[str, Row | None] = {}
    for name, run in (snapshot.trials or {snapshot.folder.run: snapshot.run}).items():
        path = None if run.is_terminal else snapshot.folder.of(name).metrics(0)
        reports[name] = last_row(path) if path and storage.has_file(path) else None
    return reports


def _logs(storage: Storage, snapshot: Snapshot, query: Query) -> Context:
    found = logs.logs_in(storage, snapshot.folder)
    if snapshot.kind == "worker" and (own := found.get(snapshot.folder.rank_log(0).name)):
        found[own.path.name] = own._replace(source="worker")
    latest = snapshot.folder.job_log(snapshot.run.next_attempt - 1, "out").name
    log = found.get(query.log) or found.get(latest) or next(iter(found.values()), None)
    tail = tail_of(log.path, snapshot.run.created_at) if log else None
    return {"logs": found, "log": log, "tail": tail}


def _trials(snapshot: Snapshot, query: Query) -> Context:
    table = TrialTable(snapshot, query)
    page = page_of(table.in_order(), query.page)
    result = result_of(snapshot.of(table.best)) if table.best else None
    return {"table": table, "page": page, "lineage": _stages(table.lineage), "result": result}


def _tasks(snapshot: Snapshot, query: Query) -> Context:
    """Workers that have not ended come first."""
    view, workers = MapView(snapshot), snapshot.tree.workers
    page = page_of(sorted(workers, key=lambda name: workers[name].is_terminal), query.page)
    tasks = view.export_fields()["tasks"]
    return {"tasks": tasks, "page": page, "workers": list(map(snapshot.of, page.rows))}


def _stages(stages: list[Stage]) -> list[Context]:
    varied = varied_in(stages) if stages else []
    return [
        {
            "trial": stage.trial,
            "first_report": stage.first_report,
            "changed": {name: flat(stage.config).get(name) for name in varied},
        }
        for stage in stages
    ]


def _attempts(storage: Storage, snapshot: Snapshot, query: Query) -> Context:
    exported = export(snapshot)
    table = CheckpointTable(snapshot, query)
    has_metrics = storage.holds(snapshot.folder.metrics(0).parent)
    return {
        "attempts": exported["attempts"][-PAGE_ROWS:],
        "table": table,
        "page": page_of(table.in_order(), query.page),
        "job": job_of(storage, snapshot),
        "lineage": _stages(lineage(snapshot.tree, snapshot.folder.run)),
        "config": flatten(exported["config"] or {}),
        "ranks": reporting_ranks(snapshot.folder) if has_metrics else [],
    }
