"""Aborting, pausing and resuming a run for a person on another machine."""

from contextlib import suppress

from runward._controller import main
from runward._model.errors import RunBusyError, RunEndedError
from runward._model.reasons import Why, is_for
from runward._model.spec import TrainSpec
from runward._protocol import remote as p
from runward._server.reading import folder_of
from runward._store.folder import Folder, is_run
from runward._store.intent import Intent
from runward._store.logs import logs_of
from runward._store.snapshot import Snapshot
from runward.runs import _steering


def steer(request: p.Steer) -> object:
    folder = folder_of(request.name)
    match request.verb:
        case "abort":
            _steering.abort(folder)
        case "pause":
            return _steering.pause(folder)
        case "resize":
            _steering.resize(folder, request.size)
        case "stacks":
            return _steering.stacks(folder)
        case "carry on":
            with suppress(RunBusyError, RunEndedError):
                main.detach(Intent(str(folder.root), carries_on=True))
        case verb:
            started, training = starting(folder), Snapshot.read(folder).tree.root.spec.training
            hands_over = training is not None and may_hand_over(folder, training)
            failed = verb == "resume failed"
            if _steering.resume(folder, detach=True, failed=failed, hands_over=hands_over):
                return started
    return None


def may_hand_over(earlier: Folder | None, training: TrainSpec) -> bool:
    """If jobs can't carry the run on, its controller had better stay on the login node."""
    if training.backend["type"] != "batch" or not training.backend.get("controllers_in_jobs", True):
        return False
    has_run = earlier is not None and is_run(earlier.root)
    warnings = Snapshot.read(earlier).tree.root.warnings if earlier and has_run else []
    return not any(is_for(each, Why.NO_SUBMITS) for each in warnings)


def starting(folder: Folder, *, is_fresh: bool = False) -> p.Started:
    """Where the run's journal and its logs end, before it gets another controller."""
    if is_fresh or not is_run(folder.root):
        return p.Started(1, {})
    snapshot = Snapshot.read(folder)
    logs = (log for run in snapshot.tree for log in logs_of(folder.of(run)))
    sizes = {str(log.relative_to(folder.root)): log.stat().st_size for log in logs}
    return p.Started(snapshot.journal.segments + 1, sizes)
