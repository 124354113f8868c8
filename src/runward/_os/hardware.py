"""The cores and GPUs that this process may use."""

import os
import subprocess
from contextlib import suppress
from itertools import takewhile

LOOPBACK = "127.0.0.1"


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def gpus() -> list[str]:
    """Return the GPUs' ids, as `CUDA_VISIBLE_DEVICES` takes them, without starting CUDA."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:  # CUDA stops at the first entry that is no device, such as -1.
        ids = (entry.strip() for entry in visible.split(","))
        return list(takewhile(lambda id_: id_.isdigit() or id_.startswith(("GPU-", "MIG-")), ids))
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=True, timeout=60)
        return [str(index) for index in range(listing.stdout.count(b"(UUID: GPU-"))]
    return []
