"""Where a run stands, in plain words: its `detail`, and a sweep's tally."""

from collections import Counter
from collections.abc import Sequence

from runward._core.history import Histories, History
from runward._model.checkpoints import CheckpointStatus
from runward._model.exit_codes import Exit
from runward._model.jobs import Submission
from runward._model.spec import JobSpec, SweepSpec
from runward._model.states import State
from runward._values.words import counted, one_line


def detail(run: History, trials: Histories) -> str:
    if run.exit_code is not None:
        return run.exit_code.message
    parts = [_activity(run, trials)]
    if pending := len(run.pending):
        parts.append(f"{counted(pending, 'validation')} pending")
    if run.pause_wanted and run.outcome is None and run.state is not State.PAUSED:
        parts.append("pause requested")
    shown = ", ".join(parts)
    return f"{shown}; {run.waiting}" if run.waiting not in shown else shown


def _activity(run: History, trials: Histories) -> str:
    attempt, failed = run.open_attempt, run.last_failed
    if isinstance(run.spec, JobSpec):
        return "; ".join(filter(None, [_job_activity(run), run.reason]))
    if run.is_aborting:
        return "aborting, workers may save" if run.state is State.PREEMPTING else "aborting"
    if run.state in (State.PAUSED, State.RESCHEDULING):
        return run.reason
    if isinstance(run.spec, SweepSpec):
        return tally(run, trials)
    if run.outcome is not None:
        how = "done" if run.outcome.status == Exit.SUCCESS else "failed"
        return "stopping workers" if attempt else f"workers {how}"
    if run.state is State.PREEMPTING:
        return f"warned by {run.reason}, workers may save"
    if run.state is State.RESTARTING and failed and failed.failure:
        return f"restarting after {failed.failure.headline}"
    if run.state is State.RUNNING and attempt:
        return f"attempt {attempt.number}, {counted(len(attempt.workers), 'worker')}"
    return "starting workers" if attempt and not run.waiting else "waiting to start"


def _job_activity(run: History) -> str:
    attempt, failed = run.open_attempt, run.last_failed
    job = attempt.job if attempt else None
    if run.outcome is not None:
        if job and run.success:
            return f"job {job.id} succeeded, cancelling any duplicates"
        return f"cancelling job {job.id or ''}".strip() if job else "job ended, retrieving outputs"
    if failed and failed.failure and (failed is attempt or run.state is State.RESTARTING):
        return f"submitting it again: {failed.failure.headline}"
    if job is None or job.id is None:
        return "being submitted" if job and job.sent else "not yet submitted"
    return job_standing(job)


def job_standing(job: Submission) -> str:
    """'job 12 is waiting (Priority)', 'job 12 is running on n1, n2'."""
    where = f" on {one_line(', '.join(job.nodes), 60)}" if job.nodes else ""
    why = f" ({job.reason})" if job.reason else ""
    return f"job {job.id} is {job.phase}{where}{why}" if job.phase else f"submitted job {job.id}"


def tally(sweep: History, trials: Histories) -> str:
    """'10 trials: 6 finished, 1 errored, 2 running, 1 waiting'."""
    counts = Counter(_standing(trial) for trial in trials.values())
    assert isinstance(sweep.spec, SweepSpec)
    rest = "never started" if sweep.state is State.FINISHED else "waiting"
    counts[rest] += max(0, (sweep.spec.planned or 0) - len(trials))
    order = ("finished", "errored", "aborted", "running", "paused", "waiting", "never started")
    shown = ", ".join(f"{counts[word]} {word}" for word in order if counts[word])
    return f"{counted(counts.total(), 'trial')}: {shown}" if shown else "no trials yet"


def _standing(trial: History) -> str:
    if trial.is_terminal or trial.state is State.PAUSED:
        return trial.state.lower()
    return "running" if trial.open_attempt or trial.state is State.SHUTTING_DOWN else "waiting"


def count_validations(runs: Sequence[History]) -> Counter[CheckpointStatus]:
    counts = Counter(done.status for run in runs for done in run.validations)
    counts[CheckpointStatus.PENDING_VALIDATION] = sum(len(run.pending) for run in runs)
    return counts


def validation_tally(runs: Sequence[History]) -> str:
    counts = count_validations(runs)
    words = {
        CheckpointStatus.VALIDATED: "validated",
        CheckpointStatus.VALIDATION_FAILED: "failed",
        CheckpointStatus.VALIDATION_TIMEOUT: "timed out",
        CheckpointStatus.PENDING_VALIDATION: "pending",
    }
    text = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
    failed = [done.checkpoint for run in runs for done in run.validations if done.fault]
    if failed and len(runs) == 1:
        text += f" (see error.txt for {', '.join(failed[:3] + ['...'] * (len(failed) > 3))})"
    return text
