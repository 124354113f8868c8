"""A worker's Python children outlive a warning, which Slurm sends to every process of a job.

A child keeps the warning signals blocked, and one thread takes them. It drops those from outside,
and lets through those from the worker's own processes, which end a pool or a data loader. A handler
would not do: it isn't told the sender, and torch's loader replaces it with one that dies.

Other programs can't be shielded, so the worker learns when a warning may have ended one.
"""

import _thread
import math
import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from runward._os import processes
from runward._protocol.worker import WARNINGS
from runward._store.code.frozen.opening import WrappedBuiltin

LATE_WARNING_S = 1.0
"""How long after its children a worker may get the signal that killed them."""
_FORWARDING_S = 0.5
"""How long a child's thread may wait for the GIL, to act on its parent's signal."""

# A child tells the worker of an event by a real-time signal, which the worker blocks and polls.
_WAKE, _SIGNAL_IS_OURS, _PROGRAM_KILLED = (getattr(signal, "SIGRTMAX", 0) - n for n in (1, 2, 3))
_KILLED_BY_WARNING = {code for number in WARNINGS for code in (-number, 128 + number)}
_forking = threading.local()


class Children:
    """Shields the worker's children, and watches the programs that they and the worker run.

    Forked children inherit it, and those that `multiprocessing` spawns get it pickled.
    """

    def __init__(self) -> None:
        self._fork_server, self._worker = os.getppid(), os.getpid()
        self._signalled: set[int] = set()
        self._program_ended_at = -math.inf

    def watch(self) -> None:
        """Call this in the worker, before it has other threads."""
        os.register_at_fork(before=_block, after_in_parent=_restore, after_in_child=self._on_fork)
        if sys.platform != "linux":  # There is no `sigwaitinfo`, and no Slurm.
            return
        for number in (_SIGNAL_IS_OURS, _PROGRAM_KILLED):
            signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        self._wrap_calls()
        # A spawned child gets this dict pickled, and must start with the signals blocked, since a
        # thread that a library starts on import would otherwise take them.
        multiprocessing.current_process()._config[__name__] = self  # type: ignore[attr-defined]
        spawn = multiprocessing.util.spawnv_passfds
        multiprocessing.util.spawnv_passfds = partial(_masked, signal.SIG_BLOCK, spawn)

    def sent_the_signal(self) -> bool:
        """Whether a child has signalled the worker since this was last asked."""
        return _take_pending(_SIGNAL_IS_OURS)

    def may_be_killed_by(self, number: int) -> bool:
        """Whether a program that isn't shielded from this signal runs, or has only just ended."""
        below = processes.with_descendants([self._worker])[1:]
        has_ended = time.monotonic() < self._program_ended_at + LATE_WARNING_S
        return has_ended or not all(_has(pid, number, "SigBlk", "SigIgn") for pid in below)

    def lost_a_program(self) -> bool:
        """Whether a warning's signal, from outside, has killed a program."""
        if sys.platform == "linux":
            for pid in processes.children(self._worker):
                with suppress(ChildProcessError):
                    if end := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                        sign = 1 if end.si_code == os.CLD_EXITED else -1
                        self._on_program_end(pid, sign * end.si_status)
        return _take_pending(_PROGRAM_KILLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        os.register_at_fork(after_in_child=self._on_fork)
        self._wrap_calls()
        self._shield()

    def _wrap_calls(self) -> None:
        """A program would inherit the blocked signals, and nothing could then terminate it."""
        unblocked = partial(_masked, signal.SIG_UNBLOCK)
        for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
            setattr(os, name, WrappedBuiltin(os, name, unblocked))
        os.system, os.kill = (
            WrappedBuiltin(os, "system", self._system),
            WrappedBuiltin(os, "kill", self._kill),
        )
        popen: Any = subprocess.Popen
        start, on_status = popen._execute_child, popen._handle_exitstatus

        def note_status(process: Any, *arguments: Any, **options: Any) -> None:
            on_status(process, *arguments, **options)
            self._on_program_end(process.pid, process.returncode)

        popen._execute_child = lambda *arguments: unblocked(start, *arguments)
        popen._handle_exitstatus = note_status

    def _system(self, system: Callable[[Any], int], command: Any) -> int:
        self._program_ended_at = math.inf  # The worker's handler runs only once the command ends.
        status = 0
        try:
            status = _masked(signal.SIG_UNBLOCK, system, command)
            return int(status)
        finally:
            self._on_program_end(None, os.waitstatus_to_exitcode(max(status, 0)))

    def _on_program_end(self, pid: int | None, code: int) -> None:
        self._program_ended_at = time.monotonic()
        if code in _KILLED_BY_WARNING and pid not in self._signalled:
            processes.send_signal([self._worker], _PROGRAM_KILLED)

    def _kill(self, kill: Callable[[int, int], None], pid: int, number: int) -> None:
        if number in WARNINGS and pid != os.getpid():
            self._signalled.add(pid)
            if pid == self._worker:
                kill(pid, _SIGNAL_IS_OURS)
            elif _dies_when_forwarded(pid, number):
                with suppress(RuntimeError):  # Python is exiting.
                    _thread.start_new_thread(_kill_if_stuck, (pid, number))
        kill(pid, number)

    def _on_fork(self) -> None:
        is_for_a_program = sys._getframe(1).f_globals.get("__name__") == "subprocess"
        if is_for_a_program or sys.platform != "linux":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, WARNINGS)
        else:
            self._shield()

    def _shield(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)
        signal.signal(_WAKE, lambda *_: None)
        _thread.start_new_thread(self._forward_signals, (_thread.get_ident(),))

    def _forward_signals(self, main: int) -> None:
        assert sys.platform == "linux"
        while True:
            sent = signal.sigwaitinfo(WARNINGS)
            if not self._is_own(sent.si_pid):
                continue
            if sent.si_signo == signal.SIGTERM and _is_loader():
                os._exit(0)  # As torch's handler does when the signal is from the loader itself.
            _masked(signal.SIG_UNBLOCK, signal.raise_signal, sent.si_signo)
            signal.pthread_kill(main, _WAKE)  # The main thread runs the user's handler.

    def _is_own(self, pid: int) -> bool:
        with suppress(OSError):
            is_parent = pid in (self._fork_server, self._worker)
            return is_parent or (pid > 0 and os.getpgid(pid) == os.getpgid(0))
        return False


