"""The lead agent, which is the agent on an allocation's first node."""

import asyncio
import socket
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, NoReturn, Protocol

from runward._agent.group import Group, GroupHost
from runward._agent.node import Uplink
from runward._agent.node_workers import Spawner
from runward._agent.validation import ValidationRunner
from runward._core import instructions as i
from runward._core.events import FromGroup, GroupEnded, ValidationGone
from runward._core.group.lead import ExitPolicy, JobLimits, Notice, answer_unasked
from runward._core.group.messages import LetGo, NodeLost, Suspend, Vacate
from runward._core.pool.faults import VACATED
from runward._core.pool.messages import AgentsLeaving, AgentsUp, NodeGone
from runward._core.pool.placement import Grants
from runward._model.faults import Fault
from runward._model.records import ROOT
from runward._protocol.channel import OpenChannel
from runward._protocol.controller import AgentConfig, AskStacks, Dismiss, Stacks, ToAgent
from runward._protocol.nodes import Leaving, Signal

if TYPE_CHECKING:
    from runward._agent.guests import Guests
    from runward._agent.joining import Joining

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
    def notice(self) -> Notice:
        """What the scheduler said when the job started."""

    @property
    def warning(self) -> Notice | None:
        """What it said when it warned the job of its time limit or its preemption, if it has."""

    async def ask_notice(self) -> Notice:
        """Ask the scheduler now."""

    def listen(self) -> AbstractContextManager[tuple[socket.socket, bytes]]:
        """Give the socket that the other nodes' agents will connect to, and their secret."""

    def listen_for_guests(self) -> tuple[socket.socket, str, bytes] | None:
        """The same for other allocations, with the host's name, if this is for an elastic group."""

    def secret_of(self, home: str) -> bytes:
        """What the lead agent of that allocation asks of its guests."""

    def replay(self) -> Iterable[Replayed]:
        """Return the orders that were sent before this agent started, and still hold."""

    async def receive(self) -> list[ToAgent]:
        """Wait for orders. It returns every few seconds at the latest, perhaps with none."""


class LeadHost(GroupHost, Protocol):
    """All that a lead agent reaches besides its controller. A simulation replaces it."""

    def clock(self) -> float: ...

    async def connect(self, lead: "LeadAgent") -> tuple[list[Spawner], AgentsUp]:
        """Wait for all the nodes. From now on `lead` is told of signals, losses and guests."""

    async def reach(self, order: i.JoinGroup) -> OpenChannel:
        """Connect to another allocation's lead agent, or raise `OSError`."""

    def exit(self, status: int) -> NoReturn: ...


