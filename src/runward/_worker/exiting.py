"""How a worker, or a process that it has forked, exits."""

import atexit
import gc
import io
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from runward._os import processes
from runward._worker.rendezvous import leave_group


def exit_code_of(exit_: SystemExit) -> int:
    if isinstance(exit_.code, int | None):
        return (exit_.code or 0) & 0xFF
    print(exit_.code, file=sys.stderr)
    return 1


def exit_quickly(code: int) -> NoReturn:
    """Do what Python does at exit, but for tearing modules down, which takes torch 0.4 s."""
    with suppress(BaseException):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    if code == 0:  # After a failure the peers may be stuck in a collective, which this waits for.
        leave_group()
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                item.flush()
    processes.libc().fflush(None)
    os._exit(code)
