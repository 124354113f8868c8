"""The cores and GPUs that this process may use."""

import os
import re
import subprocess
from contextlib import suppress
from itertools import takewhile

LOOPBACK = "127.0.0.1"

_ROCR, _AMD_DRIVER = "ROCR_VISIBLE_DEVICES", "/dev/kfd"


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def gpus() -> list[str]:
    """Return the GPUs' ids, as `CUDA_VISIBLE_DEVICES` takes them, without starting CUDA."""
    if (granted := granted_gpus()) is not None:
        return granted
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=True, timeout=60)
        return [str(index) for index in range(listing.stdout.count(b"(UUID: GPU-"))]
    return []


def granted_gpus() -> list[str] | None:
    """Return the GPUs that a scheduler or the user has limited this process to, if either has."""
    env = os.environ
    visible, rocr = env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES")), env.get(_ROCR)
    # ROCm numbers the GPUs of its own list from 0. Slurm may give both lists the same numbers.
    if rocr is not None and (visible is None or (visible == rocr and os.path.exists(_AMD_DRIVER))):
        return [str(index) for index in range(len(_ids(rocr)))]
    if visible is not None:
        return _ids(visible)
    # Grid Engine names the resources, as in "gpu0 gpu1", and leaves the rest to the site.
    if (named := env.get("SGE_HGR_gpu", env.get("SGE_HGR_GPU"))) is not None:
        return _ids(",".join(re.sub(r"^(?!GPU-|MIG-)\D+", "", name) for name in named.split()))
    return None


def _ids(listed: str) -> list[str]:
    """CUDA stops at the first entry that is no device, such as -1."""
    ids = (entry.strip() for entry in listed.split(","))
    return list(takewhile(lambda id_: id_.isdigit() or id_.startswith(("GPU-", "MIG-")), ids))
