"""Starting an agent in a batch allocation, where it reaches its controller through files."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from runward._agent.follower import follow
from runward._agent.fork_servers import ForkServers
from runward._agent.handshake import new_secret
from runward._agent.lead import Replayed
from runward._agent.lead_node import lead
from runward._agent.node import at_exit, exit_agent, exit_if_replaced
from runward._agent.peers import CONNECT_WAIT_S
from runward._core.events import FromGroup
from runward._core.group.lead import JobLimits, Notice, orders_to_replay
from runward._core.pool.messages import AgentsLeaving, AgentsUp
from runward._model.errors import RunwardError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.records import ROOT
from runward._os import network
from runward._os.reader import Reader
from runward._os.threads import in_thread
from runward._protocol.controller import Address, AgentConfig, Display, FromAgent, ToAgent
from runward._protocol.mailbox import FORMAT, Invitation, Mailbox, poll_gap_s
from runward._store import files
from runward._store.folder import Folder
from runward._store.journal.lease import STALE_S
from runward._store.standby import StandbyFolder
from runward.schedulers._registry import allocations_of

LAST_NEWS_WAIT_S = 20.0
"""How long an agent that is leaving keeps trying to write news that the storage has refused."""
_GUESTS = "guests"


async def serve(servers: ForkServers, *arguments: str) -> None:
    folder, key = arguments
    mailbox = Mailbox(Path(folder))
    allocation = mailbox.brief
    if allocation.format > FORMAT:
        raise RunwardError(f"the runward in {sys.prefix} is not the version that submitted the job")
    node, name, given = allocations_of(allocation.scheduler).place(os.environ)
    size = allocation.node or given
    config = AgentConfig(
        allocation.root,
        allocation.fence,
        node=node if allocation.nodes > 1 else 0,
        nodes=allocation.nodes,
        name=name,
        cpus=size.cpus if size else None,
        memory_mb=size.memory_mb if size else None,
        interface=allocation.interface,
        is_evictable=not allocation.fence,
    )
    if config.node == 0:
        if allocation.fence:  # The controller holds the other end of standard input.
            Reader(os.dup(0), lambda _: None, exit_agent)
        await lead(MailboxLink(mailbox, key, config), servers)
    clock = asyncio.get_running_loop().time
    started = clock()
    while (invitation := mailbox.invitation(key)) is None:
        if (waited_s := clock() - started) > CONNECT_WAIT_S:
            raise RunwardError(f"the first node's agent has left no address in {folder}")
        await asyncio.sleep(poll_gap_s(waited_s))
    config = replace(config, lead=invitation.lead, secret=invitation.secret, fence=invitation.fence)
    await follow(config, servers)


class MailboxLink:
    """A `ControllerLink` through a mailbox. It lets the agents outlive their controller."""

    backlog = 0

    def __init__(self, mailbox: Mailbox, key: str, config: AgentConfig) -> None:
        allocation = mailbox.brief
        self._mailbox, self._key = mailbox, key
        self._allocations = allocations_of(allocation.scheduler)
        life, fence = mailbox.begin_life()
        self._news, self._asides = mailbox.news.writer(life), mailbox.asides.writer(life)
        at_exit.callback(self._write_last_news)
        self.config = replace(config, fence=config.fence or str(fence))
        self.limits = JobLimits(
            config.is_evictable,
            allocation.warning_s,
            allocation.warn_after_s,
            allocation.warning_signal,
            outlasts_nodes=allocation.is_elastic,
        )
        self._awake_time = asyncio.get_running_loop().time
        self._controller_seen_at, self._active_at = self._awake_time(), time.monotonic()
        run = Folder(Path(allocation.root))
        self._standby = StandbyFolder(run).mark("ready", mailbox.folder.parent.name)
        self._displays: list[FromAgent] = []
        """Console output and progress, which are written in batches."""

    @property
    def has_controller(self) -> bool:
        """A standby needs `STALE_S` to be sure that the last is gone, and then a while to start."""
        quiet_s = self._awake_time() - self._controller_seen_at
        return quiet_s < STALE_S or (quiet_s < 4 * STALE_S and os.path.exists(self._standby))

    @property
    def notice(self) -> Notice:
        return self._parse_notice("")

    @property
    def warning(self) -> Notice | None:
        is_warned = os.path.exists(self._mailbox.mark("warned", self._key))
        return self._parse_notice(self._mark("warned")) if is_warned else None

    async def ask_notice(self) -> Notice:
        """In a container that lacks the scheduler's commands, nothing is learned."""
        return self._parse_notice(
            await in_thread(
                subprocess.getoutput, self._allocations.notice_command, errors="replace"
            )
        )

    @contextmanager
    def listen(self) -> Iterator[tuple[socket.socket, bytes]]:
        listener, _, secret = self._invite(self._key)
        yield listener, secret
        self._mailbox.withdraw_invitation(self._key)

    def listen_for_guests(self) -> tuple[socket.socket, str, bytes] | None:
        is_our_job = self.limits.is_evictable
        return self._invite(_GUESTS) if self.limits.outlasts_nodes and is_our_job else None

    def secret_of(self, home: str) -> bytes:
        mailbox = Mailbox(Folder(Path(self.config.root)).of(home).mailbox)
        if (invitation := mailbox.invitation(_GUESTS)) is None:
            raise FileNotFoundError(f"{mailbox.folder} has no invitation")
        return invitation.secret

    def _invite(self, key: str) -> tuple[socket.socket, str, bytes]:
        host = self._chosen_address(self.config.interface) if self.config.interface else ""
        listener, secret = socket.create_server((host, 0), backlog=socket.SOMAXCONN), new_secret()
        address = Address(host or os.uname().nodename, listener.getsockname()[1])
        self._mailbox.invite(key, Invitation(address, secret, self.config.fence))
        return listener, address.host, secret

    def replay(self) -> Iterator[Replayed]:
        self._controller_seen_at = self._awake_time()
        news = [(item.ticket, item.message) for item in self._mailbox.news.read()]
        for order, earlier in orders_to_replay(self._mailbox.orders.read(), news):
            yield order, earlier, self._why_requeued() if earlier else None

    async def receive(self) -> list[ToAgent]:
        await asyncio.sleep(poll_gap_s(time.monotonic() - self._active_at))
        self._write_displays()
        if self._news.is_behind:
            self._news.flush()
        series = self._mailbox.orders
        changed_at, orders = series.changed_at, []
        with suppress(OSError):  # Training can go on through a file server's bad moment.
            orders = series.read()
        if series.changed_at != changed_at:
            self._controller_seen_at = self._awake_time()
        if orders:
            self._active_at = time.monotonic()
        return orders

    def send(self, message: FromAgent) -> None:
        if isinstance(message.message, Display):
            self._displays += [message] if self.has_controller else []
            return
        if isinstance(message.message, FromGroup):
            message = replace(message, message=replace(message.message, at=time.time()))
        self._write_displays()
        exit_if_replaced(self.config)
        self._news.send([message])
        if isinstance(message.message, AgentsUp):  # Else the job would pass for one that can't run.
            with suppress(OSError):
                files.sync(self._news.path)
                files.sync(self._mailbox.folder)
        self._active_at = time.monotonic()

    def _write_displays(self) -> None:
        displays, self._displays = self._displays, []
        if displays:
            exit_if_replaced(self.config)
            with suppress(OSError):
                self._asides.send([] if self._asides.is_behind else displays)

    def _write_last_news(self) -> None:
        until = time.monotonic() + LAST_NEWS_WAIT_S
        with suppress(OSError):
            while self._news.is_behind and time.monotonic() < until:
                time.sleep(0.1)
                self._news.flush()

    def _why_requeued(self) -> Fault:
        return self._allocations.parse_requeued(self._mark("requeued"))

    def _parse_notice(self, said: str) -> Notice:
        return self._allocations.parse_notice(self._mark("limits") + said)

    def _mark(self, kind: str) -> str:
        """Return what the job's script, which runs on this node, has noted."""
        with suppress(OSError):
            return self._mailbox.mark(kind, self._key).read_text(errors="replace")
        return ""

    def _chosen_address(self, interface: str) -> str:
        if (address := network.address_on(interface)) is None:
            has = ", ".join(f"{name} ({own})" for name, own in network.addresses())
            problem = f"{os.uname().nodename} has no interface {interface!r}, only {has}"
            fault = Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, problem)
            self.send(FromAgent(0, ROOT, AgentsLeaving(fault)))
            raise RunwardError(problem)
        return address
