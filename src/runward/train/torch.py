"""Training with PyTorch. Importing this doesn't import torch, which only the workers need."""

from __future__ import annotations

import importlib.util
import os
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from runward._model.errors import UsageError
from runward._model.spec import Torch
from runward._values.arguments import amount, instance, one_of, optional, whole
from runward._values.unsupported import unsupported, unsupported_names
from runward._worker.session import current, is_worker
from runward.train._config import ScalingConfig, ValidationConfig
from runward.train._run_config import RunConfig
from runward.train._state.api import State
from runward.train._trainer import NOT_IN_TRAINERS, DataParallelTrainer

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader

__all__ = [
    "State",
    "TorchConfig",
    "TorchTrainer",
    "enable_reproducibility",
    "get_device",
    "prepare_data_loader",
    "prepare_model",
]

_AUTOCAST = "use torch.autocast and torch.amp.GradScaler"

if not TYPE_CHECKING:
    __getattr__ = unsupported_names(
        __name__,
        get_devices="use get_device(), or see CUDA_VISIBLE_DEVICES",
        accelerate=_AUTOCAST,
        prepare_optimizer=_AUTOCAST,
        backward=_AUTOCAST,
        TorchCheckpoint="torch.save into a folder, and use train.Checkpoint.from_directory",
    )


@unsupported(
    init_method="each attempt meets at a fresh MASTER_ADDR and MASTER_PORT, so leave it out"
)
@dataclass(frozen=True, kw_only=True)
class TorchConfig:
    """The process group's settings.

    Args:
        backend: By default "nccl" with GPUs, and "gloo" without.
        timeout_s: How long one of torch's collectives may take.
    """

    backend: str | None = None
    timeout_s: float = 1800

    def __post_init__(self) -> None:
        optional(instance, "backend", self.backend, str)
        amount("timeout_s", self.timeout_s)


@unsupported(**NOT_IN_TRAINERS)
class TorchTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose workers start with torch's process group formed."""

    def __init__(
        self,
        train_loop_per_worker: Callable[[], Any] | Callable[[dict[str, Any]], Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        validation_config: ValidationConfig | None = None,
    ) -> None:
        if importlib.util.find_spec("torch") is None:
            raise UsageError("TorchTrainer needs PyTorch: pip install torch")
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            scaling_config=scaling_config,
            run_config=run_config,
            validation_config=validation_config,
        )
        settings = instance("torch_config", torch_config or TorchConfig(), TorchConfig)
        self._torch = Torch(settings.backend, float(settings.timeout_s))


def get_device() -> torch.device:
    """The GPU of this worker or validation, or the CPU if it was given none.

    Outside a run, it is torch's current GPU if there is one.
    """
    import torch

    if not is_worker():
        return (
            torch.device("cuda", torch.cuda.current_device())
            if torch.cuda.is_available()
            else torch.device("cpu")
        )
    index = current("get_device()", or_validation=True).launch.device
    return torch.device("cpu") if index is None else torch.device("cuda", index)


def prepare_model(
    model: torch.nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: Literal["ddp", "fsdp"] | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> torch.nn.Module:
    """Move a model to this worker's device and, if there are several workers, wrap it."""
    import torch

    one_of("parallel_strategy", parallel_strategy, "ddp", "fsdp", None)
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    if move_to_device:
        model = model.to(device)
    if parallel_strategy is None or _is_alone("prepare_model()"):
        return model
    keywords = parallel_strategy_kwargs or {}
    if parallel_strategy == "fsdp":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, **({"device_id": device} | keywords))
    if device.type == "cuda":
        keywords = {"device_ids": [device], "output_device": device} | keywords
    return torch.nn.parallel.DistributedDataParallel(model, **keywords)


def prepare_data_loader(
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> Any:
    """Give each rank its share of the data, with batches on its device.

    Together the ranks see each item once an epoch. A loader that shuffles does so anew each epoch,
    from rank 0's seed. `auto_transfer` lets the copy to the GPU overlap with other work.
    """
    from torch.utils.data import IterableDataset

    from runward.train._loaders import indexed, streams, wrapper

    if not is_worker():
        _is_alone("prepare_data_loader()")
    elif add_dist_sampler:
        session = current("prepare_data_loader()")
        is_stream = isinstance(data_loader.dataset, IterableDataset)
        shard = streams.shard if is_stream else indexed.shard
        data_loader = shard(data_loader, session.rank, session.size)
    device = get_device()
    if move_to_device and device.type != "cpu":
        return wrapper.OnDevice(data_loader, device, auto_transfer)
    return data_loader


def enable_reproducibility(seed: int = 0) -> None:
    """Seed Python, numpy and torch, and have torch use only deterministic algorithms.

    Loaders' workers take their seeds from torch's. Call it before CUDA is first used.
    """
    import torch

    seed = whole("seed", seed, 0, 2**32 - 1)
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):  # torch has imported it, if it is installed.
        numpy.random.seed(seed)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only so.


def _is_alone(caller: str) -> bool:
    """Plain `python` counts as one worker. A group that runward has not started is refused."""
    if not is_worker() and os.environ.get("WORLD_SIZE", "1") == "1":
        return True
    return current(caller).size == 1
