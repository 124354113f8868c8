"""A worker's children outlive a warning, which Slurm sends to every process of a job.

A child keeps the warning signals blocked, and one thread takes them. It drops those from outside,
and lets through those from the worker's own processes, which end a pool or a data loader. A handler
would not do: it isn't told the sender, and torch's loader replaces it with one that dies.
"""

import _thread
import multiprocessing.util
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_RUNS_A_PROGRAM = frozenset({"subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"})
_forking = threading.local()


def shield_children() -> None:
    """Call this in the worker. Forked children and those of `multiprocessing` are covered."""
    shield = _Shield((os.getppid(), os.getpid()))
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=shield.after_fork)
    if sys.platform != "linux":  # There is no `sigwaitinfo`, and no Slurm.
        return
    # A spawned child gets this dict pickled, and must start with the signals blocked, since a
    # thread that a library starts on import would otherwise take them.
    multiprocessing.current_process()._config[__name__] = shield  # type: ignore[attr-defined]
    spawn = multiprocessing.util.spawnv_passfds

    def spawn_blocked(*arguments: Any) -> int:
        _block()
        try:
            return spawn(*arguments)
        finally:
            _unblock()

    multiprocessing.util.spawnv_passfds = spawn_blocked  # type: ignore[assignment]


def _block() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


class _Shield:
    def __init__(self, family: tuple[int, int]) -> None:
        self._family = family
        """The fork server and the worker."""

    def __getstate__(self) -> tuple[int, int]:
        return self._family

    def __setstate__(self, family: tuple[int, int]) -> None:
        self._family = family
        os.register_at_fork(after_in_child=self.after_fork)
        self._start()

    def after_fork(self) -> None:
        is_for_a_program = sys._getframe(1).f_globals.get("__name__") == "subprocess"
        if is_for_a_program or sys.platform != "linux":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        else:
            self._start()

    def _start(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        signal.signal(signal.SIGRTMAX - 1, lambda *_: None)
        sys.addaudithook(_unblock_for_programs)
        _thread.start_new_thread(self._take_signals, (_thread.get_ident(),))

    def _take_signals(self, main: int) -> None:
        assert sys.platform == "linux"
        while True:
            sent = signal.sigwaitinfo(_SIGNALS)
            if not self._is_family(sent.si_pid):
                continue
            if sent.si_signo == signal.SIGTERM and _is_loader():
                os._exit(0)  # As torch's handler does when the signal is from the loader itself.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            signal.raise_signal(sent.si_signo)
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            signal.pthread_kill(main, signal.SIGRTMAX - 1)  # Wakes it to run the user's handler.

    def _is_family(self, pid: int) -> bool:
        with suppress(OSError):
            return pid in self._family or (pid > 0 and os.getpgid(pid) == os.getpgid(0))
        return False


def _is_loader() -> bool:
    data = sys.modules.get("torch.utils.data")
    return getattr(data, "get_worker_info", lambda: None)() is not None


def _unblock_for_programs(event: str, _: tuple[Any, ...]) -> None:
    """A program would inherit the blocked signals, and nothing could then terminate it."""
    if event in _RUNS_A_PROGRAM:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
