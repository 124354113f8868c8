"""What this machine lets us use."""

import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

from runward._core.errors import UsageError
from runward._core.placement import MAX_PROCESSES, MAX_RANKS, gpus_needed
from runward._core.records import ROOT
from runward._core.spec import BackendSpec, LocalSpec, Resources
from runward._core.words import counted


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def gpus() -> list[str]:
    """Their ids, as `CUDA_VISIBLE_DEVICES` takes them. CUDA itself is not started."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:  # CUDA stops at the first entry that is no device, such as -1.
        ids = (entry.strip() for entry in visible.split(","))
        return list(takewhile(lambda id_: id_.isdigit() or id_.startswith(("GPU-", "MIG-")), ids))
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=True, timeout=60)
        return [str(index) for index in range(listing.stdout.count(b"(UUID: GPU-"))]
    return []


def check_fits(
    what: str, need: Resources, backend: BackendSpec, available: Callable[[], list[str]] = gpus
) -> None:
    """Refuse what could never be placed. Cores can be shared, and GPUs can't be conjured."""
    if not isinstance(backend, LocalSpec):
        if need.workers > MAX_RANKS:
            raise UsageError(f"a group has {MAX_RANKS:,} workers at most, not {need.workers:,}")
        return
    if need.workers > MAX_PROCESSES:
        raise UsageError(f"one machine runs {MAX_PROCESSES} workers at most, not {need.workers}")
    if need.gpus:
        found = len(available())
        if gpus_needed(need) > found:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            where = "" if visible is None else f" in CUDA_VISIBLE_DEVICES={visible!r}"
            if _is_in_trial():
                raise UsageError(
                    f"{what} needs {counted(gpus_needed(need), 'GPU')}, but the trial that it is "
                    f"in has {found or 'none'}. Give the Tuner the trainer itself, or "
                    f'tune.with_resources(function, {{"gpu": {gpus_needed(need)}}})'
                )
            raise UsageError(
                f"{what} needs {counted(gpus_needed(need), 'GPU')}, "
                f"but this machine has {found or 'none'}{where}"
            )


def _is_in_trial() -> bool:
    from runward._agent.worker.session import current

    try:
        return current("fit", or_validation=True, or_child=True).launch.run != ROOT
    except RuntimeError:
        return False
