"""Who holds something in a run's folder, and whether they still live."""

import os
import sys
from contextlib import suppress

from runward._model.data import Data


class Holder(Data, frozen=True):
    """The process that holds a run's lease, or a pin on a checkpoint."""

    host: str
    pid: int
    started: float
    """Tells the process from a later one with the same pid."""
    token: str
    """Names its heartbeat file, and marks the processes that it starts."""
    boot: str = ""
    """A service that starts with its machine may get the same pid, at the same moment, again."""
    yields: bool = False
    """It is a controller that gives the run up to a person's, when asked."""

    @classmethod
    def here(cls, token: str | None = None, *, yields: bool = False) -> "Holder":
        pid, token = os.getpid(), token or os.urandom(8).hex()
        return cls(_this_host(), pid, _start_of(pid) or 0.0, token, _this_boot(), yields)

    @property
    def is_local(self) -> bool:
        return self.host == _this_host()

    @property
    def is_dead(self) -> bool:
        """Known to be dead, which only its own host can tell."""
        if not self.is_local:
            return False
        started = _start_of(self.pid) if self.boot == _this_boot() else None
        return started is None or abs(started - self.started) > 1.5


def _this_host() -> str:
    """Containers can share a host's name without seeing its processes."""
    with suppress(OSError):
        return f"{os.uname().nodename}/{os.stat('/proc/self/ns/pid').st_ino}"
    return os.uname().nodename


def _this_boot() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def _start_of(pid: int) -> float | None:
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            # Linux counts from the boot, whose time moves whenever the clock is set.
            return process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0)
    return None
