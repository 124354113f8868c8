"""The agent of any node but the first. It hosts the crews that its lead sends, and ends with it."""

import asyncio
import socket
from functools import partial

import msgspec

from runward._agent.fork_servers import Servers
from runward._agent.handshake import shake_hands
from runward._agent.node import NodeContext, end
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
from runward._protocol.worker import WARNINGS

_TO_CREW = msgspec.msgpack.Decoder(ToWorkers)


async def follow(charter: AgentConfig, servers: Servers) -> None:
    assert charter.lead is not None
    host, port = charter.lead.host, charter.lead.port
    sock = socket.socket()
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, (host, port))
        await shake_hands(sock, charter.secret, leads=False)
    except OSError as error:
        raise RunwardError(
            f"can't reach the first node's agent at {host}:{port}: {error}"
        ) from None
    Follower(sock, charter, servers)


class Follower:
    def __init__(self, sock: socket.socket, charter: AgentConfig, servers: Servers) -> None:
        address = sock.getsockname()[0]
        self._lead = Channel(sock, _TO_CREW, self._obey, end)
        self._station = NodeContext(charter, servers, self._lead)
        self._station.address = address
        self._crews: dict[int, NodeWorkers] = {}
        self._lead.send(Present(charter.node, self._station.name, self._station.size))
        for number in WARNINGS:
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(number, self._lead.send, Signal(number.name))

    def _obey(self, messages: list[ToWorkers]) -> None:
        for message in messages:
            number, order = message.crew, message.order
            if isinstance(order, StartWorkers):
                self._crews[number] = NodeWorkers(
                    self._station, order, partial(self._pass_on, number)
                )
            elif number in self._crews:
                self._crews[number].obey(order)
            elif isinstance(order, AskDumps):
                self._lead.send(FromWorkers(number, [Dumps(order.number, {})]))

    def _pass_on(self, number: int, events: list[WorkersEvent]) -> None:
        self._lead.send(FromWorkers(number, events))
        if number in self._crews and self._crews[number].is_gone:
            del self._crews[number]
