"""Starting an agent that has a socket to its controller or Ray actor, and ends when that closes."""

import asyncio
import socket
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import msgspec

from runward._agent.fork_servers import ForkServers
from runward._agent.lead import Replayed
from runward._agent.lead_node import lead
from runward._agent.node import at_exit, exit_agent
from runward._core.group.lead import JobLimits, Notice
from runward._os.suspension import Watchdog
from runward._protocol.channel import Channel
from runward._protocol.controller import AgentConfig, ToAgent
from runward._store import files

_LOOK_S = 2.0
"""With no orders, the lead agent checks its lease and its limits this often."""
_TO_AGENT = msgspec.msgpack.Decoder(ToAgent)


async def serve(servers: ForkServers, *arguments: str) -> None:
    config = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=AgentConfig)
    link = SocketLink(socket.socket(fileno=int(arguments[0])), config)
    if config.relays:
        at_exit.callback(files.remove_tree, Path(config.root).parent)
    if config.actor_pid:
        Watchdog(config.actor_pid).start()
    if config.node == 0:
        await lead(link, servers)
    else:
        from runward._agent.follower import follow

        await follow(config, servers)


class SocketLink(Channel):
    """A `ControllerLink` over a socket. A follower has one too, only to end when it closes."""

    limits = JobLimits()
    has_controller = True
    notice, warning = Notice(), None

    def __init__(self, sock: socket.socket, config: AgentConfig) -> None:
        super().__init__(sock, _TO_AGENT, self._keep, exit_agent)
        self.config = config
        self._orders: list[ToAgent] = []
        self._has_orders = asyncio.Event()

    def listen(self) -> nullcontext[tuple[socket.socket, bytes]]:
        assert self.config.listener_fd is not None
        return nullcontext((socket.socket(fileno=self.config.listener_fd), self.config.secret))

    def listen_for_guests(self) -> tuple[socket.socket, str, bytes] | None:
        if not (host := self.config.guest_host):
            return None
        return socket.create_server((host, 0), backlog=socket.SOMAXCONN), host, self.config.secret

    def secret_of(self, home: str) -> bytes:
        return self.config.secret

    async def ask_notice(self) -> Notice:
        return self.notice

    def replay(self) -> list[Replayed]:
        return []

    async def receive(self) -> list[ToAgent]:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_S):
                await self._has_orders.wait()
        self._has_orders.clear()
        orders, self._orders = self._orders, []
        return orders

    def _keep(self, orders: list[ToAgent]) -> None:
        self._orders += orders
        self._has_orders.set()
