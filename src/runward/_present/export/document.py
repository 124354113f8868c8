"""The export: what `runward status --json` prints. Fields may be added, but never changed."""

from typing import Any

import msgspec

from runward._core.history import Attempt, History, jobs_of
from runward._model.checkpoints import KeptCheckpoint
from runward._model.faults import Fault
from runward._model.jobs import Submission
from runward._model.spec import JobSpec, SweepSpec, TrainSpec, TrialSpec, inputs
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.metrics import thaw

SCHEMA = 1


def export(snapshot: Snapshot) -> dict[str, Any]:
    exported = export_without_trials(snapshot)
    if isinstance(snapshot.run.spec, SweepSpec):
        exported["trials"] = [_outline(snapshot.of(name)) for name in snapshot.trials]
    return exported


def export_without_trials(snapshot: Snapshot) -> dict[str, Any]:
    run = snapshot.run
    exported = {
        "schema": SCHEMA,
        **_outline(snapshot),
        "kind": snapshot.kind,
        "path": str(snapshot.folder.path),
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
        "warnings": list(run.warnings),
    }
    if isinstance(run.spec, SweepSpec):
        ranked = Ranking(snapshot).best_first(snapshot.trials)
        exported["planned_trials"] = run.spec.planned
        exported["best_trial"] = snapshot.folder.of(ranked[0][0]).name if ranked else None
    if isinstance(run.spec, TrainSpec | SweepSpec):
        exported["jobs"] = [
            {"name": snapshot.folder.of(name).name, **_job(job)}
            for name, held in jobs_of(snapshot.journal.histories).items()
            if (job := _submission(held))
        ]
    if isinstance(run.spec, TrialSpec):
        exported["sweep"] = snapshot.folder.root.name
    if isinstance(run.spec, JobSpec):
        exported["scheduler"], exported["host"] = run.spec.cluster.scheduler, run.spec.cluster.host
        exported["polled_at"] = snapshot.polled_at
    return exported


def _outline(snapshot: Snapshot) -> dict[str, Any]:
    run, last = snapshot.run, snapshot.last
    return {
        "name": snapshot.folder.name,
        "status": snapshot.status,
        "detail": snapshot.detail,
        "exit_code": msgspec.to_builtins(run.exit_code),
        "config": thaw(snapshot.config, str),
        "metrics": thaw(last.metrics, str) if last else None,
    }


def _attempt(snapshot: Snapshot, attempt: Attempt) -> dict[str, Any]:
    failure, held = None, snapshot.journal.histories.get(attempt.allocation or "")
    job = attempt.job or (held and _submission(held))
    if attempt.failure and attempt.decision:
        failure = {
            **_fault(attempt.failure.cause),
            "message": attempt.failure.headline,
            "ranks": sorted(rank for fault in attempt.failure.faults for rank in fault.ranks),
            "decision": attempt.decision.verdict.value,
        }
    config, command = inputs(attempt.ran_with or snapshot.run.spec)
    return {
        "number": attempt.number,
        "config": thaw(config, str),
        "command": command and list(command),
        "started_at": attempt.started_at,
        "ended_at": attempt.ended_at,
        "checkpoint": attempt.checkpoint,
        "workers": [
            {"rank": worker.rank, "host": worker.host, "pid": worker.pid, "gpus": list(worker.gpus)}
            for worker in attempt.workers
        ],
        "job": job and _job(job),
        "failure": failure,
    }


def _submission(held: History) -> Submission | None:
    """A job that holds nodes is submitted only once."""
    return held.attempts[-1].job if held.attempts else None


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
        "committed_at": kept.committed_at,
        "metrics": thaw(kept.metrics, str),
    }


def _fault(fault: Fault) -> dict[str, Any]:
    return {"kind": fault.kind.value, "name": fault.exit.name, "message": fault.headline}