def _block() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)


def _restore() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _masked(how: int, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Make a call with the warning signals blocked or unblocked in this thread."""
    before = signal.pthread_sigmask(how, WARNINGS)
    try:
        return call(*arguments, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _take_pending(number: int) -> bool:
    count = 0
    while sys.platform == "linux" and signal.sigtimedwait([number], 0):
        count += 1
    return count > 0


def _status(pid: int) -> dict[str, str]:
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
        return {name: value for name, _, value in (line.partition(":\t") for line in lines)}
    return {}


def _has(pid: int, number: int, *masks: str) -> bool:
    """Whether the signal is in one of the process's masks, as /proc names them."""
    status = _status(pid)
    return any(int(status.get(mask, "0"), 16) >> (number - 1) & 1 for mask in masks)


def _dies_when_forwarded(pid: int, number: int) -> bool:
    """Whether this is a shielded child that the signal would end at once without the shield."""
    is_loader = number == signal.SIGTERM and _status(pid).get("Name") == "pt_data_worker"
    is_shielded = _has(pid, _WAKE, "SigCgt") and _has(pid, number, "SigBlk")
    return is_shielded and (is_loader or not _has(pid, number, "SigCgt", "SigIgn"))


def _kill_if_stuck(pid: int, number: int) -> None:
    """A child that holds the GIL keeps its own thread from forwarding the signal."""
    time.sleep(_FORWARDING_S)
    if _dies_when_forwarded(pid, number):
        processes.send_signal([pid], signal.SIGKILL)


def _is_loader() -> bool:
    data = sys.modules.get("torch.utils.data")
    return getattr(data, "get_worker_info", lambda: None)() is not None
