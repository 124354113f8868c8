"""An agent in a batch job. It hears from its controller through files, and outlives it."""

import asyncio
import os
import socket
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from runward._agent.agent import Agent
from runward._agent.follower import follow
from runward._agent.fork_servers import Servers
from runward._agent.handshake import new_secret
from runward._agent.node import NodeContext, end
from runward._agent.peers import MEET_WAIT_S, gather
from runward._core import instructions as i
from runward._core.events import FromGroup, GroupEnded, ValidationGone
from runward._core.group.attempt import PREEMPTION_NOTICE_S
from runward._core.group.messages import Vacate
from runward._core.pool.faults import VACATED
from runward._core.pool.messages import AgentsLeaving
from runward._model.errors import RunwardError
from runward._model.faults import Fault
from runward._model.records import ROOT
from runward._os.reader import Reader
from runward._protocol.controller import Address, AgentConfig, Dismiss, Display, FromAgent, ToAgent
from runward._protocol.mailbox import FORMAT, Mailbox, Meeting, poll_gap_s
from runward._protocol.worker import WARNINGS
from runward._store.journal.lease import STALE_S
from runward.schedulers._registry import allocations_of


async def serve(servers: Servers, *arguments: str) -> None:
    folder, key = arguments
    mailbox = Mailbox(Path(folder))
    brief = mailbox.brief
    if brief.format != FORMAT:
        raise RunwardError(f"the runward in {sys.prefix} is not the version that submitted the job")
    node, name, cpus = allocations_of(brief.scheduler).place(os.environ)
    charter = AgentConfig(
        brief.root, brief.successor, node=node if brief.nodes > 1 else 0, name=name
    )
    charter = replace(charter, cpus=brief.node.cpus if brief.node else cpus)
    if brief.successor and charter.node == 0:
        Reader(os.dup(0), lambda _: None, end)  # The controller holds the other end.
    if charter.node == 0:
        await BatchLead(mailbox, key, charter, servers).run()
        return
    clock = asyncio.get_running_loop().time
    started = clock()
    while (meeting := mailbox.invitation(key)) is None:
        if (waited_s := clock() - started) > MEET_WAIT_S:
            raise RunwardError(f"the first node's agent has left no word in {folder}")
        await asyncio.sleep(poll_gap_s(waited_s))
    await follow(replace(charter, lead=meeting.lead, secret=meeting.secret), servers)


class BatchLead:
    backlog = 0

    def __init__(self, mailbox: Mailbox, key: str, charter: AgentConfig, servers: Servers) -> None:
        self._mailbox, self._key, self._brief = mailbox, key, mailbox.brief
        self._life = mailbox.begin_life()
        successor = charter.successor or str(mailbox.news.path(self._life + 1))
        self._station = NodeContext(replace(charter, successor=successor), servers, self)
        self._agent = Agent(self._station, self._review)
        self._loop = asyncio.get_running_loop()
        self._started_at = self._met_at = self._active_at = time.monotonic()
        self._seen_at = self._loop.time()
        self._asides: list[FromAgent] = []
        self._is_dismissed = self._is_evicted = False

    async def run(self) -> None:
        for number in WARNINGS:
            self._loop.add_signal_handler(number, self.on_signal, number.name)
        await self._meet()
        self._met_at, self._seen_at = time.monotonic(), self._loop.time()
        self._take_up(self._mailbox.news.read(), self._mailbox.orders.read())
        while True:
            self._poll()
            await asyncio.sleep(poll_gap_s(time.monotonic() - self._active_at))

    def send(self, message: FromAgent) -> None:
        if isinstance(message.message, Display):
            self._asides += [message] if self._is_attended else []
            return
        if isinstance(message.message, FromGroup):
            message = replace(message, message=replace(message.message, at=time.time()))
        self._station.check_lease()
        self._flush_asides()
        self._mailbox.news.append(self._life, [message])
        self._active_at = time.monotonic()

    def on_signal(self, name: str) -> None:
        if name == "SIGTERM" and not self._brief.successor:
            self._is_evicted = True
            self._agent.vacate(Vacate(PREEMPTION_NOTICE_S, name))
            self._review()
        else:
            self._agent.warn(name)

    def on_lost(self, fault: Fault) -> None:
        if self._is_evicted:  # The scheduler kills the agents one by one, and no node has failed.
            end(VACATED)
        self._station.tell(0, ROOT, AgentsLeaving(fault))
        end(1)

    @property
    def _is_attended(self) -> bool:
        return self._loop.time() - self._seen_at < STALE_S

    async def _meet(self) -> None:
        peers = []
        if followers := self._brief.nodes - 1:
            listener, secret = socket.create_server(("", 0), backlog=socket.SOMAXCONN), new_secret()
            address = Address(os.uname().nodename, listener.getsockname()[1])
            self._mailbox.invite(self._key, Meeting(address, secret))
            peers = await gather(listener, secret, followers, self._station, self)
            self._mailbox.withdraw_invitation(self._key)
        self._agent.open(peers)

    def _take_up(self, news: list[FromAgent], orders: list[ToAgent]) -> None:
        """Go on with what the job's earlier lives, if any, left unfinished."""
        told: dict[int, list[FromGroup]] = defaultdict(list)
        ended = set()
        for item in news:
            match item.message:
                case FromGroup(news=GroupEnded()) | ValidationGone():
                    ended.add(item.ticket)
                case FromGroup() as numbered:
                    told[item.ticket].append(numbered)
        for message in orders:
            if message.ticket in ended:
                continue
            if isinstance(message.order, i.StartGroup) and told[message.ticket]:
                self._agent.take_up(message, told[message.ticket], self._why_requeued())
            elif not isinstance(message.order, i.WarnGroup | i.Proceed | i.ListCheckpoints):
                self._obey(message)

    def _why_requeued(self) -> Fault:
        text = ""
        with suppress(OSError):
            text = self._mailbox.mark("requeued", self._key).read_text(errors="replace")
        return allocations_of(self._brief.scheduler).parse_requeued(text)

    def _poll(self) -> None:
        mailbox, brief, now = self._mailbox, self._brief, time.monotonic()
        self._station.check_lease()
        self._flush_asides()
        changed_at, orders = mailbox.orders.changed_at, []
        with suppress(OSError):  # Training can go on through a file server's bad moment.
            orders = mailbox.orders.read()
        if mailbox.orders.changed_at != changed_at:
            self._seen_at = self._loop.time()
        for message in orders:
            self._active_at = now
            self._obey(message)
        is_late = brief.warn_after_s is not None and now - self._started_at >= brief.warn_after_s
        if not self._agent.is_vacating and (is_late or mailbox.mark("warned", self._key).exists()):
            self._agent.vacate(Vacate(0.75 * brief.warning_s, held_s=now - self._met_at))
        self._review()

    def _obey(self, message: ToAgent) -> None:
        self._is_dismissed |= isinstance(message.order, Dismiss)
        self._agent.obey(message)

    def _review(self) -> None:
        agent = self._agent
        if not self._is_attended:
            agent.waive_verdicts()
        if agent.is_empty and (self._is_dismissed or agent.is_vacating or not self._is_attended):
            self._station.tell(0, ROOT, AgentsLeaving())
            end(VACATED if agent.has_suspended else 0)

    def _flush_asides(self) -> None:
        asides, self._asides = self._asides, []
        if asides:
            with suppress(OSError):
                self._mailbox.asides.append(self._life, asides)
