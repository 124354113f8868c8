"""The agent on any node but an allocation's first."""

import asyncio
import socket
from functools import partial

import msgspec

from runward._agent.fork_servers import ForkServers
from runward._agent.handshake import shake_hands
from runward._agent.node import NodeContext, exit_agent
from runward._agent.node_workers import NodeWorkers
from runward._model.errors import RunwardError
from runward._protocol.channel import Channel
from runward._protocol.controller import AgentConfig
from runward._protocol.nodes import (
    AskDumps,
    Dumps,
    FromWorkers,
    Present,
    Signal,
    StartWorkers,
    ToWorkers,
    WorkersEvent,
)

_TO_WORKERS = msgspec.msgpack.Decoder(ToWorkers)


async def follow(config: AgentConfig, servers: ForkServers) -> None:
    """Connect to the lead agent, and from then on perform its orders."""
    assert config.lead is not None
    host, port = config.lead.host, config.lead.port
    sock = socket.socket()
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, (host, port))
        await shake_hands(sock, config.secret, leads=False)
    except OSError as error:
        raise RunwardError(
            f"can't reach the first node's agent at {host}:{port}: {error}"
        ) from None
    FollowerAgent(sock, config, servers)


class FollowerAgent:
    """Starts and stops this node's workers for the lead agent, and ends when the lead does."""

    def __init__(self, sock: socket.socket, config: AgentConfig, servers: ForkServers) -> None:
        address = sock.getsockname()[0]
        self._lead = Channel(sock, _TO_WORKERS, self._on_messages, exit_agent)
        self._context = NodeContext(config, servers, self._lead)
        self._context.address = address
        self._workers: dict[int, NodeWorkers] = {}
        self._lead.send(Present(config.node, self._context.name, self._context.size))
        self._context.listen_for_warnings(lambda name: self._lead.send(Signal(name)))

    def _on_messages(self, messages: list[ToWorkers]) -> None:
        for message in messages:
            workers_id, order = message.workers_id, message.order
            if isinstance(order, StartWorkers):
                self._workers[workers_id] = NodeWorkers(
                    self._context, order, partial(self._on_events, workers_id)
                )
            elif workers_id in self._workers:
                self._workers[workers_id].handle(order)
            elif isinstance(order, AskDumps):
                self._lead.send(FromWorkers(workers_id, [Dumps(order.number, {})]))

    def _on_events(self, workers_id: int, events: list[WorkersEvent]) -> None:
        self._lead.send(FromWorkers(workers_id, events))
        if workers_id in self._workers and self._workers[workers_id].is_gone:
            del self._workers[workers_id]
