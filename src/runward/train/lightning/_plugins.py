"""Telling Lightning of the ranks and devices that runward has assigned."""

import torch

from runward.train._worker import get_context
from runward.train.lightning._package import environments, pl
from runward.train.torch import get_device


class LightningEnvironment(environments.LightningEnvironment):
    """Gives Lightning the workers' ranks, so that it starts no processes and ignores Slurm."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return get_context().get_world_size()

    def global_rank(self) -> int:
        return get_context().get_world_rank()

    def local_rank(self) -> int:
        return get_context().get_local_rank()

    def node_rank(self) -> int:
        return get_context().get_node_rank()

    def set_world_size(self, size: int) -> None:
        """Lightning's guess, from `devices` and `num_nodes`, is ignored."""

    def set_global_rank(self, rank: int) -> None:
        """Lightning's guess, from `devices` and `num_nodes`, is ignored."""

    def teardown(self) -> None:
        """WORLD_SIZE stays set, for whatever the worker does next."""


class OnAssignedDevice:
    """Makes a strategy follow the `ScalingConfig`, whatever `devices` and `num_nodes` are."""

    @property
    def root_device(self) -> torch.device:
        return get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        context = get_context()
        return {"num_replicas": context.get_world_size(), "rank": context.get_world_rank()}


class DDPStrategy(OnAssignedDevice, pl.strategies.DDPStrategy):
    """Lightning's `DDPStrategy`. The backend and the timeout are those of the `TorchConfig`."""


class FSDPStrategy(OnAssignedDevice, pl.strategies.FSDPStrategy):
    """Lightning's `FSDPStrategy`. The backend and the timeout are those of the `TorchConfig`."""
