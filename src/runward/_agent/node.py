"""What every part of an agent shares: its node, its files, and how the agent exits."""

import asyncio
import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Protocol

from runward._agent.fork_servers import ForkServers
from runward._agent.output import MAX_BACKLOG_BYTES, LogFile, Sink, fell_behind
from runward._core.pool.faults import STORAGE_FAILED
from runward._core.pool.placement import Node
from runward._model.errors import RunwardError
from runward._os import hardware, processes
from runward._os.hardware import LOOPBACK
from runward._protocol.controller import AgentConfig, AgentMessage, FromAgent, Lines, Written
from runward._protocol.worker import WARNINGS
from runward._store import fence, files
from runward._store.metrics import MetricsFile

at_exit = ExitStack()


class Uplink(Protocol):
    """Carries messages towards the controller: directly, or through the lead agent."""

    @property
    def backlog(self) -> int:
        """How many bytes are waiting to be sent."""

    def send(self, message: FromAgent) -> None: ...


class NodeContext:
    """This node's name and resources, and its access to the run's folder and the controller."""

    def __init__(self, config: AgentConfig, servers: ForkServers, uplink: Uplink) -> None:
        self._config, self.servers, self._uplink = config, servers, uplink
        self.root = Path(config.root)
        self.name = config.name or os.uname().nodename
        self.address = LOOPBACK
        """The address by which the other nodes reach this one."""
        self.has_chosen_interface = bool(config.interface)
        self.relays = config.relays
        self._skipped = 0
        at_exit.callback(servers.close)

    @cached_property
    def gpus(self) -> tuple[str, ...]:
        return tuple(hardware.gpus()) if self._config.gpus is None else self._config.gpus

    @property
    def size(self) -> Node:
        cpus = self._config.cpus
        return Node(
            hardware.cores() if cpus is None else cpus, len(self.gpus), self._config.memory_mb
        )

    def listen_for_warnings(self, tell: Callable[[str], None]) -> None:
        def on_signal(number: signal.Signals) -> None:
            if number == signal.SIGTERM and self._config.is_evictable:
                self.servers.pass_on_sigterm()
            tell(number.name)

        for number in WARNINGS:
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)

    def send(self, ticket: int, run: str, message: AgentMessage) -> None:
        """Send a message to the controller. Console lines are dropped while the link is behind."""
        backlog = self._uplink.backlog
        if isinstance(message, Lines) and backlog > MAX_BACKLOG_BYTES:
            self._skipped += len(message.lines)
            return
        if self._skipped and backlog < MAX_BACKLOG_BYTES / 2:
            note = Lines("runward", True, [fell_behind(self._skipped)])
            self._uplink.send(FromAgent(ticket, run, note))
            self._skipped = 0
        self._uplink.send(FromAgent(ticket, run, message))

    def open(self, path: Path, heading: str | None, send: Callable[[AgentMessage], None]) -> Sink:
        """Open a log or, with no heading, a metrics file."""
        if self.relays:
            return _RelayedFile(str(path.relative_to(self.root)), heading, send)
        return open_sink(path, heading, self.root)

    def check_lease(self, *, must_know: bool = False) -> None:
        """Return only if this agent may still write to the run."""
        exit_if_replaced(self._config, must_know=must_know)


class _RelayedFile:
    """A `Sink` whose data the controller writes, for a node that can't see the run's folder."""

    def __init__(
        self, path: str, heading: str | None, send: Callable[[AgentMessage], None]
    ) -> None:
        self._path, self._heading, self._send = path, heading, send
        self._opens = True

    def write(self, data: bytes) -> None:
        self._send(Written(self._path, data, self._opens, self._heading))
        self._opens = False

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def open_sink(path: Path, heading: str | None, root: Path) -> Sink:
    return MetricsFile(path, root) if heading is None else LogFile(path, heading)


def exit_if_replaced(config: AgentConfig, *, must_know: bool = False) -> None:
    """End this agent if a new controller, or a later start of its job, has taken the run over.

    If the storage fails, that is unknown. Only a commit must then wait for an answer.
    """
    try:
        if config.fence and not fence.stands(config.fence):
            exit_agent()
    except OSError:
        if must_know:
            raise


def exit_agent(code: int = 0) -> NoReturn:
    """End this agent, after all that it has started."""
    at_exit.close()
    processes.kill_children()  # The first fork server starts before any `NodeContext` exists.
    os._exit(code)


def crash(_: object, context: dict[str, Any]) -> None:
    """Exit after an uncaught error, as nothing can be trusted. The controller sees a lost agent."""
    error = context.get("exception") or RuntimeError(context["message"])
    code = error.errno if isinstance(error, OSError) else None
    with suppress(OSError):
        if isinstance(error, RunwardError) or code in (*files.PASSING, errno.ENOSPC, errno.EDQUOT):
            print(f"runward: {error}", file=sys.stderr, flush=True)
        else:
            traceback.print_exception(error)
    exit_agent(STORAGE_FAILED if code in files.PASSING else 1)
