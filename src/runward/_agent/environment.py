"""The environment variables of a worker. They are torchrun's."""

import os
import socket
import sys

from runward._core.placement import Grant
from runward._core.spec import Script, TrainSpec

LOOPBACK = "127.0.0.1"
_UNLIMITED = 2**31 - 1


def gpu_environment(grant: Grant) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(grant.visible)} if grant.visible else {}


def device_of(rank: int, grant: Grant) -> int | None:
    return grant.visible.index(grant.gpus[rank][0]) if grant.visible else None


def group_environment(spec: TrainSpec, grant: Grant, name: str, attempt: int) -> dict[str, str]:
    """What the ranks of one attempt share. Each attempt meets at a port of its own."""
    size, max_restarts = spec.resources.workers, spec.retry.max_failures
    port = spec.task.master_port if isinstance(spec.task, Script) else None
    env = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": "default",
        "GROUP_WORLD_SIZE": 1,
        "GROUP_RANK": 0,
        "NODE_RANK": 0,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port or _free_port(),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or _loopback_interface(),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    if isinstance(spec.task, Script):  # Frameworks take these to mean that torchrun is in charge.
        env |= {
            "TORCHELASTIC_RUN_ID": name,
            "TORCHELASTIC_RESTART_COUNT": attempt - 1,
            "TORCHELASTIC_MAX_RESTARTS": _UNLIMITED if max_restarts < 0 else max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
    return {key: str(value) for key, value in env.items()} | gpu_environment(grant)


def rank_environment(rank: int) -> dict[str, str]:
    return dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _loopback_interface() -> str:
    return "lo" if sys.platform == "linux" else "lo0"
