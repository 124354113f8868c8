"""The fork server: imports the heavy libraries once, then forks, stops and reaps workers.

It has one thread and never runs the user's code, so forking it is safe. Workers are subreapers
too: an orphan reaches this process only once its worker has exited, and so any child of ours that
is no worker is a stray, to be ended.
"""

import glob
import importlib
import math
import os
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from runward._os import processes
from runward._os.suspension import CHECK_S, Watchdog
from runward._protocol.fork_server import MESSAGE, Notice, Request, Settings
from runward._protocol.worker import WARNINGS

SAME_SIGNAL_S = 0.25
"""A scheduler that signals every process reaches this one within this long of the agent."""

HEARD_BEFORE_S = 5.0
"""A SIGTERM that this process got so recently is the one that a busy agent now tells of."""

_WANDB_HELPER = "wandb-core"
"""At SIGTERM it drops what it has not sent. Its worker ends it in good order while it exits."""

_GPU_DRIVERS = ("/nvidia-uvm", "/kfd")
"""CUDA and ROCm open these devices when they start. Merely counting GPUs opens neither."""


def main(fd: str) -> None:
    for number in WARNINGS:
        signal.signal(number, lambda *_: None)
    processes.become_subreaper()
    with processes.importing():
        from runward._worker import main as worker

        importlib.import_module("runward.train")  # Most workers use it, and the agent still loads.
        settings = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Settings)
        os.environ.update(settings.env | dict(os.environ))
        if not settings.spawn:
            _preload(settings)
    spawns = settings.spawn or _has_started_gpus()

    link, stacks = Server(socket.socket(fileno=int(fd))).serve()

    # Only a forked child gets here.
    if spawns:
        os.set_inheritable(link, True)
        os.set_inheritable(stacks, True)
        command = processes.python_command(worker.__name__, link, stacks)
        os.execv(command[0], command)
    worker.main(link, stacks)


def _preload(settings: Settings) -> None:
    own_path, sys.path[:] = sys.path[:], settings.sys_path
    for module in settings.preload:
        with suppress(Exception):  # The worker will meet the same error, in the user's frames.
            importlib.import_module(module)
    sys.path[:] = own_path
    sys.path_importer_cache.clear()  # Each worker would have to look through it.


def _has_started_gpus() -> bool:
    """A fork of a process in which an import has started CUDA could use no GPU."""
    opened = (os.path.realpath(path) for path in glob.glob("/proc/self/fd/*"))
    return any(path.endswith(_GPU_DRIVERS) for path in opened)


