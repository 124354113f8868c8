"""Reading how much a node's GPUs are in use, through NVML's own command."""

import asyncio
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress

from runward._model.timing import GpuUse
from runward._os.threads import in_thread

FIRST_S, GAP_S, LONG_GAP_S = 5.0, 30.0, 120.0


async def keep_reading(ids: Sequence[str], take: Callable[[dict[str, GpuUse]], None]) -> None:
    """Until it is cancelled. Even an empty reading shows that workers which say nothing live."""
    gap_s = FIRST_S
    while True:
        await asyncio.sleep(gap_s)
        take(found := await in_thread(read, ids) if ids else {})
        gap_s = min(1.25 * gap_s, GAP_S if found else LONG_GAP_S)


def read(ids: Sequence[str]) -> dict[str, GpuUse]:
    fields = "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total"
    found: dict[str, GpuUse] = {}
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", fields, "--format=csv,noheader,nounits"]
        for line in subprocess.check_output(command, text=True, timeout=20).splitlines():
            with suppress(ValueError):  # It says "[N/A]" for what it can't measure.
                index, uuid, busy, used, total = line.split(", ")
                use = GpuUse(float(busy) / 100, float(used) / float(total))
                found |= {id_: use for id_ in ids if id_ == index or uuid.startswith(id_)}
    return found
