"""Distributed training, under the names of Ray Train. `docs/from-ray.md` lists the differences."""

from runward._core.checkpoints import CheckpointStatus as ReportedCheckpointStatus
from runward._store.checkpoint import Checkpoint
from runward.runs._result import Result, TrainingFailedError
from runward.train._callbacks import RunContext, UserCallback
from runward.train._config import (
    CheckpointConfig,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    ValidationConfig,
    ValidationTaskConfig,
)
from runward.train._tensorboard import TensorBoardCallback
from runward.train._trainer import DataParallelTrainer
from runward.train._worker import (
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    get_all_reported_checkpoints,
    get_checkpoint,
    get_context,
    get_preemption_info,
    report,
)

from . import collective as collective

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointConsistencyMode",
    "CheckpointUploadMode",
    "DataParallelTrainer",
    "FailureConfig",
    "ReportedCheckpointStatus",
    "Result",
    "RunConfig",
    "RunContext",
    "ScalingConfig",
    "TensorBoardCallback",
    "TrainingFailedError",
    "UserCallback",
    "ValidationConfig",
    "ValidationTaskConfig",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "get_preemption_info",
    "report",
]


def __getattr__(name: str) -> object:
    """`train.torch` works without an import of its own, and costs nothing until it is used."""
    if name != "torch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import runward.train.torch

    return runward.train.torch
