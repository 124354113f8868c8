"""The agent's side of its fork servers."""

import asyncio
import itertools
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from runward._agent.describing import Describer
from runward._failures import stacks
from runward._os import processes
from runward._os.suspension import Watchdog
from runward._protocol.fork_server import MESSAGE, Notice, Request, Settings
from runward._protocol.worker import Launch
from runward._store.code.source import mirror_of, search_path
from runward._store.folder import Folder

SHUT_DOWN_WAIT_S = 1.0

_DEFAULT_METHOD = "fork" if sys.platform == "linux" else "spawn"
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class ForkListener(Protocol):
    """Is called with `on_forked`, `on_exited` and `on_gone` in order, or with `on_not_forked`."""

    def on_forked(self, pid: int) -> None: ...
    def on_exited(self, returncode: int | None) -> None: ...
    def on_gone(self) -> None: ...
    def on_not_forked(self, reason: str) -> None: ...


class ForkServers:
    """An agent's fork servers: one for each thread count, as libraries size pools on import."""

    def __init__(self, spare: processes.ServerProcess) -> None:
        self._spare: processes.ServerProcess | None = spare
        self.running: dict[int, ForkServer] = {}

    def get(self, launch: Launch, threads: int) -> "ForkServer":
        stacks.quote_from(mirror_of(launch.spec.origin, Folder(Path(launch.root))))
        if threads not in self.running:
            started, self._spare = self._spare or processes.start_fork_server(), None
            self.running[threads] = ForkServer(self, started, launch, threads)
        return self.running[threads]

    def pass_on_sigterm(self) -> None:
        for server in self.running.values():
            server.pass_on_sigterm()

    def close(self) -> None:
        """End the servers. Each ends its workers first, as Ray may kill the agent at any step."""
        for server in self.running.values():
            server.shut_down()
        processes.kill_children()


class ForkServer:
    """The agent's handle on one fork server process, which forks and stops workers for it."""

    def __init__(
        self, servers: ForkServers, started: processes.ServerProcess, launch: Launch, threads: int
    ) -> None:
        spec = launch.spec
        self._servers, self._threads = servers, threads
        self._grace_s = spec.grace_s
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count()
        self._children: dict[int, ForkListener] = {}
        self._running: set[int] = set()
        self._exited: set[int] = set()
        self._queued: dict[int, Sequence[int]] | None = {}
        """Forks asked for while the server still imports. They can be called off at once."""
        self._unread = b""

        self.process, self._socket = started
        self._watchdog = Watchdog(self.process.pid).start()
        settings = Settings(
            spawn=(spec.backend.get("start_method") or _DEFAULT_METHOD) == "spawn",
            preload=spec.preload,
            sys_path=search_path(spec.origin, Folder(Path(launch.root)), sys.path),
            # Libraries fall back on OMP_NUM_THREADS, so the user's own choice holds for all.
            env={} if "OMP_NUM_THREADS" in os.environ else dict.fromkeys(_THREADS, str(threads)),
        )
        self.describer = Describer(() if settings.spawn else settings.preload)
        assert self.process.stdin is not None
        with suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(msgspec.msgpack.encode(settings))
        self._loop.add_reader(self._socket, self._read)

    def fork(self, child: ForkListener, fds: Sequence[int]) -> int:
        """Ask for a process that takes `fds` over, and return the id to stop it by."""
        id_ = next(self._ids)
        self._children[id_] = child
        if self._queued is None:
            self._send(Request.FORK, id_, self._grace_s, fds)
        else:
            self._queued[id_] = fds
        return id_

    def stop(self, id_: int, grace_s: float) -> None:
        if self._queued is not None and id_ in self._queued:
            _close(self._queued.pop(id_))
            self._loop.call_soon(self._children.pop(id_).on_not_forked, "it was called off")
        elif id_ in self._children:
            self._send(Request.STOP, id_, grace_s)

    def pass_on_sigterm(self) -> None:
        self._send(Request.PASS_ON, 0, 0.0)

    def shut_down(self) -> None:
        """Have the server end with all that it started, and wait for that unless it hangs."""
        if self._children and self._queued is None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                self._socket.settimeout(SHUT_DOWN_WAIT_S)
                while self._socket.recv(MESSAGE.size):
                    pass

    def _send(self, request: Request, id_: int, value: float, fds: Sequence[int] = ()) -> None:
        with suppress(OSError):  # If the server has died, `_read` is about to find out.
            socket.send_fds(self._socket, [MESSAGE.pack(request, id_, value)], fds)
        _close(fds)

    def _read(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self._socket.recv(4096 * MESSAGE.size)
        if not data:
            self._on_died()
            return
        data = self._unread + data
        whole = len(data) - len(data) % MESSAGE.size
        self._unread = data[whole:]
        for notice, id_, value in MESSAGE.iter_unpack(data[:whole]):
            self._handle(Notice(notice), id_, int(value))

    def _handle(self, notice: Notice, id_: int, value: int) -> None:
        match notice:
            case Notice.READY:
                queued, self._queued = self._queued or {}, None
                for id_, fds in queued.items():
                    self._send(Request.FORK, id_, self._grace_s, fds)
            case Notice.FORKED:
                self._running.add(id_)
                self._children[id_].on_forked(value)
            case Notice.FORK_FAILED:
                self._children.pop(id_).on_not_forked(f"fork failed: {os.strerror(value)}")
            case Notice.EXITED:
                self._running.remove(id_)
                self._exited.add(id_)
                self._children[id_].on_exited(value)
            case Notice.GONE:
                self._exited.remove(id_)
                self._children.pop(id_).on_gone()

    def _on_died(self) -> None:
        """Kill and reap the dead server's workers, which are now this agent's children."""
        self._loop.remove_reader(self._socket)
        self._socket.close()
        del self._servers.running[self._threads]
        returncode = self.process.wait()
        self._watchdog.close()
        processes.kill_children([server.process.pid for server in self._servers.running.values()])
        for fds in (self._queued or {}).values():
            _close(fds)
        children, self._children, self._queued = self._children, {}, None
        for id_, child in children.items():
            if id_ in self._running:
                child.on_exited(None)
            if id_ in self._running or id_ in self._exited:
                child.on_gone()
            else:
                child.on_not_forked(f"the fork server ended with code {returncode}")


def _close(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
