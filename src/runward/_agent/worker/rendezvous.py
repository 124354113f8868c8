"""Forming torch's process group."""

import os
import socket
import sys
from datetime import timedelta
from typing import Any

from runward._agent.worker.session import Session
from runward._core.group.messages import Op
from runward._core.spec import Torch


def open_store() -> Any:
    """Rank 0 opens the store before the others are let go, as a refused client backs off.

    Being `multi_tenant`, it is the one that `init_process_group` then finds for this port.
    """
    import torch.distributed

    dist: Any = torch.distributed
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def form_group(session: Session, settings: Torch) -> None:
    import torch
    import torch.distributed as dist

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


def reseed() -> None:
    """A fork would leave every worker with the same "random" numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
