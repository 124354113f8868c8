"""One node, as its agent knows it: what it has, and the ways to the run's folder and controller."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Protocol

from runward._agent.fork_servers import Servers
from runward._agent.output import MAX_BACKLOG_BYTES, LogFile, Sink, fell_behind
from runward._core.pool.placement import Node
from runward._model.errors import RunwardError
from runward._os import hardware, processes
from runward._os.hardware import LOOPBACK
from runward._protocol.controller import AgentConfig, AgentMessage, FromAgent, Lines, Written
from runward._store.metrics import MetricsFile

at_end = ExitStack()


class Uplink(Protocol):
    """Towards the controller."""

    @property
    def backlog(self) -> int: ...

    def send(self, message: FromAgent) -> None: ...


class NodeContext:
    def __init__(self, charter: AgentConfig, servers: Servers, uplink: Uplink) -> None:
        self._charter, self.servers, self._uplink = charter, servers, uplink
        self.root = Path(charter.root)
        self.name = charter.name or os.uname().nodename
        self.address = LOOPBACK
        """By which the other nodes reach this one."""
        self._skipped = 0
        at_end.callback(servers.close)

    @cached_property
    def gpus(self) -> tuple[str, ...]:
        return tuple(hardware.gpus()) if self._charter.gpus is None else self._charter.gpus

    @property
    def size(self) -> Node:
        cpus = self._charter.cpus
        return Node(hardware.cores() if cpus is None else cpus, len(self.gpus))

    def tell(self, ticket: int, run: str, message: AgentMessage) -> None:
        backlog = self._uplink.backlog
        if isinstance(message, Lines) and backlog > MAX_BACKLOG_BYTES:
            self._skipped += len(message.lines)
            return
        if self._skipped and backlog < MAX_BACKLOG_BYTES / 2:
            note = Lines("runward", True, [fell_behind(self._skipped)])
            self._uplink.send(FromAgent(ticket, run, note))
            self._skipped = 0
        self._uplink.send(FromAgent(ticket, run, message))

    def open(self, path: Path, heading: str | None, tell: Callable[[AgentMessage], None]) -> Sink:
        """A log or, with no heading, a metrics file."""
        if self._charter.relays:
            return _Relay(str(path.relative_to(self.root)), heading, tell)
        return open_sink(path, heading)

    def check_lease(self) -> None:
        """Returns only if this agent may still write to the run."""
        if self._charter.successor and os.access(self._charter.successor, os.F_OK):
            end()


class _Relay:
    def __init__(
        self, path: str, heading: str | None, tell: Callable[[AgentMessage], None]
    ) -> None:
        self._path, self._heading, self._tell = path, heading, tell
        self._opens = True

    def write(self, data: bytes) -> None:
        self._tell(Written(self._path, data, self._opens, self._heading))
        self._opens = False

    def close(self) -> None:
        pass


def open_sink(path: Path, heading: str | None) -> Sink:
    return MetricsFile(path) if heading is None else LogFile(path, heading)


def end(code: int = 0) -> NoReturn:
    """End this agent, after all that it has started."""
    at_end.close()
    processes.kill_children()  # The first fork server may be older than any station.
    os._exit(code)


def crash(_: object, context: dict[str, Any]) -> None:
    """After a bug of ours nothing can be trusted. The controller will see a lost agent."""
    error = context.get("exception") or RuntimeError(context["message"])
    with suppress(OSError):
        if isinstance(error, RunwardError):
            print(f"runward: {error}", file=sys.stderr, flush=True)
        else:
            traceback.print_exception(error)
    end(1)
