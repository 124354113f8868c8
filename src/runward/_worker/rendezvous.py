"""Forming torch's process group."""

import ctypes
import os
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any

from runward._core.group.messages import Op
from runward._model.spec import Torch
from runward._os import processes
from runward._os.hardware import LOOPBACK
from runward._worker.session import Session

_arbitrary_seed: int | None = None


def open_store() -> Any:
    """Open the store on rank 0 before the other ranks start, since a refused client backs off.

    Being `multi_tenant`, it is the one that `init_process_group` then finds for this port.
    """
    keep_off_dns()
    return _serve(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


@cache
def keep_off_dns() -> None:
    """Keep torch's store from asking DNS for the name of 127.0.0.1.

    torch 2.13 looks up ::ffff:127.0.0.1, which is in no hosts file, only to label a socket. After
    one failure it stops asking, so this causes one by allowing glibc no tries. Without it, two
    workers send three queries at every start, and wait out the resolver's timeout if DNS is silent.
    """
    libc = processes.libc()
    if not hasattr(libc, "gnu_get_libc_version") or libc.__res_init() != 0:
        return
    libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
    resolver, stderr = libc.__res_state(), os.dup(2)  # Its second field is the number of tries.
    tries, resolver[1] = resolver[1], 0
    try:
        with open(os.devnull, "wb") as nowhere, suppress(Exception):
            os.dup2(nowhere.fileno(), 2)  # It warns of the failure.
            _serve(LOOPBACK, 0)
    finally:
        resolver[1] = tries
        os.dup2(stderr, 2)
        os.close(stderr)


def _serve(address: str, port: int) -> Any:
    import torch.distributed

    dist: Any = torch.distributed
    listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        # Before 2.8, libuv's server takes no socket, and would listen on every interface.
        use_libuv=torch.__version__ >= "2.8.0.dev0",
    )


def form_group(session: Session, settings: Torch) -> None:
    import torch
    import torch.distributed as dist

    keep_off_dns()
    device = session.launch.device
    if device is not None:
        torch.cuda.set_device(device)
    dist.init_process_group(
        settings.backend or ("gloo" if device is None else "nccl"),
        rank=session.rank,
        world_size=session.size,
        timeout=timedelta(seconds=settings.timeout_s),
    )
    session.join(Op.BARRIER)  # Or rank 0 might leave, with the store, while others still need it.


def leave_group() -> None:
    """NCCL may hang or abort a process that exits with its communicators open."""
    dist = sys.modules.get("torch.distributed")
    with suppress(Exception):
        if dist and dist.is_initialized():
            dist.destroy_process_group()


def reseed() -> None:
    """Seed numpy and torch afresh, since a fork leaves every worker with the same state."""
    global _arbitrary_seed
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        _arbitrary_seed = torch.default_generator.seed()


def chosen_seed() -> int | None:
    """The seed that the user's code has given torch, if it has given one."""
    import torch

    seed: int = torch.initial_seed()
    return None if seed == _arbitrary_seed else seed


def is_deliberate(seed: int | None) -> bool:
    """Where the user's code was first to import torch, a long seed is likely torch's own."""
    return seed is not None and (_arbitrary_seed is not None or seed < 2**40)
