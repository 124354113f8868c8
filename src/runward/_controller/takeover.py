"""Becoming a run's controller: for a new run, for new code, to resume, or only to abort."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from runward._controller.capacity import check_fits
from runward._controller.url_claim import claim_for, keeping_url
from runward._core.experiment import SEED
from runward._core.history import (
    Histories,
    is_blameless,
    live_jobs,
    may_have_run,
    opening,
    opening_changed,
    revalidating,
    trials_of,
)
from runward._model.errors import RunEndedError, RunwardError, UsageError
from runward._model.exit_codes import Exit
from runward._model.records import ROOT, Entry, Noted, Opened
from runward._model.spec import (
    BatchSpec,
    Function,
    JobSpec,
    RootSpec,
    SweepSpec,
    TrainSpec,
    training_of,
)
from runward._model.states import State
from runward._os.processes import kill_marked
from runward._present.changes import changes_of, check_changes, warnings
from runward._store import files
from runward._store.code.pickles import Code, python_version
from runward._store.code.source import holds_only_copies
from runward._store.folder import Folder, is_run
from runward._store.intent import Intent
from runward._store.journal.lease import Lease, read_when_vacant
from runward._store.journal.segments import read_journal


@contextmanager
def saving(intent: Intent, code: Sequence[Code]) -> Iterator[Intent]:
    """Save a spec's code files, and take them back if the run is not won."""
    folder = intent.folder
    if isinstance(intent.spec, TrainSpec | SweepSpec):
        _check_runnable(training_of(intent.spec))
    if not is_run(folder.path):
        _check_vacant(folder)
    elif intent.fresh:
        intent = replace(intent, moved_to=_move_aside(intent))
    elif intent.spec:  # Asked again under the lease. A refusal here has touched nothing.
        check_changes(intent, read_journal(folder.journal).histories)
    try:
        for item in code:
            item.save(folder)
        yield intent
    except (OSError, RunwardError) as error:
        for item in code if folder.code.is_dir() else ():
            _remove(folder.code / item.name)
        with suppress(OSError):  # Only if they are empty.
            folder.code.rmdir()
            folder.root.rmdir()
        if isinstance(error, OSError):
            raise RunwardError(f"can't write the run's folder {folder.path}: {error}") from None
        raise


def _move_aside(intent: Intent) -> str:
    """Give the run that has the name a numbered one, and return that."""
    folder = intent.folder
    journal = read_when_vacant(folder)
    run = journal.histories[ROOT]
    if live_jobs(journal.histories) or (isinstance(run.spec, JobSpec) and not run.is_terminal):
        raise UsageError(
            f"{folder.name} may still have a batch job, which writes to its folder. "
            f"First end that with: runward abort {folder.handle}"
        )
    if journal.holder and journal.holder.is_local:
        kill_marked(journal.holder.token)
    names = (folder.root.with_name(f"{folder.name}.{number}") for number in itertools.count(1))
    aside = next(path for path in names if not os.path.lexists(path))
    try:
        folder.root.rename(aside)
    except OSError as error:
        raise RunwardError(f"can't move {folder.path} aside: {error}") from None
    return aside.name


def _remove(path: Path) -> None:
    files.remove_tree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _check_vacant(folder: Folder) -> None:
    """Files of a person's own in these places would be taken for debris."""
    for path in (folder.checkpoints, folder.manifests, folder.staging, folder.outputs):
        if path.exists() and not is_run(folder.path):
            raise UsageError(
                f"{folder.path} is no run, but already has {path.name!r} in it: choose another name"
            )


def take_over(intent: Intent) -> Lease:
    folder = intent.folder
    journal = read_when_vacant(folder)
    intent = keeping_url(intent, journal.histories)
    spec = _spec_for(intent, journal.histories)
    check_changes(intent, journal.histories)
    spec = (claim := claim_for(intent, spec, journal.histories)).spec
    if not (intent.spec or intent.abort or isinstance(spec, JobSpec)):
        _check_runnable(training_of(spec))
    if journal.holder and journal.holder.is_local:
        kill_marked(journal.holder.token)  # First, since the next to come will know only of us.
    now = time.time()
    openings = _openings(intent, spec, journal.histories)
    if intent.spec:
        openings = revalidating(openings, journal.histories)
    entries = [Entry(run, now, opened) for run, opened in openings]
    entries += [Entry(ROOT, now, Noted(text)) for text in warnings(intent, spec, journal.histories)]
    lease = Lease(folder, journal, entries)
    claim.make()
    in_use = _code_files(spec)
    for name in files.names_in(folder.code) if not live_jobs(lease.histories) else ():
        if name not in in_use and (
            name.endswith(".pickle") or holds_only_copies(folder.code / name)
        ):
            _remove(folder.code / name)
    return lease


