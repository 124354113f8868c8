"""The export: what `runward status --json` prints. Fields may be added, but never changed."""

from typing import Any

import msgspec

from runward._core.history import Attempt
from runward._model.checkpoints import KeptCheckpoint
from runward._model.faults import Fault
from runward._model.jobs import Submission
from runward._model.records import ROOT
from runward._model.spec import tags_of
from runward._present.export.provenance import export_provenance
from runward._present.ledger import export_ledger, export_straggler
from runward._present.provenance import command_of, specs_of
from runward._present.reasons import exit_code_of, headline, say
from runward._present.views import view_of
from runward._store.snapshot import Snapshot
from runward._values.keys import config_without_keys
from runward._values.metrics import thaw

SCHEMA = 1


def export(snapshot: Snapshot) -> dict[str, Any]:
    exported = export_without_trials(snapshot)
    if snapshot.kind == "sweep":
        exported["trials"] = [_outline(snapshot.of(name)) for name in snapshot.trials]
    return exported


def export_without_trials(snapshot: Snapshot) -> dict[str, Any]:
    run = snapshot.run
    exported = {
        "schema": SCHEMA,
        **_outline(snapshot),
        "kind": snapshot.kind,
        "path": str(snapshot.folder.path),
        "tags": list(tags_of(snapshot.tree.root.spec)),
        "command": command_of(snapshot),
        "after": list(snapshot.tree.root.spec.awaits),
        "attended": snapshot.attended,
        "created_at": run.created_at,
        "updated_at": run.updated_at,
        "attempts": [_attempt(snapshot, attempt) for attempt in run.attempts],
        "checkpoints": [
            _checkpoint(snapshot, kept) for kept in snapshot.present().checkpoints.values()
        ],
        "validation_failures": [
            {"checkpoint": done.checkpoint, "status": done.status.value, **_fault(done.fault)}
            for done in run.validations
            if done.fault
        ],
        "warnings": list(map(say, run.warnings)),
    }
    if snapshot.folder.run == ROOT:  # Each trial would repeat its sweep's packages.
        exported["provenance"] = export_provenance(snapshot)
    if snapshot.kind != "job":
        exported |= {"ledger": export_ledger(snapshot), "straggler": export_straggler(snapshot)}
    if run.spec.training:
        start = run.spec.training.start_from
        exported["started_from"] = start.source if start and start.code else None
        exported["jobs"] = [
            {"name": snapshot.folder.of(name).name, **_job(held.job)}
            for name, held in snapshot.allocations.items()
            if held.job
        ]
    return exported | view_of(snapshot).export_fields()


def _outline(snapshot: Snapshot) -> dict[str, Any]:
    run, view = snapshot.run, view_of(snapshot)
    return {
        "name": snapshot.folder.name,
        "status": snapshot.status,
        "detail": view.detail(),
        "exit_code": msgspec.to_builtins(exit_code_of(run.final_outcome)),
        "config": thaw(config_without_keys(snapshot.config), str),
        "metrics": thaw(view.metrics(), str),
    }


def _attempt(snapshot: Snapshot, attempt: Attempt) -> dict[str, Any]:
    failure, held = None, snapshot.tree.get(attempt.allocation or "")
    job = attempt.job or (held and held.job)
    if attempt.failure and attempt.decision:
        failure = {
            **_fault(attempt.failure.cause),
            "message": headline(attempt.failure),
            "ranks": sorted(rank for fault in attempt.failure.faults for rank in fault.ranks),
            "decision": attempt.decision.verdict.value,
        }
    return {
        "number": attempt.number,
        "config": thaw(config_without_keys(specs_of(snapshot, attempt)[1].config), str),
        "command": command_of(snapshot, attempt),
        "invocation": attempt.invocation or None,
        "started_at": attempt.started_at,
        "ended_at": attempt.ended_at,
        "checkpoint": attempt.checkpoint,
        "workers": [
            {"rank": worker.rank, "host": worker.host, "pid": worker.pid, "gpus": list(worker.gpus)}
            for worker in attempt.workers
        ],
        "size": attempt.size or len(attempt.workers) or None,
        "resized": say(attempt.resized) or None,
        "job": job and _job(job),
        "failure": failure,
    }


def _job(job: Submission) -> dict[str, Any]:
    return {
        "id": job.id,
        "phase": job.phase and job.phase.value,
        "reason": job.reason,
        "nodes": list(job.nodes),
        "submitted_at": job.submitted_at,
        "started_at": job.started_at,
    }


def _checkpoint(snapshot: Snapshot, kept: KeptCheckpoint) -> dict[str, Any]:
    return {
        "name": kept.manifest.name,
        "path": snapshot.folder.locate(kept.manifest.location),
        "status": kept.status.value,
        "attempt": kept.manifest.row.attempt,
        "report": kept.manifest.row.report,
        "step": state.step if (state := kept.manifest.state) else None,
        "automatic": kept.manifest.is_automatic,
        "committed_at": kept.committed_at,
        "metrics": thaw(kept.metrics, str),
    }


def _fault(fault: Fault) -> dict[str, Any]:
    return {"kind": fault.kind.value, "name": fault.exit.name, "message": headline(fault)}
