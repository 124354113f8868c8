"""When `resume` takes edited code: a local script's fix, or a map's script that is not Python."""

from msgspec.structs import replace

from runward._core.events import RetryRequested
from runward._core.history import History
from runward._core.opening import retried
from runward._model.exit_codes import Exit
from runward._model.faults import Kind
from runward._model.spec import Script, WithWorkers
from runward._model.states import State
from runward._store.code import contents
from runward._store.code.pickles import Code
from runward._store.code.source import Source
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot
from runward._values.configs import texts_in


def with_fix(intent: Intent) -> tuple[Intent, list[Code]]:
    """Put the edited code into an intent to resume, with a new snapshot if that takes one."""
    if intent.spec or intent.abort or intent.carries_on:
        return intent, []
    snapshot = Snapshot.read(intent.folder)
    root, spec = snapshot.run.spec, snapshot.run.spec.training
    if not (spec and isinstance(spec.task, Script)):
        return intent, []
    again = retried(snapshot.trials, RetryRequested(intent.errored == "resume", intent.only))
    runs = [snapshot.trials[name] for name in again] if snapshot.trials else [snapshot.run]
    code: list[Code] = []
    if spec.is_local and spec.origin.source and any(map(_needs_fix, runs)):
        configs = [trial.spec.config for trial in snapshot.trials.values()]
        source = Source(spec.origin, dict.fromkeys(texts_in([*spec.task.argv, configs])))
        code.append(source)
        origin = replace(spec.origin, source=source.name)
        spec = replace(spec, origin=origin, experiment=contents.with_files_now(spec))
        spec = contents.with_inputs(spec, intent.folder) if spec.experiment else spec
    elif spec.tasks and snapshot.run.state is not State.FINISHED and contents.edited_program(spec):
        spec = replace(spec, experiment=contents.with_programs_now(spec))
    else:
        return intent, []
    assert isinstance(root, WithWorkers)
    return replace(intent, spec=root.with_training(spec), is_resume=True), code


def _needs_fix(run: History) -> bool:
    cause = run.fatal.cause if run.fatal else None
    is_blameless = cause and (cause.kind is Kind.PREEMPTED or cause.exit is Exit.STORAGE_FULL)
    return run.state is State.ERRORED and not is_blameless
