"""A run summed up in text: when it opens, while it runs, when it ends, and for `runward status`."""

from collections.abc import Mapping, Sequence

from runward._core.history import live_jobs
from runward._core.training.retention import best
from runward._model.checkpoints import KeptCheckpoint
from runward._model.exit_codes import Exit
from runward._model.jobs import Submission
from runward._model.records import ROOT
from runward._model.reports import Row
from runward._model.spec import JobSpec, SweepSpec
from runward._model.states import UNATTENDED
from runward._present import detail, failures, sweep_summary
from runward._present.next_step import next_step
from runward._store.snapshot import Snapshot
from runward._values.metrics import brief
from runward._values.words import columns, counted, duration

Fact = tuple[str, str]


def opening(snapshot: Snapshot) -> str:
    run, name = snapshot.run, snapshot.folder.name
    if run.outcome is not None:
        return f"ending {name}: {snapshot.detail}"
    if ids := [str(job.id) for job in _live_submissions(snapshot)]:
        return f"adopting {name}, with its {'jobs' if ids[1:] else 'job'} {', '.join(ids)}"
    if isinstance(run.spec, SweepSpec):
        if snapshot.trials:
            return f"continuing {name} ({detail.tally(run, snapshot.trials)})"
        planned = run.spec.planned
        return f"starting {name}" + (f" with {counted(planned, 'trial')}" if planned else "")
    if isinstance(run.spec, JobSpec):
        cluster, job = run.spec.cluster, run.open_attempt and run.open_attempt.job
        where = cluster.scheduler + (f" on {cluster.host}" if cluster.host else "")
        if job and job.sent:
            return f"adopting {name}, which was submitted to {where} before"
        return f"submitting {name} to {where}"
    workers = counted(snapshot.training.resources.workers, "worker")
    if run.latest:
        return f"starting {name} again, on {workers}"
    if run.attempts:
        return f"starting {name} again from the beginning, as it has no checkpoint, on {workers}"
    return f"starting {name} on {workers}"


def continuing(snapshot: Snapshot, checkpoint: str) -> str:
    """Said only once a worker has asked for the checkpoint."""
    kept = (k.manifest for k in snapshot.run.checkpoints.values() if k.manifest.name == checkpoint)
    report = "".join(f" (report {manifest.row.report})" for manifest in kept)
    return f"continuing {snapshot.folder.name} from {checkpoint}{report}"


def progress(row: Row) -> str:
    return f"report {row.report}: {brief(row.metrics)}"


def live(snapshot: Snapshot, rows: Mapping[str, Row], elapsed_s: float) -> list[str]:
    title = f"{snapshot.folder.name}  {snapshot.status}  {duration(elapsed_s)}  {snapshot.detail}"
    if isinstance(snapshot.run.spec, SweepSpec):
        return [title, *sweep_summary.trial_table(snapshot, rows)]
    return [title, *(progress(row) for row in rows.values())]


def closing(snapshot: Snapshot, took_s: float) -> str:
    run, code = snapshot.run, snapshot.run.exit_code
    assert code is not None
    title = f"{snapshot.folder.name} {snapshot.status} in {duration(took_s)}"
    if run.fatal:  # It has been told already.
        title += f" with exit code {code.status} ({code.name})"
    elif code.status != Exit.ABORTED and (snapshot.trials or not run.attempts[-1].returned):
        title += f": {code.message}"
    return "\n".join([title, *aligned(facts(snapshot))])


def parting(snapshot: Snapshot) -> str:
    """From a controller that leaves before the end of what outlives it."""
    handle = snapshot.folder.handle
    if snapshot.run.is_aborting and snapshot.kind != "job":
        return f"a job may still be in the queue. To complete the abort: runward abort {handle}"
    return f"the job is left as it is. To adopt it: runward resume {handle}"


def facts(snapshot: Snapshot) -> list[Fact]:
    folder = snapshot.folder
    found = sweep_summary.facts(snapshot) if snapshot.kind == "sweep" else _run_facts(snapshot)
    label = "last seen" if snapshot.status == UNATTENDED else "in the queue"
    for at, job in enumerate(_live_submissions(snapshot)):
        found.append(("" if at else label, detail.job_standing(job)))
    found.append(("path", str(folder.path)))
    if step := next_step(snapshot):
        found.append(("next", step))
    return found


def _live_submissions(snapshot: Snapshot) -> list[Submission]:
    """The batch jobs that hold a training run's or a sweep's nodes, or are waiting for them."""
    jobs = live_jobs(snapshot.journal.histories) if snapshot.folder.run == ROOT else {}
    attempts = (job.attempts[-1] for job in jobs.values() if job.attempts)
    return [attempt.job for attempt in attempts if attempt.job and attempt.job.id]


def _run_facts(snapshot: Snapshot) -> list[Fact]:
    run, objective = snapshot.present(), snapshot.retention.objective
    found = [("metrics", progress(snapshot.last))] if snapshot.last else []
    if top := best(run.checkpoints.values(), objective):
        found.append(("best checkpoint", _checkpoint(snapshot, top)))
    if run.latest and (top is None or top.manifest is not run.latest):
        found.append(("last checkpoint", _checkpoint(snapshot, run.checkpoints[run.latest.index])))
    if objective and top is None and run.checkpoints and not run.pending:
        found.append(("warning", f"no checkpoint has a number for {objective.metric!r}"))
    if counts := detail.validation_tally([run]):
        found.append(("validations", counts))
    if restarts := sum(bool(a.decision and a.decision.restarts) for a in run.attempts):
        found.append(("restarts", str(restarts)))
    if snapshot.kind == "job":
        found += _job_facts(snapshot)
    elif run.fatal and failures.prints_errors():
        found.append(("full trace", str(snapshot.folder.errors)))
    return found


def _job_facts(snapshot: Snapshot) -> list[Fact]:
    folder = snapshot.folder
    ids = [attempt.job.id for attempt in snapshot.run.attempts if attempt.job and attempt.job.id]
    found = [("job", ", ".join(ids[-5:]))] if ids else []
    found += [("outputs", str(folder.outputs))] if folder.outputs.exists() else []
    return found + ([("log", f"runward logs {folder.handle}")] if folder.logs.exists() else [])


def _checkpoint(snapshot: Snapshot, kept: KeptCheckpoint) -> str:
    metrics = brief(kept.validated | kept.metrics, limit=4)
    return f"{snapshot.folder.locate(kept.manifest.location)}  {metrics}".rstrip()


def aligned(found: Sequence[Fact]) -> list[str]:
    return [f"  {line}" for line in columns(found)]