class LeadAgent:
    """Runs an allocation's groups and validations, on all its nodes, as the controller orders."""

    def __init__(self, link: ControllerLink, host: LeadHost) -> None:
        self._link, self._host = link, host
        self._policy = ExitPolicy(link.limits, host.clock())
        self._spawners: list[Spawner] = []
        self._up = AgentsUp(())
        self._has_left_group = False
        self._lost: set[int] = set()
        self._guests: Guests | None = None
        self._joining: Joining | None = None
        self._asking: asyncio.Task[None] | None = None
        self._groups: dict[int, Group] = {}
        self._validations: dict[int, ValidationRunner] = {}
        self._unasked: dict[int, i.GroupOrder] = {}
        """By ticket, the answer to a group's last question, should no controller give one."""

    async def run(self) -> NoReturn:
        self._spawners, self._up = await self._host.connect(self)
        earlier = list(self._link.replay())  # First, or an answer to `_up` could pass for stale.
        self._host.send(0, ROOT, self._up)
        self._policy.on_ready(self._host.clock())
        for replayed in earlier:
            self._handle(*replayed)
        while True:
            if vacate := self._policy.on_tick(self._host.clock(), self._link.warning):
                self._vacate(vacate, is_first=True)
            self._review()
            orders = await self._link.receive()
            # A controller that was replaced while it was suspended closes no socket.
            self._host.check_lease()
            for order in orders:
                self._handle(order)

    def on_signal(self, name: str) -> None:
        """Act on a warning signal that the agent on any node has received."""
        was_vacating = self._policy.is_vacating
        event = self._policy.on_signal(name, self._link.notice)
        if isinstance(event, Vacate):
            self._vacate(event, is_first=not was_vacating)
            self._review()
            self._asking = asyncio.create_task(self._ask_for_grace())
        elif event:
            self._feed_groups(event)

    def on_lost(self, fault: Fault, node: int | None = None) -> None:
        """Another node's agent is lost. Only an elastic group's allocation can go on."""
        goes_on = (
            self._link.limits.outlasts_nodes and self._spawners and not self._policy.is_evicted
        )
        if node is None or not goes_on:
            self.give_up(fault)
        self._lost.add(node)
        self._host.send(0, ROOT, NodeGone(node))
        if self._joining:
            self._joining.drop(node)
        self._feed_groups(NodeLost(node))

    def give_up(self, fault: Fault) -> NoReturn:
        if self._policy.is_evicted:
            self._host.exit(VACATED)
        self._host.send(0, ROOT, AgentsLeaving(fault))
        self._host.exit(1)

    @property
    def guests(self) -> "Guests":
        from runward._agent.guests import Guests  # Only an elastic group needs this loaded.

        self._guests = self._guests or Guests(self._host.send)
        return self._guests

    async def _ask_for_grace(self) -> None:
        if vacate := self._policy.on_notice(await self._link.ask_notice()):
            self._vacate(vacate, is_first=False)

    def _handle(
        self, message: ToAgent, earlier: Sequence[FromGroup] = (), cause: Fault | None = None
    ) -> None:
        """Perform an order. Its group or validation may have ended since the order was sent."""
        ticket, group = message.ticket, self._groups.get(message.ticket)
        send = partial(self._host.send, ticket, message.run)
        on_news = partial(self._on_news, ticket, message.run)
        match message.order:
            case Dismiss():
                self._policy.on_dismissed()
            case i.StartGroup() if self._policy.is_vacating or self._has_left_group:
                send(FromGroup(1, GroupEnded()))
            case i.StartValidation(manifest=manifest) if self._policy.is_vacating:
                send(ValidationGone(manifest.index))
            case i.StartGroup():
                self._groups[ticket] = Group(self._host, self._spawners, message, on_news)
                self._groups[ticket].start(earlier, cause)
                if self._groups[ticket].spec.resources.fewest:
                    self._become_home(self._groups[ticket], message.grants)
            case i.JoinGroup() as order if not self._policy.is_vacating:
                self._become_guest(order, message.grants)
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

    def _become_home(self, group: Group, grants: Grants) -> None:
        if self._joining:
            self._joining.close()
        for node, grant in grants.items():
            if node not in self._lost:
                group.add_node(node, self._spawners[node], grant, self._up.names[node])
        self.guests.serve(group)

    def _become_guest(self, order: i.JoinGroup, grants: Grants) -> None:
        from runward._agent.joining import Joining

        if self._joining and self._joining.is_active:
            if self._joining.order == order:  # A new controller has sent it again.
                return
            self._joining.close()
        self.guests.hang_up()
        alive = {node: grant for node, grant in grants.items() if node not in self._lost}
        own = self._spawners, self._up
        self._joining = Joining(order, alive, self._host.reach, own, self._leave_group)

    def _leave_group(self, fault: Fault | None) -> None:
        if not self._has_left_group:
            self._has_left_group = True
            self._policy.on_dismissed()
            self._host.send(0, ROOT, AgentsLeaving(fault))
            asyncio.get_running_loop().call_soon(self._review)

    def _vacate(self, vacate: Vacate, *, is_first: bool) -> None:
        if is_first:
            self._host.send(0, ROOT, AgentsLeaving(at_time_limit=vacate.signal is None))
        for validation in self._validations.values():
            validation.vacate(vacate.notice_s)
        self._feed_groups(vacate)

    def _feed_groups(self, event: Vacate | i.WarnGroup | NodeLost) -> None:
        if self._joining and not isinstance(event, NodeLost):
            self._joining.tell(
                Leaving(event) if isinstance(event, Vacate) else Signal(event.signal)
            )
        for group in list(self._groups.values()):
            group.feed([event])

    def _on_news(
        self, ticket: int, run: str, news: FromGroup | ValidationGone | Suspend | LetGo
    ) -> None:
        if isinstance(news, LetGo):
            self.guests.let_go(news.nodes)
        elif isinstance(news, Suspend):
            self._policy.on_suspended()
        else:
            self._host.send(ticket, run, news)
        match news:
            case FromGroup() if answer := answer_unasked(self._groups[ticket].spec, news):
                self._unasked[ticket] = answer
            case FromGroup(news=GroupEnded()) | Suspend():
                if self._groups.pop(ticket).spec.resources.fewest:
                    self.guests.serve(None)
                self._unasked.pop(ticket, None)
            case ValidationGone():
                del self._validations[ticket]
            case _:
                return
        asyncio.get_running_loop().call_soon(self._review)

    @property
    def _is_guest(self) -> bool:
        """Whether another allocation's group has workers here, or may start some."""
        joining, is_staying = self._joining, not self._policy.is_dismissed
        return joining is not None and (joining.has_workers or (joining.is_active and is_staying))

    def _review(self) -> None:
        """Release workers that wait for an absent controller, and exit if no work is to come."""
        has_controller = self._link.has_controller
        while self._unasked and not has_controller:
            ticket, answer = self._unasked.popitem()
            self._groups[ticket].feed([answer])
        is_idle = not (self._groups or self._validations or self._is_guest)
        status = self._policy.exit_status(is_idle=is_idle, has_controller=has_controller)
        if status is not None:
            self._host.send(0, ROOT, AgentsLeaving())
            self._host.exit(status)
