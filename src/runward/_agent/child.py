"""The agent's handle on one worker or validation process."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import msgspec

from runward._agent.fork_servers import ForkServer, ForkServers
from runward._agent.output import Output
from runward._agent.scores import ScriptScores
from runward._core.group import messages as m
from runward._failures import stacks
from runward._failures.classify import death
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.spec import Script
from runward._os import processes
from runward._os.oom import oom_kills
from runward._os.reader import Reader
from runward._protocol.channel import Channel
from runward._protocol.worker import Launch, ShowStack, Stop

_FROM_WORKER = msgspec.msgpack.Decoder(m.FromWorker | m.Exiting)
_SERVER_DIED = Fault(Kind.LOST, Exit.WORKER_LOST, "was lost with its fork server", signal="SIGKILL")


class Child:
    """One worker or validation process. Its messages, output and exit become group events."""

    def __init__(
        self,
        launch: Launch,
        spawned: m.Spawned,
        output: Output,
        on_events: Callable[[list[m.FromChild]], None],
    ) -> None:
        """`spawned` is the event to emit, with the pid filled in, once the process exists."""
        self._launch, self._spawned, self._output = launch, spawned, output
        self._on_events, self._scores, task = on_events, None, launch.spec.task
        if isinstance(task, Script) and task.printout and launch.rank == 0:
            self._scores = ScriptScores(task.printout, launch.attempt, launch.checkpoint)
        self._readers: list[Reader] = []
        self._server: ForkServer | None = None
        self._id = 0
        self._pid: int | None = None
        self._oom_kills = oom_kills()
        self.dump = b""
        """The process's stacks, as far as faulthandler has written them."""

    def start(self, servers: ForkServers, threads: int) -> None:
        try:
            server = servers.get(self._launch, threads)
            theirs = self._connect()
        except OSError as error:
            asyncio.get_running_loop().call_soon(self.on_not_forked, str(error))
            return
        self.channel.send(self._launch)
        self._server, self._id = server, server.fork(self, theirs)

    def stop(self, grace_s: float) -> None:
        if self._scores:
            self._scores.stop_reading()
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
        """Whether a stack dump may yet come. A program that replaced the worker can give none."""
        return bool(self._pid) and not self.channel.closed and not stacks.is_whole(self.dump)

    def drain(self) -> None:
        for reader in list(self._readers):
            reader.drain()

    def on_forked(self, pid: int) -> None:
        self._pid = pid
        self._on_events([msgspec.structs.replace(self._spawned, pid=pid)])

    def on_exited(self, returncode: int | None) -> None:
        self._pid = None
        self.drain()
        self._output.finish_lines()
        if returncode is None:
            fault = _SERVER_DIED
        elif returncode == 0 and self._launch.spec.is_script:
            fault = None
        else:
            is_oom = returncode == -signal.SIGKILL and oom_kills() > self._oom_kills
            _, fatal, dump = self.dump.decode(errors="replace").partition("Fatal Python error")
            recent = self._output.last_lines() if returncode else ""
            fault = death(
                returncode, self._output.tail, fatal + dump, out_of_memory=is_oom, recent=recent
            )
        self._pass_on([m.Exited(self._launch.rank, fault)])

    def on_gone(self) -> None:
        self.drain()
        for reader in self._readers:
            reader.close()
        self._output.close()
        self._on_events([m.Gone(self._launch.rank)])

    def on_not_forked(self, reason: str) -> None:
        self._on_events([m.CannotStart(reason)])
        self.on_gone()

    def _connect(self) -> list[int]:
        """Open the process's socket, stdout, stderr and stack pipe, and return its ends of them."""
        with ExitStack() as undo:
            ours, link = socket.socketpair()
            self.channel = Channel(ours, _FROM_WORKER, self._on_messages)
            self._readers.append(self.channel)
            theirs = [link.detach()]
            undo.callback(lambda: list(map(os.close, theirs)))
            for on_data in (
                partial(self._on_output, False),
                partial(self._on_output, True),
                self._on_stack,
            ):
                read, write = os.pipe()
                self._readers.append(Reader(read, on_data))
                theirs.append(write)
            undo.pop_all()
        return theirs

    def _on_messages(self, messages: list[m.FromWorker | m.Exiting]) -> None:
        if self._scores:  # What was printed before a message must count before it.
            for reader in self._readers[1:3]:
                reader.drain()
        self._pass_on(
            [self._exit_as_raised(x.code) if isinstance(x, m.Exiting) else x for x in messages]
        )

    def _pass_on(self, events: list[m.FromChild]) -> None:
        if scores := self._scores:
            events = [each for event in events for each in scores.follow(event)]
        self._on_events(events)

    def _exit_as_raised(self, code: int) -> m.Raised:
        for reader in self._readers[1:]:
            reader.drain()
        self._output.finish_lines()
        return m.Raised(self._launch.rank, death(code, self._output.tail, "", out_of_memory=False))

    def _on_output(self, is_stderr: bool, data: bytes) -> None:
        if self._scores and not is_stderr:  # A line that sums a bar up must be read after it.
            self._readers[2].drain()
        self._output.take(is_stderr, data)
        rows = self._scores.read(is_stderr, data) if self._scores else []
        self._on_events([m.Printed(), *rows])

    def _on_stack(self, data: bytes) -> None:
        self.dump += data
