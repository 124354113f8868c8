"""Finding and ending descendants, and starting our own Python processes."""

import gc
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

TOKEN_VARIABLE = "RUNWARD_CONTROLLER_TOKEN"
TERMINAL_VARIABLE = "RUNWARD_TERMINAL"
"""Tells an agent's workers which terminal a debugger may use."""
KILL_WAIT_S = 30.0
"""A killed process that lasts longer is stuck in the kernel, and will run no more of its code."""

_PR_SET_CHILD_SUBREAPER = 36
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def python_command(module: str, *arguments: object) -> list[str]:
    """Call `module.main(*arguments)` in this runward, whatever the cwd or a set-up line has.

    Our folder then goes last on the path, since it may hold packages for another Python.
    """
    call = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); import runward; "
        f"sys.path.append(sys.path.pop(0)); import {module} as m; m.main(*sys.argv[1:])"
    )
    return [sys.executable, "-P", "-c", call, _PACKAGE_PARENT, *map(str, arguments)]


class ServerProcess(NamedTuple):
    """A fork server that waits for its settings on its standard input."""

    process: subprocess.Popen[bytes]
    socket: socket.socket


def start_fork_server() -> ServerProcess:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            python_command("runward._worker.fork_server", theirs.fileno()),
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )
    return ServerProcess(process, ours)


@contextmanager
def importing() -> Iterator[None]:
    """What is loaded in this block stays for good, so the collector leaves it alone.

    That saves a tenth of the start. And a forked child's first collection would copy every page.
    """
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def allow_many_files() -> None:
    """Raise the limit on open files: an agent has six for each worker, and macOS allows 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))


@cache
def libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)


def become_subreaper() -> None:
    """Orphans below this process become its children, and not init's."""
    if sys.platform == "linux":
        libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children(pid: int) -> list[int]:
    if not _kernel_lists_children():
        import psutil  # Only a fallback: it reads every process, which slows a sweep down.

        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children()]
        return []
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                found += map(int, file.read().split())
    return found


@cache
def _kernel_lists_children() -> bool:
    return os.path.exists("/proc/thread-self/children")


def with_descendants(pids: Iterable[int]) -> list[int]:
    tree = list(pids)
    for pid in tree:
        tree += children(pid)
    return tree


def name_of(pid: int) -> str:
    """Empty for a process that has gone, and on a system with no `/proc`."""
    with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
        return file.read().strip()
    return ""


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def exists(pid: int) -> bool:
    with suppress(OSError):
        os.kill(pid, 0)
        return True
    return False


def kill_children(sparing: Collection[int] = ()) -> None:
    """Kill and reap all that is below this process, including what is forked meanwhile."""
    while to_kill := [pid for pid in children(os.getpid()) if pid not in sparing]:
        send_signal(with_descendants(to_kill), signal.SIGKILL)
        for pid in to_kill:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def kill_marked(token: str) -> None:
    """Kill every process that has this token in its environment, with its descendants."""
    import psutil

    def is_marked(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.environ().get(TOKEN_VARIABLE) == token
        return False

    def is_alive(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    until = time.monotonic() + KILL_WAIT_S
    while marked := [process.pid for process in psutil.process_iter() if is_marked(process)]:
        to_kill = []
        for pid in with_descendants(marked):
            with suppress(psutil.Error):
                to_kill.append(psutil.Process(pid))
        send_signal((process.pid for process in to_kill), signal.SIGKILL)
        while to_kill := list(filter(is_alive, to_kill)):
            if time.monotonic() > until:
                return
            time.sleep(0.005)


def foreground_terminal() -> str:
    """The path of this process's terminal, if a person's typing goes to it. Else empty."""
    try:
        return os.ttyname(0) if os.tcgetpgrp(0) == os.getpgrp() else ""
    except OSError:
        return ""
