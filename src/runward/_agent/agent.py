"""The agent: hosts the groups and validations of one controller on this node."""

import asyncio
import os
import socket
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from runward._agent import processes
from runward._agent.channel import Channel
from runward._agent.group import Group
from runward._agent.output import MAX_BACKLOG_BYTES, fell_behind
from runward._agent.processes import ServerProcess
from runward._agent.protocol import WARNINGS, Aside, AskStacks, FromAgent, Lines, Stacks, ToAgent
from runward._agent.servers import Servers
from runward._agent.validation import Validation
from runward._core import instructions as i
from runward._core.events import FromGroup, GroupEnded, ValidationGone
from runward._store.folder import Folder


def serve(fd: int, root: str, successor: str, first_server: ServerProcess) -> None:
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(_crash)
    loop.call_soon(Agent, socket.socket(fileno=fd), Path(root), successor, Servers(first_server))
    loop.run_forever()


class Agent:
    def __init__(
        self, controller: socket.socket, root: Path, successor: str, servers: Servers
    ) -> None:
        self._root, self._successor = root, successor
        self.servers = servers
        self._groups: dict[str, Group] = {}
        self._validations: dict[tuple[str, int], Validation] = {}
        self._skipped = 0
        self._controller = Channel(controller, msgspec.msgpack.Decoder(ToAgent), self._obey, _end)
        for number in WARNINGS:
            asyncio.get_running_loop().add_signal_handler(number, self._warn, number.name)

    def tell(self, folder: Folder, message: FromGroup | ValidationGone | Aside) -> None:
        match message:
            case Lines(lines=lines) if self._controller.backlog > MAX_BACKLOG_BYTES:
                self._skipped += len(lines)
                return
            case FromGroup(news=GroupEnded()):
                del self._groups[folder.run]
            case ValidationGone(index):
                del self._validations[folder.run, index]
        if self._skipped and self._controller.backlog < MAX_BACKLOG_BYTES / 2:
            note = fell_behind(self._skipped)
            self._controller.send(FromAgent(folder.run, Lines("runward", True, [note])))
            self._skipped = 0
        self._controller.send(FromAgent(folder.run, message))

    def check_lease(self) -> None:
        if os.access(self._successor, os.F_OK):
            _end()

    def _obey(self, messages: list[ToAgent]) -> None:
        for message in messages:
            self._follow(Folder(self._root, message.run), message)

    def _follow(self, folder: Folder, message: ToAgent) -> None:
        """An order may cross the news that its group or validation has ended."""
        group = self._groups.get(folder.run)
        match message.order:
            case i.StartGroup() as order:
                assert message.grant is not None
                self._groups[folder.run] = Group(self, folder, order, message.grant)
                self._groups[folder.run].start()
            case i.StartValidation(manifest=manifest) as order:
                assert message.grant is not None
                validation = Validation(self, folder, order, message.grant)
                self._validations[folder.run, manifest.index] = validation
            case i.CancelValidation(index, grace_s):
                if (folder.run, index) in self._validations:
                    self._validations[folder.run, index].cancel(grace_s)
            case AskStacks():
                if group is None:
                    self.tell(folder, Stacks(""))
                else:
                    group.dump_stacks(lambda text: self.tell(folder, Stacks(text)))
            case order if group is not None:
                group.feed([order])

    def _warn(self, signal: str) -> None:
        for group in list(self._groups.values()):
            group.feed([i.WarnGroup(signal)])


def _end(code: int = 0) -> NoReturn:
    processes.kill_children()
    os._exit(code)


def _crash(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """After a bug of ours nothing can be trusted. The controller will see a lost agent."""
    with suppress(OSError):
        traceback.print_exception(context.get("exception") or RuntimeError(context["message"]))
    _end(1)
