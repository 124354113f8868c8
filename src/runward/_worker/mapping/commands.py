"""Running a task's command with pipes of its own.

A file won't do: `> /dev/stdout` would empty it, and what an earlier task has left running would
write to it.
"""

import math
import os
import select
import time
from collections.abc import Callable, Sequence

from runward._store import files

LATE_OUTPUT_S = 1.0
"""How long programs that a command has left behind may still write to its output."""
_LOOK_S = 0.1


def run_piped(start: Callable[[int, int], int], into: Sequence[int]) -> int:
    """`start` is given the two streams and returns a pid. Returns the exit code."""
    readers, writers = zip(*(os.pipe() for _ in into), strict=True)
    try:
        try:
            pid = start(*writers)
        finally:
            for fd in writers:
                os.close(fd)
        return _copy_until_exit(pid, dict(zip(readers, into, strict=True)))
    finally:
        for fd in readers:
            os.close(fd)


def _copy_until_exit(pid: int, targets: dict[int, int]) -> int:
    ended, status, until = 0, 0, math.inf
    while targets and time.monotonic() < until:
        for fd in select.select(list(targets), [], [], _LOOK_S)[0]:
            if data := os.read(fd, 1 << 20):
                files.write_all(targets[fd], data)
            else:
                del targets[fd]
        if targets and not ended:
            ended, status = os.waitpid(pid, os.WNOHANG)
            until = time.monotonic() + LATE_OUTPUT_S if ended else math.inf
    return os.waitstatus_to_exitcode(status if ended else os.waitpid(pid, 0)[1])
