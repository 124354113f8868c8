"""Distributed training, under the names of Ray Train. See docs/reference/from-ray.md."""

import importlib

from runward._model.checkpoints import CheckpointStatus as ReportedCheckpointStatus
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._values.unsupported import unsupported_names
from runward.runs._result import Result, TrainingFailedError
from runward.train._config import (
    CheckpointConfig,
    FailureConfig,
    ScalingConfig,
    ValidationConfig,
    ValidationTaskConfig,
)
from runward.train._run_config import RunConfig, RunContext, UserCallback
from runward.train._tensorboard import TensorBoardCallback
from runward.train._trackers import MLflowCallback, WandbCallback
from runward.train._trainer import LOAD_DATA as _LOAD_DATA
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
    "MLflowCallback",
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
    "WandbCallback",
    "WorkerGroupError",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "get_preemption_info",
    "report",
]

WorkerGroupError = TrainingFailedError

_ONE_ERROR = "catch TrainingFailedError, and read its exit_code.name"
_NOT_EXPORTED = "such objects exist, but their type isn't exported: leave the annotation out"
_refuse = unsupported_names(
    __name__,
    get_dataset_shard=_LOAD_DATA,
    DataConfig=_LOAD_DATA,
    DatasetCheckpointConfig=_LOAD_DATA,
    TRAIN_DATASET_KEY=_LOAD_DATA,
    ControllerError=_ONE_ERROR,
    NCCLHangError=_ONE_ERROR,
    PreemptionError=_ONE_ERROR,
    PreemptionInfo=_NOT_EXPORTED,
    ReportedCheckpoint=_NOT_EXPORTED,
    TrainContext=_NOT_EXPORTED,
    ValidationFn="any function of a checkpoint will do: annotate it as a Callable",
    BackendConfig="use train.torch.TorchTrainer for a process group",
    LoggingConfig="call logging.basicConfig in the training function",
    SyncConfig="there is nothing to sync, as workers write to the run's folder",
    annotate="print it, or put it in the metrics of a report()",
)


def __getattr__(name: str) -> object:
    """`train.torch` works without an import of its own, and costs nothing until it is used."""
    if name not in ("torch", "lightning", "huggingface"):
        _refuse(name)
    return importlib.import_module(f"{__name__}.{name}")
