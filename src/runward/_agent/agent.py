"""The lead agent: it hosts an allocation's groups and validations, on its node and on others."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from runward._agent.group import Group
from runward._agent.node import NodeContext
from runward._agent.node_workers import Host, start_workers
from runward._agent.validation import Validation
from runward._core import instructions as i
from runward._core.events import FromGroup, GroupEnded, Reported, ValidationGone
from runward._core.group.messages import Suspend, Vacate
from runward._core.pool.messages import AgentsLeaving, AgentsUp
from runward._model.faults import Fault
from runward._model.records import ROOT
from runward._protocol.controller import AskStacks, Stacks, ToAgent

if TYPE_CHECKING:
    from runward._agent.peers import Peer


class Agent:
    def __init__(self, station: NodeContext, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called when a tenant has left, or has begun to wait for a verdict."""
        self._station, self._on_change = station, on_change
        self._hosts: list[Host] = [partial(start_workers, station)]
        self._groups: dict[int, Group] = {}
        self._validations: dict[int, Validation] = {}
        self._unjudged: dict[int, int] = {}
        """The report on which a group waits for a verdict, by ticket."""
        self.is_vacating = self.has_suspended = False

    @property
    def is_empty(self) -> bool:
        return not self._groups and not self._validations

    def open(self, peers: Sequence["Peer"] = ()) -> None:
        """Tell the controller that the agents have met, and what their nodes have."""
        self._hosts += peers
        sizes = (peer.present.result().size for peer in peers)
        self._station.tell(0, ROOT, AgentsUp((self._station.size, *sizes)))

    def obey(self, message: ToAgent) -> None:
        """An order may cross the news that its group or validation has ended."""
        ticket, group = message.ticket, self._groups.get(message.ticket)
        tell = partial(self._station.tell, ticket, message.run)
        match message.order:
            case i.StartGroup() if self.is_vacating:
                tell(FromGroup(1, GroupEnded()))
            case i.StartValidation(manifest=manifest) if self.is_vacating:
                tell(ValidationGone(manifest.index))
            case i.StartGroup():
                self.take_up(message, (), None)
            case i.StartValidation():
                report = partial(self._pass_on, ticket, message.run)
                self._validations[ticket] = Validation(self._hosts, message, report)
            case i.CancelValidation(_, grace_s) if ticket in self._validations:
                self._validations[ticket].cancel(grace_s)
            case AskStacks() if group is None:
                tell(Stacks(""))
            case AskStacks() if group is not None:
                group.dump_stacks(lambda text: tell(Stacks(text)))
            case order if group is not None and isinstance(order, i.GroupOrder):
                group.feed([order])

    def take_up(self, message: ToAgent, told: Sequence[FromGroup], cause: Fault | None) -> None:
        report = partial(self._pass_on, message.ticket, message.run)
        self._groups[message.ticket] = Group(self._station, self._hosts, message, report)
        self._groups[message.ticket].start(told, cause)

    def warn(self, signal: str) -> None:
        for group in list(self._groups.values()):
            group.feed([i.WarnGroup(signal)])

    def vacate(self, vacate: Vacate) -> None:
        if not self.is_vacating:
            self.is_vacating = True
            self._station.tell(0, ROOT, AgentsLeaving())
        for validation in self._validations.values():
            validation.vacate(vacate.notice_s)
        for group in list(self._groups.values()):
            group.feed([vacate])

    def waive_verdicts(self) -> None:
        """With no controller to judge them, workers go on and don't sit idle."""
        while self._unjudged:
            ticket, report = self._unjudged.popitem()
            self._groups[ticket].feed([i.Proceed(report)])

    def _pass_on(self, ticket: int, run: str, word: FromGroup | ValidationGone | Suspend) -> None:
        if isinstance(word, Suspend):
            self.has_suspended = True
        else:
            self._station.tell(ticket, run, word)
        match word:
            case FromGroup(news=Reported(row)):
                self._unjudged[ticket] = row.report
            case FromGroup(news=GroupEnded()) | Suspend():
                del self._groups[ticket]
                self._unjudged.pop(ticket, None)
            case ValidationGone():
                del self._validations[ticket]
            case _:
                return
        asyncio.get_running_loop().call_soon(self._on_change)
