"""Coping with suspended processes: continuing our own, and not counting the time that we slept.

A process is found to be suspended from its state, and never from its silence, so a slow import or
a busy machine raises no alarm. When a whole job is suspended, nothing runs that could continue it.
"""

import signal
import threading
import time
from contextlib import suppress

from runward._os.processes import send_signal

CHECK_S = 1.0


def is_suspended(pid: int) -> bool:
    """Whether a signal has stopped the process. A debugger's hold doesn't count."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b") ")[2].startswith(b"T")
    import psutil  # It costs each of our processes 2 MiB, so it is only for systems with no /proc.

    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


class Watchdog:
    """Continues a process that is suspended at two checks in a row.

    One check would not do: when a whole job is suspended, its processes stop one after the other.
    """

    def __init__(self, pid: int) -> None:
        self._pid, self._was_suspended = pid, False
        self._check_at = time.monotonic() + CHECK_S
        self._closed = threading.Event()

    def check(self) -> None:
        """Look at the process, unless the last look was less than `CHECK_S` ago."""
        if (now := time.monotonic()) >= self._check_at:
            self._check_at, before = now + CHECK_S, self._was_suspended
            self._was_suspended = is_suspended(self._pid)
            if before and self._was_suspended:
                send_signal([self._pid], signal.SIGCONT)

    def start(self) -> "Watchdog":
        """Keep checking on a thread, since the caller may be blocked on that very process."""
        threading.Thread(target=self._keep_checking, name="runward-watchdog", daemon=True).start()
        return self

    def close(self) -> None:
        self._closed.set()

    def _keep_checking(self) -> None:
        while not self._closed.wait(CHECK_S):
            self.check()


class AwakeClock:
    """A clock that leaves out suspensions. A gap between reads counts as `longest_s` at most."""

    def __init__(self, longest_s: float) -> None:
        self._longest_s, self._read_at, self._skipped_s = longest_s, time.monotonic(), 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        if (excess_s := now - self._read_at - self._longest_s) > 0:
            self._skipped_s += excess_s
        self._read_at = now
        return now - self._skipped_s
