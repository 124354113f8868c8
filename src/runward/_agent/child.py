"""The agent's handle on one worker or validation, which turns what it does into group events."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import msgspec

from runward._agent.fork_servers import ForkServer, Servers
from runward._agent.output import Output
from runward._core.group import messages as m
from runward._failures import stacks
from runward._failures.classify import death
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._os import processes
from runward._os.oom import oom_kills
from runward._os.reader import Reader
from runward._protocol.channel import Channel
from runward._protocol.worker import Launch, ShowStack, Stop

_FROM_WORKER = msgspec.msgpack.Decoder(m.FromWorker | m.Exiting)
_SERVER_DIED = Fault(Kind.LOST, Exit.WORKER_LOST, "was lost with its fork server", signal="SIGKILL")


class Child:
    def __init__(
        self,
        launch: Launch,
        spawned: m.Spawned,
        output: Output,
        tell: Callable[[list[m.FromChild]], None],
    ) -> None:
        """`spawned` is told once it has its pid."""
        self._launch, self._spawned, self._output, self._tell = launch, spawned, output, tell
        self._readers: list[Reader] = []
        self._server: ForkServer | None = None
        self._id = 0
        self._pid: int | None = None
        self._oom_kills = oom_kills()
        self.dump = b""
        """What faulthandler has written."""

    def start(self, servers: Servers, threads: int) -> None:
        try:
            server = servers.get(self._launch, threads)
            theirs = self._connect()
        except OSError as error:
            asyncio.get_running_loop().call_soon(self.on_not_forked, str(error))
            return
        self.channel.send(self._launch)
        self._server, self._id = server, server.fork(self, theirs)

    def stop(self, grace_s: float) -> None:
        if self._server is not None:
            self.channel.send(Stop())
            self._server.stop(self._id, grace_s)

    def signal(self, number: int) -> None:
        processes.send_signal([self._pid] if self._pid else [], number)

    def ask_for_stack(self) -> None:
        self.dump = b""
        if self._pid:
            self.channel.send(ShowStack())

    @property
    def owes_stack(self) -> bool:
        """A program that replaced the worker has closed the socket, and can give none."""
        return bool(self._pid) and not self.channel.closed and not stacks.is_whole(self.dump)

    def drain(self) -> None:
        for reader in list(self._readers):
            reader.drain()

    def on_forked(self, pid: int) -> None:
        self._pid = pid
        self._tell([msgspec.structs.replace(self._spawned, pid=pid)])

    def on_exited(self, returncode: int | None) -> None:
        self._pid = None
        self.drain()
        self._output.finish_lines()
        if returncode is None:
            fault = _SERVER_DIED
        elif returncode == 0 and self._launch.spec.is_script:
            fault = None
        else:
            starved = returncode == -signal.SIGKILL and oom_kills() > self._oom_kills
            _, fatal, dump = self.dump.decode(errors="replace").partition("Fatal Python error")
            fault = death(returncode, self._output.tail, fatal + dump, out_of_memory=starved)
        self._tell([m.Exited(self._launch.rank, fault)])

    def on_gone(self) -> None:
        self.drain()
        for reader in self._readers:
            reader.close()
        self._output.close()
        self._tell([m.Gone(self._launch.rank)])

    def on_not_forked(self, reason: str) -> None:
        self._tell([m.CannotStart(reason)])
        self.on_gone()

    def _connect(self) -> list[int]:
        """Returns the child's ends: its socket, stdout, stderr and stack pipe."""
        with ExitStack() as undo:
            ours, link = socket.socketpair()
            self.channel = Channel(ours, _FROM_WORKER, self._hear)
            self._readers.append(self.channel)
            theirs = [link.detach()]
            undo.callback(lambda: list(map(os.close, theirs)))
            for on_data in (partial(self._print, False), partial(self._print, True), self._stack):
                read, write = os.pipe()
                self._readers.append(Reader(read, on_data))
                theirs.append(write)
            undo.pop_all()
        return theirs

    def _hear(self, messages: list[m.FromWorker | m.Exiting]) -> None:
        self._tell([self._exit(x.code) if isinstance(x, m.Exiting) else x for x in messages])

    def _exit(self, code: int) -> m.Raised:
        for reader in self._readers[1:]:
            reader.drain()
        self._output.finish_lines()
        return m.Raised(self._launch.rank, death(code, self._output.tail, "", out_of_memory=False))

    def _print(self, is_stderr: bool, data: bytes) -> None:
        self._output.take(is_stderr, data)
        self._tell([m.Printed()])

    def _stack(self, data: bytes) -> None:
        self.dump += data
