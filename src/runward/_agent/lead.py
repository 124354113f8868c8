"""The lead agent, which is the agent on an allocation's first node."""

import asyncio
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NoReturn, Protocol

from runward._agent.fork_servers import ForkServers
from runward._agent.group import Group
from runward._agent.node import NodeContext, Uplink, exit_agent
from runward._agent.node_workers import Spawner, start_workers
from runward._agent.validation import ValidationRunner
from runward._core import instructions as i
from runward._core.events import FromGroup, GroupEnded, Reported, ValidationGone
from runward._core.group.lead import ExitPolicy, JobLimits
from runward._core.group.messages import Suspend, Vacate
from runward._core.pool.faults import VACATED
from runward._core.pool.messages import AgentsLeaving, AgentsUp
from runward._core.pool.placement import Node
from runward._model.faults import Fault
from runward._model.records import ROOT
from runward._protocol.controller import AgentConfig, AskStacks, Dismiss, Stacks, ToAgent
from runward._protocol.worker import WARNINGS

Replayed = tuple[ToAgent, Sequence[FromGroup], Fault | None]
"""An order and, if it starts a group that ran before, the group's news and what interrupted it."""


class ControllerLink(Uplink, Protocol):
    """The lead agent's connection to its controller: a socket, or a batch job's mailbox."""

    config: AgentConfig
    limits: JobLimits

    @property
    def has_controller(self) -> bool:
        """False while no controller is known to be alive."""

    @property
    def is_warned(self) -> bool:
        """True once the scheduler has warned of the job's time limit."""

    def listen(self) -> AbstractContextManager[tuple[socket.socket, bytes]]:
        """Give the socket that the other nodes' agents will connect to, and their secret."""

    def replay(self) -> Iterable[Replayed]:
        """Return the orders that were sent before this agent started, and still hold."""

    async def receive(self) -> list[ToAgent]:
        """Wait for orders. It returns every few seconds at the latest, perhaps with none."""


class LeadAgent:
    """Runs an allocation's groups and validations, on all its nodes, as the controller orders."""

    def __init__(self, link: ControllerLink, servers: ForkServers) -> None:
        self._link, self._context = link, NodeContext(link.config, servers, link)
        self._policy = ExitPolicy(link.limits, time.monotonic())
        self._spawners: list[Spawner] = [partial(start_workers, self._context)]
        self._groups: dict[int, Group] = {}
        self._validations: dict[int, ValidationRunner] = {}
        self._awaiting_verdict: dict[int, int] = {}
        """The report on which a group waits for the controller's verdict, by ticket."""

    async def run(self) -> NoReturn:
        for number in WARNINGS:
            asyncio.get_running_loop().add_signal_handler(number, self.on_signal, number.name)
        sizes = await self._connect_followers() if self._link.config.nodes > 1 else []
        self._context.send(0, ROOT, AgentsUp((self._context.size, *sizes)))
        self._policy.on_ready(time.monotonic())
        for replayed in self._link.replay():
            self._handle(*replayed)
        while True:
            if vacate := self._policy.on_tick(time.monotonic(), is_warned=self._link.is_warned):
                self._vacate(vacate, is_first=True)
            self._review()
            orders = await self._link.receive()
            # A controller that was replaced while it was suspended closes no socket.
            self._context.check_lease()
            for order in orders:
                self._handle(order)

    def on_signal(self, name: str) -> None:
        """Act on a warning signal that the agent on any node has received."""
        was_vacating = self._policy.is_vacating
        event = self._policy.on_signal(name)
        if isinstance(event, Vacate):
            self._vacate(event, is_first=not was_vacating)
            self._review()
        else:
            self._feed_groups(event)

    def on_lost(self, fault: Fault) -> NoReturn:
        """Give the allocation up, because another node's agent is lost."""
        if self._policy.is_evicted:
            exit_agent(VACATED)
        self._context.send(0, ROOT, AgentsLeaving(fault))
        exit_agent(1)

    async def _connect_followers(self) -> list[Node]:
        """Wait for the other nodes' agents, and return their nodes' sizes."""
        from runward._agent.peers import accept_followers  # One node need not load this.

        count = self._link.config.nodes - 1
        with self._link.listen() as (listener, secret):
            peers = await accept_followers(listener, secret, count, self._context, self)
        self._spawners += [peer.start_workers for peer in peers]
        return [peer.present.result().size for peer in peers]

    def _handle(
        self, message: ToAgent, earlier: Sequence[FromGroup] = (), cause: Fault | None = None
    ) -> None:
        """Perform an order. Its group or validation may have ended since the order was sent."""
        ticket, group = message.ticket, self._groups.get(message.ticket)
        send = partial(self._context.send, ticket, message.run)
        on_news = partial(self._on_news, ticket, message.run)
        match message.order:
            case Dismiss():
                self._policy.on_dismissed()
            case i.StartGroup() if self._policy.is_vacating:
                send(FromGroup(1, GroupEnded()))
            case i.StartValidation(manifest=manifest) if self._policy.is_vacating:
                send(ValidationGone(manifest.index))
            case i.StartGroup():
                self._groups[ticket] = Group(self._context, self._spawners, message, on_news)
                self._groups[ticket].start(earlier, cause)
            case i.StartValidation():
                self._validations[ticket] = ValidationRunner(self._spawners, message, on_news)
            case i.CancelValidation(_, grace_s) if ticket in self._validations:
                self._validations[ticket].cancel(grace_s)
            case AskStacks() if group is None:
                send(Stacks(""))
            case AskStacks() if group is not None:
                group.dump_stacks(lambda text: send(Stacks(text)))
            case order if group is not None and isinstance(order, i.GroupOrder):
                group.feed([order])

    def _vacate(self, vacate: Vacate, *, is_first: bool) -> None:
        if is_first:
            self._context.send(0, ROOT, AgentsLeaving())
        for validation in self._validations.values():
            validation.vacate(vacate.notice_s)
        self._feed_groups(vacate)

    def _feed_groups(self, event: Vacate | i.WarnGroup) -> None:
        for group in list(self._groups.values()):
            group.feed([event])

    def _on_news(self, ticket: int, run: str, news: FromGroup | ValidationGone | Suspend) -> None:
        if isinstance(news, Suspend):
            self._policy.on_suspended()
        else:
            self._context.send(ticket, run, news)
        match news:
            case FromGroup(news=Reported(row)):
                self._awaiting_verdict[ticket] = row.report
            case FromGroup(news=GroupEnded()) | Suspend():
                del self._groups[ticket]
                self._awaiting_verdict.pop(ticket, None)
            case ValidationGone():
                del self._validations[ticket]
            case _:
                return
        asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        """Release workers that wait for an absent controller, and exit if no work is to come."""
        has_controller = self._link.has_controller
        while self._awaiting_verdict and not has_controller:
            ticket, report = self._awaiting_verdict.popitem()
            self._groups[ticket].feed([i.Proceed(report)])
        is_idle = not self._groups and not self._validations
        status = self._policy.exit_status(is_idle=is_idle, has_controller=has_controller)
        if status is not None:
            self._context.send(0, ROOT, AgentsLeaving())
            exit_agent(status)
