"""The environment variables of a worker, which are the ones that torchrun sets."""

import os
import socket
from collections.abc import Sequence

from runward._model.spec import Script, TrainSpec
from runward._os import hardware, network
from runward._protocol.controller import Address
from runward._protocol.nodes import StartWorkers

_UNLIMITED = 2**31 - 1

_LIVE_BARS = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "COLUMNS": "240"}
"""Without a terminal rich, and so Lightning, draws a bar only at its end, and cuts it short."""


def gpu_environment(visible: Sequence[str], *, sees_all: bool) -> dict[str, str]:
    """A process sees only the GPUs that its group was given, since others may be using the rest.

    A script that is no trial, and asked for none, chooses among all the job's, as under torchrun.
    """
    if sees_all and not visible:
        visible = hardware.granted_gpus() or ()
        if not visible:
            return {}
    names = ["CUDA_VISIBLE_DEVICES", *({"HIP_VISIBLE_DEVICES"} & os.environ.keys())]
    return dict.fromkeys(names, ",".join(visible))


def group_environment(
    request: StartWorkers, name: str, master: Address, own: str, *, is_chosen: bool
) -> dict[str, str]:
    """Return the variables that a node's workers share. `own` is this node's address.

    NCCL finds the fastest network by itself, so it is told only of one that the user has chosen.
    """
    spec = request.spec
    size, max_restarts = request.world_size, spec.retry.max_failures
    env = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": len(request.grant.gpus),
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": "default",
        "GROUP_WORLD_SIZE": request.nodes,
        "GROUP_RANK": request.node_rank,
        "NODE_RANK": request.node_rank,
        "MASTER_ADDR": master.host,
        "MASTER_PORT": master.port,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    # Left to itself, gloo listens where the host's name leads, which on Debian is 127.0.1.1.
    if interface := os.environ.get("GLOO_SOCKET_IFNAME") or network.interface_with(own):
        env["GLOO_SOCKET_IFNAME"] = interface
    if is_chosen and request.nodes > 1 and (interface := network.interface_with(own)):
        env["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME") or f"={interface}"
    if spec.is_script:  # Frameworks take these to mean that torchrun is in charge.
        env |= {
            "TORCHELASTIC_RUN_ID": name,
            "TORCHELASTIC_RESTART_COUNT": request.attempt - 1,
            "TORCHELASTIC_MAX_RESTARTS": _UNLIMITED if max_restarts < 0 else max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
    if isinstance(spec.task, Script) and spec.task.printout and spec.task.printout.is_read:
        env |= _LIVE_BARS  # Whatever is set: readline exports a width at which a bar would wrap.
    return {key: str(value) for key, value in env.items()}


def rank_environment(rank: int, local_rank: int) -> dict[str, str]:
    return {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_rank)}


def choose_port(spec: TrainSpec, host: str) -> int:
    """Return rank 0's port: a free one for each attempt, unless the user has named one."""
    if isinstance(spec.task, Script) and spec.task.master_port:
        return spec.task.master_port
    with socket.socket() as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])
