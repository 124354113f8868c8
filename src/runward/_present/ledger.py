"""A run's ledger and its straggler, in words and for the export."""

import time
from typing import Any

from runward._core.ledger import Ledger, Part
from runward._model.jobs import Phase
from runward._model.states import State
from runward._store.snapshot import Snapshot
from runward._values.words import columns, duration

MIN_SHOWN_S = 0.05


def ledger_of(snapshot: Snapshot) -> Ledger | None:
    """A batch job of the user's own has none, and neither has a map."""
    if snapshot.tree.root.spec.kind == "map" or snapshot.kind == "job":
        return None
    runs = snapshot.trials or {snapshot.folder.run: snapshot.run}
    live = (name for name, run in runs.items() if run.open_attempt)
    rows = {name: row for name in live if (row := snapshot.of(name).last)}
    seen = snapshot.folder.mirror_now
    now = (seen.seen_at if seen else time.time()) if snapshot.goes_on else None
    is_queued = snapshot.successor is not None and snapshot.successor.phase is Phase.WAITING
    return Ledger(snapshot.tree, snapshot.folder.run, now, rows, is_queued=is_queued)


def table_of(ledger: Ledger) -> list[list[str]]:
    """A heading, and a row for each part that there was any of."""
    has_gpus, shares = any(ledger.gpu_seconds.values()), ledger.shares
    rows = [["spent on", "time", "GPU-hours", "share"]]
    for part, seconds in ledger.seconds.items():
        if max(seconds, gpu_s := ledger.gpu_seconds[part]) >= MIN_SHOWN_S:
            held = [_hours(gpu_s), f"{shares[part]:.1%}"] if part in shares else ["", ""]
            rows.append([part.replace("_", " "), duration(seconds), *held])
    return [row if has_gpus else [*row[:2], row[3]] for row in rows]


def summary_of(ledger: Ledger) -> str:
    if ledger.goodput is None:
        return ""
    said = f"goodput {ledger.goodput:.1%}"
    if use := ledger.gpu_use:
        said += f"; the GPUs were {use.busy:.0%} busy, with up to {use.memory:.0%} of their memory"
    return said


def ledger_lines(snapshot: Snapshot) -> list[str]:
    """How `runward status` ends."""
    ledger = ledger_of(snapshot)
    heading, *rows = table_of(ledger) if ledger else [[]]
    if not (ledger and rows):
        return []
    table = columns([[word.upper() for word in heading], *rows])
    return ["", *table, *filter(None, [summary_of(ledger)])]


def export_ledger(snapshot: Snapshot) -> dict[str, Any] | None:
    if (ledger := ledger_of(snapshot)) is None:
        return None
    use = ledger.gpu_use
    return {
        "seconds": {part.value: ledger.seconds[part] for part in Part},
        "gpu_hours": {part.value: ledger.gpu_seconds[part] / 3600 for part in Part},
        "goodput": ledger.goodput,
        "gpu_utilization": use.busy if use else None,
        "gpu_memory": use.memory if use else None,
    }


def export_straggler(snapshot: Snapshot) -> dict[str, Any] | None:
    """The rank that holds the others up now."""
    attempt = snapshot.run.open_attempt
    slow = attempt.timing.straggler if attempt and attempt.timing else None
    if not (attempt and slow and attempt.workers and snapshot.goes_on):
        return None
    if snapshot.run.state is not State.RUNNING:
        return None
    return {
        "rank": slow.rank,
        "host": attempt.workers[slow.rank].host,
        "ratio": slow.ratio,
        "cause": "data" if slow.is_data else "compute",
        "since": attempt.started_at + slow.since_s,
    }


def straggler_of(snapshot: Snapshot) -> str:
    if (slow := export_straggler(snapshot)) is None:
        return ""
    lasted = duration(max(0.0, time.time() - slow["since"]))
    cause = "it waits for its data" if slow["cause"] == "data" else "its compute is slow"
    who = f"rank {slow['rank']} on {slow['host']}"
    return f"{who} has been {slow['ratio']:.1f} times slower for {lasted}: {cause}"


def _hours(seconds: float) -> str:
    hours = seconds / 3600
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.1f}" if hours >= 1 else f"{hours:.3f}"
