"""What the training function calls."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any

from runward._core.group.messages import AskCheckpoints, Op
from runward._model.checkpoints import ValidationRequest
from runward._model.errors import UsageError
from runward._model.records import ROOT
from runward._store import files
from runward._store.checkpoints import views
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.code.pickling import dumps
from runward._store.folder import check_name, is_url
from runward._values.arguments import amount, instance, whole
from runward._values.metrics import freeze
from runward._values.unsupported import unsupported_members
from runward._worker.session import Session, current, is_worker
from runward._worker.staging import Upload
from runward.runs._result import ReportedCheckpoint, reported
from runward.train._config import ValidationTaskConfig
from runward.train._specs import limit

MAX_KWARGS_BYTES = 1024 * 1024

_is_debugging = False


class CheckpointUploadMode(Enum):
    """How a reported folder gets into the run."""

    ASYNC = "ASYNC"
    """It is taken over, and committed in the background."""
    SYNC = "SYNC"
    """It is copied, and committed before `report()` returns."""
    NO_UPLOAD = "NO_UPLOAD"
    """It is never copied. Write it in `get_context().get_staging_dir()`."""


class CheckpointConsistencyMode(Enum):
    """What `get_all_reported_checkpoints` waits for."""

    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    checkpoint_upload_fn: None = None,
    validation: bool | ValidationTaskConfig = False,
) -> None:
    """Record metrics, and perhaps a checkpoint. Every rank must call this equally often.

    Without a checkpoint it waits for nobody. With one, it waits until every rank has made this
    report and their files have been merged and committed. In a sweep, `"done": True` finishes the
    trial, and the call never returns.

    Args:
        metrics: Numbers, including numpy's and torch's, text, and lists and dicts of those.
        checkpoint: This rank's files. Any number of the ranks may have some.
        checkpoint_dir_name: The checkpoint's name in the run. If taken, it gets a number.
        checkpoint_upload_mode: See `CheckpointUploadMode`.
        delete_local_checkpoint_after_upload: Move the folder into the run, and don't copy it.
            True by default for ASYNC only.
        checkpoint_upload_fn: Not supported.
        validation: Have this report's checkpoint validated. Any rank may ask.
    """
    if _is_debugging and not is_worker():
        freeze(metrics)
        return
    session = current("report()")
    if session.state and session.state.is_repeat():
        return
    if type(metrics) is not dict and not isinstance(metrics, Mapping):
        raise UsageError(f"metrics must be a dict, not {type(metrics).__name__}")
    if checkpoint_upload_fn is not None:
        raise UsageError("checkpoint_upload_fn isn't supported: write the files with NO_UPLOAD")
    upload = None
    if checkpoint is not None:
        mode = CheckpointUploadMode(checkpoint_upload_mode)
        move = delete_local_checkpoint_after_upload
        path = instance("checkpoint", checkpoint, Checkpoint).path
        if is_url(path) and mode is not CheckpointUploadMode.NO_UPLOAD:
            path, move = checkpoint.to_directory(), True
        upload = Upload(
            path=path,
            name=checkpoint_dir_name and check_name("checkpoint_dir_name", checkpoint_dir_name),
            move=mode is CheckpointUploadMode.ASYNC if move is None else move,
            leave=mode is CheckpointUploadMode.NO_UPLOAD,
            in_background=mode is CheckpointUploadMode.ASYNC,
            state=session.state.own_files if session.state else None,
        )
    session.report(metrics, upload, validation_request(session, validation) if validation else None)
    end_if_done(session, metrics)


def allow_reports_outside_workers() -> None:
    """A script that has a `State` can be tried with plain `python`."""
    global _is_debugging
    _is_debugging = True


def end_if_done(session: Session, metrics: Mapping[str, Any]) -> None:
    if session.launch.run != ROOT and freeze({"done": metrics.get("done")}) == {"done": True}:
        session.end_trial()


def validation_request(
    session: Session, validation: bool | ValidationTaskConfig
) -> ValidationRequest:
    if session.launch.spec.validation is None:
        raise UsageError("to validate checkpoints, give the trainer a validation_config")
    if not isinstance(validation, ValidationTaskConfig):
        if not hasattr(validation, "__float__"):  # Such as numpy's bool, or `epoch % 2`.
            kind = type(validation).__name__
            raise UsageError(f"validation must be True or a ValidationTaskConfig, not {kind}")
        return ValidationRequest()
    kwargs = dumps(validation.fn_kwargs) if validation.fn_kwargs else None
    if len(kwargs or b"") > MAX_KWARGS_BYTES:
        raise UsageError("a report's fn_kwargs must fit in 1 MiB: put more in the checkpoint")
    return ValidationRequest(kwargs, limit(validation.timeout_s))


def get_checkpoint(*, rank: int | None = None) -> Checkpoint | None:
    """The latest checkpoint: at the start, the one to carry on from. None if there is none.

    Until the run has one, it is the `RunConfig`'s `start_from`. It has what this rank saved, and
    the files that only other ranks saved.

    Args:
        rank: Give what that rank saved instead. This is needed if the ranks saved different files
            under one name, and the number of workers has changed since.
    """
    session = current("get_checkpoint()")
    chosen = None if rank is None else whole("rank", rank, 0)
    session.note_read(location := session.latest())
    if not location and (start := session.launch.spec.start_from):
        return views.to_start(session.folder, start.code, session.rank, session.size, chosen)
    if not location:
        return None
    return views.to_resume(session.folder, location, session.rank, session.size, chosen)


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED,
    timeout_s: float | None = None,
) -> list[ReportedCheckpoint]:
    """The checkpoints that are kept, oldest first, each with `checkpoint`, `metrics`, `status`.

    Args:
        consistency_mode: VALIDATED also waits for pending validations.
        timeout_s: After this long, give them as they stand.
    """
    session = current("get_all_reported_checkpoints()")
    validated = CheckpointConsistencyMode(consistency_mode) is CheckpointConsistencyMode.VALIDATED
    wait_s = None if timeout_s in (None, -1) else amount("timeout_s", timeout_s, allow_zero=True)
    session.latest()  # This waits for the commits of this rank's reports.
    session.watch_for_read()
    answer = session.ask(AskCheckpoints(session.rank, validated, wait_s))
    own = partial(views.to_list, session.folder, rank=session.rank, workers=session.size)
    return [
        replace(reported(session.folder, kept), checkpoint=own(kept.manifest.location))
        for kept in answer.checkpoints
    ]


@dataclass(frozen=True)
class PreemptionInfo:
    """A warning that the workers are about to be stopped.

    Attributes:
        signal: The name of the signal that brought it.
        preempted_ranks: The ranks that got the signal.
        deadline_ms: When they will be stopped at the latest, in milliseconds since 1970.
    """

    signal: str
    preempted_ranks: list[int]
    deadline_ms: int


def get_preemption_info() -> PreemptionInfo | None:
    """Whether any rank has been warned. A collective: all ranks learn of it at the same step.

    Report a checkpoint, after which this gives None again. Then carry on or return: either way the
    workers are started again.
    """
    notice = current("get_preemption_info()").join(Op.PREEMPTION).preemption
    if notice is None:
        return None
    deadline_ms = int((time.time() + notice.left_s) * 1000)
    return PreemptionInfo(notice.signal, list(notice.ranks), deadline_ms)


@unsupported_members(
    get_metadata="pass it in train_loop_config",
    get_storage="use get_trial_dir() or get_staging_dir()",
    get_trial_resources="read OMP_NUM_THREADS and CUDA_VISIBLE_DEVICES",
)
class TrainContext:
    """The ranks, names and folders of this worker and its run."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def get_experiment_name(self) -> str:
        """The name of the run, or of a trial's sweep."""
        return self._session.folder.root.name

    def get_trial_name(self) -> str:
        """Such as "trial_00003". Outside a sweep, the run's name."""
        return self._session.folder.path.name

    def get_trial_id(self) -> str:
        """Such as "5f3a9c1e_trial_00003": unique across sweeps, and the same after a resume."""
        return f"{self._session.launch.spec.token}_{self.get_trial_name()}"

    def get_trial_dir(self) -> str:
        """The folder of this run or trial."""
        return str(files.make_folder(self._session.folder.path))

    def get_world_size(self) -> int:
        return self._session.size

    def get_world_rank(self) -> int:
        return self._session.rank

    def get_local_world_size(self) -> int:
        return self._session.launch.local_size

    def get_local_rank(self) -> int:
        return self._session.launch.local_rank

    def get_node_rank(self) -> int:
        return self._session.launch.node_rank

    def get_staging_dir(self) -> str:
        """This rank's own empty folder inside the run, for the next checkpoint.

        Reporting it makes it the checkpoint by a rename, so its files are written only once.
        Ranks that must see each other's files can all use rank 0's, if it is broadcast.
        """
        return str(files.make_folder(self._session.staging_folder()))


def get_context() -> TrainContext:
    return TrainContext(current("get_context()", or_child=True))
