"""What the helpers for Lightning and for Transformers share."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from runward._model.errors import UsageError
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._values.unsupported import unsupported_names
from runward._worker.session import current
from runward.train._config import ValidationTaskConfig
from runward.train._worker import get_checkpoint, get_context, get_preemption_info
from runward.train.collective import barrier

T = TypeVar("T")

_TRAINING = "runward_training"
"""In a checkpoint's metadata, the number of trainings that its worker had begun before that one."""

_trainings = 0


def without_ray_names(module: str, names: Sequence[str], **lacking: str) -> Callable[[str], object]:
    """A module's `__getattr__`, which says what has become of Ray's names."""
    renamed = {f"Ray{name}": f"it is called {name} here" for name in names}
    return unsupported_names(
        module, **renamed, **lacking, **{f"Ray{k}": v for k, v in lacking.items()}
    )


def checked_validation(validation: object) -> bool | ValidationTaskConfig:
    if not isinstance(validation, bool | ValidationTaskConfig):
        kind = type(validation).__name__
        raise UsageError(f"validation must be True, False or a ValidationTaskConfig, not {kind}")
    return validation


def check_start(step: int, validation: bool | ValidationTaskConfig, how_to_resume: str) -> None:
    """Say now what would otherwise show only at the first checkpoint, or never."""
    global _trainings
    launch = current("TrainReportCallback").launch
    if len(launch.spec.sizes) > 1:
        raise UsageError(
            "this trainer counts its steps, its schedules and its place in the data by the number "
            "of workers, so a resize would change what it trains. Give the run a fixed size, or "
            "write the loop with State.steps()"
        )
    if validation and launch.spec.validation is None:
        raise UsageError("to validate checkpoints, give the TorchTrainer a validation_config")
    if launch.checkpoint and launch.rank == 0 and step == 0 and not _trainings:
        print(
            f"runward: training starts from step 0, though the run has {launch.checkpoint.name}. "
            f"To carry on from train.get_checkpoint(), use {how_to_resume}",
            file=sys.stderr,
        )
    _trainings += 1


class Reporting:
    """Marks each framework's `TrainReportCallback`."""


def resuming(
    train: Callable[..., T], argument: str, name: str, callbacks: Callable[[], list[Any]]
) -> Callable[..., T]:
    """Make a trainer's method take the run's checkpoint for an `argument` that is left out.

    It does so only if a `TrainReportCallback` is among its callbacks, to say whose a checkpoint is.
    """

    @wraps(train)
    def resumed(*arguments: Any, **keywords: Any) -> T:
        call = inspect.signature(train).bind(*arguments, **keywords)
        is_reported = any(isinstance(each, Reporting) for each in callbacks())
        if call.arguments.get(argument) is not None or not is_reported:
            return train(*arguments, **keywords)
        with _to_resume(name) as path:
            call.arguments |= {argument: path} if path else {}
            return train(*call.args, **call.kwargs)

    return resumed


@contextmanager
def _to_resume(name: str) -> Iterator[str | None]:
    """The framework's file or folder in the run's checkpoint, if the next training had made it.

    A function may train several models in turn, and none must get another's.
    """
    session = current("prepare_trainer()")
    location = session.latest()
    made_by = location and Checkpoint(session.folder.locate(location)).get_metadata().get(
        _TRAINING, 0
    )
    if not (made_by in (None, _trainings) and (checkpoint := get_checkpoint())):
        yield None
        return
    with checkpoint.as_directory() as folder:
        yield str(path) if (path := Path(folder, name)).exists() else None


def of_this_training(folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(folder)
    if _trainings > 1:
        checkpoint.update_metadata({_TRAINING: _trainings - 1})
    return checkpoint


def settle_ddp(model: Any) -> None:
    """Without this, a run on three ranks or more drifts from an unbroken one once it is resumed."""
    from runward.train._state.ddp import Replicas, settle_buckets

    for ddp in Replicas(list(model.parameters())).wrappers:
        if not ddp.static_graph:
            settle_buckets(ddp)


class PreemptionWatch:
    """Tells a framework's callback when a warning of preemption calls for a checkpoint."""

    def __init__(self) -> None:
        self._warned = False

    def is_newly_warned(self) -> bool:
        """True once, and at the same call on every rank."""
        if self._warned:
            return False
        self._warned = get_preemption_info() is not None
        return self._warned


def is_carrier(folder: Path) -> bool:
    """Wait until all ranks have written to `folder`, and tell whether this one is to report it.

    Nodes may share the folder, or each have their own under that path. Either way every file
    gets one carrier: that of the first node which sees it.
    """
    context = get_context()
    barrier()
    leads = context.get_local_rank() == 0 and folder.is_dir()
    if context.get_local_world_size() == context.get_world_size():
        return leads
    *earlier, own = (folder / f".runward-node-{n}" for n in range(context.get_node_rank() + 1))
    if leads:
        own.touch()
    barrier()
    is_first = leads and not any(mark.exists() for mark in earlier)
    barrier()
    if leads:
        own.unlink()
    barrier()
    return is_first