class Server:
    """The fork server's loop, which forks workers for the agent, stops them and reaps them."""

    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._workers: dict[int, int] = {}
        """The ids by which the agent knows the living workers, by pid."""
        self._grace_s: dict[int, float] = {}
        """The grace period of every worker that isn't yet gone with its descendants, by id."""
        self._kill_at: dict[int, float] = {}
        self._terminated: set[int] = set()
        self._pass_on_at, self._heard_at = math.inf, -math.inf
        signal.signal(signal.SIGTERM, self._hear_sigterm)
        self._wake, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)

    def serve(self) -> tuple[int, int]:
        """Serve the agent. This returns only in a forked child, with its socket and stack pipe."""
        poll = select.poll()
        poll.register(self._agent, select.POLLIN)
        poll.register(self._wake, select.POLLIN)
        self._notify(Notice.READY)
        agent = Watchdog(os.getppid())  # In a batch job, no controller is near to do this.
        while True:
            wait_s = min([self._pass_on_at, *self._kill_at.values()]) - time.monotonic()
            ready = dict(poll.poll(min(max(wait_s, 0.01), CHECK_S) * 1000))
            if self._wake in ready:
                os.read(self._wake, 4096)
            if self._agent.fileno() in ready:
                request, child, value, fds = self._receive()
                if request == Request.STOP:
                    self._stop(child, value)
                elif request == Request.PASS_ON:
                    self._pass_on_at = min(self._pass_on_at, time.monotonic() + SAME_SIGNAL_S)
                elif self._fork(child, value, fds) == 0:
                    return self._become_worker(fds)
            self._pass_on_if_due()
            self._reap()
            agent.check()

    def _hear_sigterm(self, *_: object) -> None:
        self._heard_at = time.monotonic()

    def _pass_on_if_due(self) -> None:
        """Slurm's proctrack/cgroup signals only the agent, and proctrack/linuxproc everyone."""
        if time.monotonic() >= self._pass_on_at:
            if self._heard_at < self._pass_on_at - HEARD_BEFORE_S:
                processes.send_signal(list(self._workers), signal.SIGTERM)
            self._pass_on_at = math.inf

    def _receive(self) -> tuple[int, int, float, Sequence[int]]:
        try:
            data, fds, _, _ = socket.recv_fds(self._agent, MESSAGE.size, 4)
            request, child, value = MESSAGE.unpack(data)
        except (ConnectionError, struct.error):
            self._exit()
        return request, child, value, fds

    def _notify(self, notice: Notice, child: int = 0, value: float = 0) -> None:
        try:
            self._agent.sendall(MESSAGE.pack(notice, child, value))
        except ConnectionError:
            self._exit()

    def _exit(self) -> NoReturn:
        processes.kill_children()
        os._exit(0)

    def _fork(self, child: int, grace_s: float, fds: Sequence[int]) -> int | None:
        try:
            pid = os.fork()
        except OSError as error:
            pid = None
            self._notify(Notice.FORK_FAILED, child, error.errno or 0)
        if pid:
            self._workers[pid], self._grace_s[child] = child, grace_s
            self._notify(Notice.FORKED, child, pid)
        if pid != 0:
            for fd in fds:
                os.close(fd)
        return pid

    def _become_worker(self, fds: Sequence[int]) -> tuple[int, int]:
        link, stdout, stderr, stacks = fds
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setpgid(0, 0)
        processes.become_subreaper()
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        self._agent.close()
        for fd in (self._wake, self._waker, stdout, stderr):
            os.close(fd)
        return link, stacks

    def _stop(self, child: int, grace_s: float) -> None:
        if child in self._grace_s:
            kill_at = time.monotonic() + grace_s
            self._kill_at[child] = min(kill_at, self._kill_at.get(child, math.inf))
            if grace_s > 0:
                self._terminate([pid for pid, id_ in self._workers.items() if id_ == child])

    def _terminate(self, pids: list[int]) -> None:
        """Send each process one SIGTERM only: many programs skip their clean-up at a second."""
        below = processes.with_descendants(pids)
        due = (pid for pid in below if pid in pids or processes.name_of(pid) != _WANDB_HELPER)
        fresh = [pid for pid in due if pid not in self._terminated]
        self._terminated.update(fresh)
        processes.send_signal(fresh, signal.SIGTERM)

    def _reap(self) -> None:
        now = time.monotonic()
        with suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = waited
                self._terminated.discard(pid)
                if (child := self._workers.pop(pid, None)) is not None:
                    self._notify(Notice.EXITED, child, os.waitstatus_to_exitcode(status))
                    self._kill_at.setdefault(child, now + self._grace_s[child])
                    if sys.platform != "linux":  # No subreapers: its group is all that we know.
                        processes.send_signal([-pid], signal.SIGKILL)
        overdue = {child for child, kill_at in self._kill_at.items() if kill_at <= now}
        to_kill = [pid for pid, child in self._workers.items() if child in overdue]
        if exited := self._grace_s.keys() - self._workers.values():
            strays = [pid for pid in processes.children(os.getpid()) if pid not in self._workers]
            if not strays:
                for child in exited:
                    del self._grace_s[child], self._kill_at[child]
                    self._notify(Notice.GONE, child)
            elif exited & overdue:
                to_kill += strays
            else:
                self._terminate(strays)
        processes.send_signal(processes.with_descendants(to_kill), signal.SIGKILL)
        if not self._grace_s:
            self._terminated.clear()
