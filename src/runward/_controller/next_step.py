"""What a person should do next about a run that has stopped short."""

import math
import shlex

from runward._core.exit_codes import Exit
from runward._core.faults import Fault, Kind
from runward._core.history import History, may_have_run
from runward._core.records import ROOT
from runward._core.spec import JobSpec, LocalSpec, SweepSpec, TrainSpec
from runward._core.states import UNATTENDED, State
from runward._failures import job, render
from runward._failures.sweep import failure_groups
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot

_OUTSIDE_THE_RUN = (Exit.STORAGE_FULL, Exit.CANCELLED)
_MAY_BE_IN_THE_SETTINGS = (
    Exit.SETUP_FAILED,
    Exit.LAUNCH_FAILED,
    Exit.OUT_OF_WALLTIME,
    Exit.STORAGE_UNUSABLE,
    Exit.WORKER_HUNG,
)


def next_step(snapshot: Snapshot) -> str:
    """Empty if there is nothing to do."""
    run, root = snapshot.run, snapshot.folder.of(ROOT)
    resume, owner = f"runward resume {root.handle}", snapshot.journal.histories[ROOT]
    if snapshot.status in (UNATTENDED, State.PAUSED, State.ABORTED):
        return resume
    groups = failure_groups(snapshot.trials)
    if (failure := run.fatal or (groups[0].failure if groups else None)) is None:
        if run is owner and run.is_terminal and run.failed_checkpoints:
            redone = "Training continues from the last checkpoint, and those that failed are redone"
            return f"Fix the validation, then {anew(root, owner)}. {redone}."
        return ""
    if isinstance(owner.spec, JobSpec):
        return job.next_step(failure.cause, resume, has_run=may_have_run(owner))
    again = resume if resume_sees_fix(owner, failure.cause) else anew(root, owner)
    if isinstance(owner.spec, SweepSpec):
        is_spent = owner.attended_s >= (owner.spec.time_budget_s or math.inf)
        redone = "Errored trials are redone" + (", given a larger time_budget_s" * is_spent)
        return f"{render.remedy(failure.cause)}, then {again}. {redone}."
    start = f" It continues from {run.latest.name}." if run.latest else ""
    return f"{render.remedy(failure.cause)}, then {again}.{start}"


def anew(folder: Folder, run: History) -> str:
    """How to carry a run on with other code or settings."""
    if isinstance(run.spec, TrainSpec) and run.spec.is_script:
        return f"repeat the `runward run` command with --name {shlex.quote(folder.name)}"
    return f"fit() again with RunConfig(name={folder.name!r})"


def resume_sees_fix(run: History, fault: Fault) -> bool:
    """`resume` keeps the stored settings and pickles, and leaves a sweep's errored trials be."""
    spec = run.spec
    if not isinstance(spec, TrainSpec) or fault.exit in _MAY_BE_IN_THE_SETTINGS:
        return False
    if fault.kind not in (Kind.USER, Kind.REFUSED) or fault.exit in _OUTSIDE_THE_RUN:
        return True
    is_read_anew = spec.origin.source is None or isinstance(spec.backend, LocalSpec)
    return fault.kind is Kind.USER and spec.is_script and is_read_anew
