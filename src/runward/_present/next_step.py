"""What a person should do next about a run that has stopped short."""

import math
import shlex

from runward._core.history import History
from runward._model.exit_codes import Exit
from runward._model.faults import CRASHES, Fault, Kind
from runward._model.reasons import Reason
from runward._model.records import ROOT
from runward._model.retry import Verdict
from runward._model.spec import JobSpec, SweepSpec, TrainSpec
from runward._model.states import UNATTENDED, State
from runward._present import failures, job_failures
from runward._present.trial_failures import failure_groups
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot

_OUTSIDE_THE_RUN = (Exit.STORAGE_FULL, Exit.CANCELLED)
_MAY_BE_IN_THE_CONFIG = (Exit.OUT_OF_MEMORY, Exit.OUT_OF_WALLTIME)
_MAY_BE_IN_THE_SETTINGS = (
    *_MAY_BE_IN_THE_CONFIG,
    Exit.SETUP_FAILED,
    Exit.LAUNCH_FAILED,
    Exit.STORAGE_UNUSABLE,
    Exit.WORKER_HUNG,
)


def next_step(snapshot: Snapshot) -> str:
    """Empty if there is nothing to do."""
    run, root = snapshot.run, snapshot.folder.of(ROOT)
    resume, owner = f"runward resume {root.handle}", snapshot.tree.root
    if (
        run.awaits_runs
        and isinstance(run.reason, Reason)
        and (name := run.reason.facts.get("name"))
    ):
        return f"Once {name} has been resumed and has finished, this run goes on."
    if snapshot.status == State.PAUSED and run.is_between_turns:
        return resume if owner.state is State.PAUSED else ""
    if snapshot.status in (UNATTENDED, State.PAUSED, State.ABORTED):
        return resume
    if (outcome := run.final_outcome) and outcome.status == Exit.OUTPUT_MISSING:
        return f"To look for it again, without running the job again: {resume}"
    if outcome and outcome.status == Exit.TASKS_FAILED:
        return _for_tasks(root, run, resume)
    groups = failure_groups(snapshot.trials)
    if (failure := run.fatal or (groups[0].failure if groups else None)) is None:
        if run is owner and run.is_terminal and run.failed_checkpoints:
            redone = "Training continues from the last checkpoint, and those that failed are redone"
            return f"Fix the validation, then {anew(root, owner)}. {redone}."
        return ""
    cause = failure.cause
    if isinstance(owner.spec, JobSpec):
        return job_failures.next_step(cause, resume, has_run=owner.job_may_have_run)
    if step := _for_script(root, run, cause):
        return step
    changes = snapshot.tree.has_results and cause.exit in _MAY_BE_IN_THE_CONFIG
    again = resume if resume_sees_fix(owner, cause) else anew(root, owner, changes=changes)
    if isinstance(owner.spec, SweepSpec):
        if not cause.is_external and _rereads_script(owner.spec.trial, cause):
            again = f"{resume} --failed"
        is_spent = owner.attended_s >= (owner.spec.time_budget_s or math.inf)
        again = anew(root, owner, changes=changes) if is_spent else again
        redone = "Errored trials are redone" + (", given a larger time_budget_s" * is_spent)
        return f"{failures.remedy(cause)}, then {again}. {redone}."
    latest = snapshot.present().latest if run.reads_checkpoints else None
    start = f" It continues from {latest.name}." if latest else ""
    return f"{failures.remedy(cause)}, then {again}.{start}"


def _for_tasks(folder: Folder, run: History, resume: str) -> str:
    """`resume` takes a new snapshot only of a local command."""
    spec = run.spec.training
    assert spec is not None
    if spec.command and (spec.is_local or not spec.origin.source):
        return f"To run the tasks that are not done, after any fix: {resume}"
    return f"To run the tasks that are not done: {resume}. With a fix, {anew(folder, run)}."


def _for_script(folder: Folder, run: History, cause: Fault) -> str:
    """For a script that did nothing wrong, and was only not restarted."""
    decision = run.last_failed.decision if run.last_failed else None
    if not (isinstance(run.spec, TrainSpec) and run.spec.is_script and decision):
        return ""
    is_out_of_time = cause.exit is Exit.OUT_OF_WALLTIME
    restarts = f"--max-restarts {-1 if is_out_of_time else 3}"
    if decision.verdict is Verdict.CANNOT_RESUME:
        return (
            f"If the script finds its own checkpoint: runward resume {folder.handle} (with "
            f"{restarts}, runward would have restarted it). If it needs an argument for that, add "
            f"it and {anew(folder, run, changes=bool(run.checkpoints))}."
        )
    if decision.verdict is Verdict.OUT_OF_FAILURES and is_out_of_time:
        return f"To go on past any number of time limits, {anew(folder, run)} {restarts}."
    return ""


def anew(folder: Folder, run: History, *, changes: bool = False) -> str:
    """How to carry a run on with other code or settings or, with `changes`, another config."""
    way, name = (
        run.spec.training.starter if run.spec.training else "python",
        shlex.quote(folder.name),
    )
    if way == "hydra":
        options = f"hydra.launcher.name={name}" + " hydra.launcher.allow_changes=true" * changes
        return f"repeat the command with {options}"
    if way == "Map":
        return f"run the Map again with name={folder.name!r}{', allow_changes=True' * changes}"
    if way != "python":
        return (
            f"repeat the `runward {way}` command with --name {name}" + " --allow-change" * changes
        )
    return f"fit() again with RunConfig(name={folder.name!r}{', allow_changes=True' * changes})"


def resume_sees_fix(run: History, fault: Fault) -> bool:
    """`resume` keeps the stored settings and pickles, and redoes only blameless trials."""
    spec = run.spec
    if fault.exit in _MAY_BE_IN_THE_SETTINGS:
        return False
    if not isinstance(spec, TrainSpec):
        return fault.is_external and fault.kind is not Kind.REFUSED
    is_bug = fault.kind is Kind.USER or fault.signal in CRASHES
    if not (is_bug or fault.kind is Kind.REFUSED) or fault.exit in _OUTSIDE_THE_RUN:
        return True
    return _rereads_script(spec, fault)


def _rereads_script(spec: TrainSpec, fault: Fault) -> bool:
    is_bug = fault.kind is Kind.USER or fault.signal in CRASHES
    is_in_script = is_bug and fault.exit not in (*_MAY_BE_IN_THE_SETTINGS, Exit.METRIC_MISSING)
    return is_in_script and spec.is_script and (spec.origin.source is None or spec.is_local)
