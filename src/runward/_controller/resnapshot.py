"""When `resume` takes a new snapshot: for a local script that has failed, and may be fixed."""

from msgspec.structs import replace

from runward._model.exit_codes import Exit
from runward._model.faults import Kind
from runward._model.spec import Script, TrainSpec
from runward._model.states import State
from runward._store.code import contents
from runward._store.code.pickles import Code
from runward._store.code.source import Source
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot


def with_fix(intent: Intent) -> tuple[Intent, list[Code]]:
    """Add a new snapshot to the intent, if it resumes a local script that needs a fix."""
    if intent.spec or intent.abort:
        return intent, []
    run = Snapshot.read(intent.folder).run
    spec, cause = run.spec, run.fatal.cause if run.fatal else None
    if not (isinstance(spec, TrainSpec) and spec.is_local):
        return intent, []
    if not (isinstance(spec.task, Script) and spec.origin.source and run.state is State.ERRORED):
        return intent, []
    if cause and (cause.kind is Kind.PREEMPTED or cause.exit is Exit.STORAGE_FULL):
        return intent, []
    source = Source(spec.origin, spec.task.argv)
    now = contents.of_files(contents.files_in(spec.experiment), spec.origin.cwd)
    origin = replace(spec.origin, source=source.name)
    spec = replace(spec, origin=origin, experiment=spec.experiment | now)
    spec = contents.with_inputs(spec, intent.folder) if spec.experiment else spec
    return replace(intent, spec=spec, is_resume=True), [source]