def _spec_for(intent: Intent, histories: Histories) -> RootSpec:
    old, new = histories[ROOT].spec if histories else None, intent.spec
    if new is None:
        assert isinstance(old, RootSpec)
        if intent.source and isinstance(old, TrainSpec):
            return replace(old, origin=replace(old.origin, source=intent.source))
        return old
    if old is not None and type(old) is not type(new):
        what = {SweepSpec: "a sweep", JobSpec: "a batch job"}.get(type(old), "a training run")
        where = " in the Tuner's own run_config" if isinstance(new, SweepSpec) else ""
        raise UsageError(f"{intent.folder.path} exists and is {what}: choose another name{where}")
    if isinstance(old, JobSpec):
        job = histories[ROOT]
        if job.is_terminal and (job.state is not State.ERRORED or may_have_run(job)):
            raise _name_is_spent(intent.folder, job.state)
        return new if job.is_terminal else old
    if isinstance(new, JobSpec):
        return new
    if old is not None:
        _check_can_change(intent.folder, training_of(old), training_of(new), histories)
    token = training_of(old).token if old else os.urandom(4).hex()
    if isinstance(new, TrainSpec):
        return replace(new, token=token)
    seed = old.seed if isinstance(old, SweepSpec) else new.seed
    seed = int(new.trial.experiment.get(SEED, seed))
    return replace(new, trial=replace(new.trial, token=token), seed=seed)


def _check_can_change(folder: Folder, old: TrainSpec, new: TrainSpec, histories: Histories) -> None:
    if live_jobs(histories) and not isinstance(new.backend, BatchSpec):
        raise UsageError(
            f"{folder.name} may still have a batch job. Before changing its backend, end that "
            f"with: runward abort {folder.handle}"
        )
    has_kept = live_jobs(histories) or any(run.checkpoints for run in histories.values())
    if old.storage_url != new.storage_url and has_kept:
        where = old.storage_url or folder.path
        raise UsageError(f"{folder.name} keeps its checkpoints in {where}: choose another name")


def _name_is_spent(folder: Folder, state: State) -> UsageError:
    resume = f"`runward resume {folder.handle}`"
    advice = f"{resume} submits it again as it was"
    if state is State.FINISHED:
        advice = f"It won't be run twice, even by {resume}"
    return UsageError(
        f"the job {folder.name} has already ended {state}. {advice}. A new job needs a new name"
    )


def _check_runnable(spec: TrainSpec) -> None:
    origin = spec.origin
    if isinstance(spec.task, Function) and origin.python != python_version():
        raise RunwardError(
            f"the run's code was pickled by Python {origin.python}, and this is "
            f"{python_version()}. Resume it with {origin.executable} -m runward, "
            "or call fit() again."
        )
    if not Path(origin.cwd).is_dir():
        raise RunwardError(f"the run's working directory, {origin.cwd}, is gone: make it again")
    check_fits("the run", spec.resources, spec.backend)
    if spec.validation:
        check_fits("a validation", spec.validation.resources, spec.backend)


def _openings(intent: Intent, spec: RootSpec, histories: Histories) -> Iterator[tuple[str, Opened]]:
    new_code, root = intent.spec is not None, histories.get(ROOT)
    # The run may have ended between a person's look at it and now.
    has_finished = root and root.state is State.FINISHED
    is_done = has_finished and not any(map(is_blameless, trials_of(histories).values()))
    ending_stands = intent.abort or intent.unless_ended
    if root and not new_code and (is_done or (ending_stands and root.is_terminal)):
        raise RunEndedError(f"{intent.folder.name} is already {root.state}")
    is_changed = bool(changes_of(intent, histories))
    if root is not None and intent.abort:
        yield ROOT, Opened(spec, root.spent, Exit.ABORTED.because(intent.abort))
    elif root is not None and is_changed:
        yield ROOT, opening_changed(root, spec)
    else:
        yield ROOT, opening(root, spec, new_code=new_code)
    for name, job in live_jobs(histories).items():
        yield name, opening(job, job.spec)
    for name, trial in () if intent.abort else trials_of(histories).items():
        own, has_errored = intent.trials.get(name, trial.spec), trial.state is State.ERRORED
        if has_errored and intent.errored == "restart":
            yield name, Opened(own, from_scratch=True)
        elif is_blameless(trial) or (has_errored and intent.errored == "resume"):
            yield name, opening_changed(trial, own) if is_changed else Opened(own)
        elif is_changed and not has_errored and trial.success is None:
            yield name, opening_changed(trial, own)
        elif trial.state not in (State.ERRORED, State.FINISHED):
            yield name, opening(trial, trial.spec, new_code=new_code)


def _code_files(spec: RootSpec) -> set[str | None]:
    if isinstance(spec, JobSpec):
        return set()
    training = training_of(spec)
    return {
        spec.code if isinstance(spec, SweepSpec) else None,
        training.task.code if isinstance(training.task, Function) else None,
        training.validation.code if training.validation else None,
        training.origin.source,
        training.retry_code,
        training.stop_code,
        training.callbacks_code,
    }
