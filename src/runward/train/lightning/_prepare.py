"""Fitting a Lightning `Trainer` to the worker that it runs in."""

from typing import Any, TypeVar

from runward._model.errors import UsageError
from runward._worker.session import current
from runward.train._frameworks import resuming
from runward.train.lightning._package import pl
from runward.train.lightning._plugins import LightningEnvironment, OnAssignedDevice
from runward.train.torch import get_device

Trainer = TypeVar("Trainer")

CHECKPOINT_NAME = "checkpoint.ckpt"


def prepare_trainer(trainer: Trainer) -> Trainer:
    """Check that the workers will train as one group, and return the same `Trainer`.

    Its `fit()` then goes on from the run's checkpoint, unless it is given a `ckpt_path`. It leaves
    signals to runward, and draws no progress bar.
    """
    if not isinstance(trainer, pl.Trainer):
        raise UsageError(
            f"prepare_trainer() takes a {pl.__name__}.Trainer, not a {type(trainer).__module__}."
            f"{type(trainer).__name__}. Import only one of lightning and pytorch_lightning, and "
            "do so before runward.train.lightning"
        )
    join_group(trainer, "prepare_trainer()")
    if bar := trainer.progress_bar_callback:
        bar.disable()
    trainer.fit = resuming(trainer.fit, "ckpt_path", CHECKPOINT_NAME, lambda: trainer.callbacks)
    return trainer


def join_group(trainer: Any, caller: str) -> None:
    size, strategy = current(caller).size, trainer.strategy
    if (size > 1 or trainer.world_size > 1) and not _covers_group(strategy, size):
        raise UsageError(
            "this Trainer would not train as one group with the run's workers: give it "
            "strategy=DDPStrategy() and plugins=[LightningEnvironment()], both from "
            "runward.train.lightning"
        )
    on_cpu = isinstance(trainer.accelerator, pl.accelerators.CPUAccelerator)
    if isinstance(strategy, OnAssignedDevice) and on_cpu != (get_device().type == "cpu"):
        raise UsageError(
            f"this worker's device is {get_device()}, but the Trainer has a "
            f"{type(trainer.accelerator).__name__}: give it accelerator={get_device().type!r}, "
            "or change use_gpu in the ScalingConfig"
        )
    # Lightning's handler of SIGTERM would end training before the callback has saved.
    trainer._signal_connector.register_signal_handlers = _leave_signals_alone


def _covers_group(strategy: Any, size: int) -> bool:
    return (
        isinstance(getattr(strategy, "cluster_environment", None), LightningEnvironment)
        and getattr(strategy, "_start_method", "popen") == "popen"
        and strategy.distributed_sampler_kwargs["num_replicas"] == size
    )


def _leave_signals_alone() -> None:
    pass
