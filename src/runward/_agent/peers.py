"""The lead agent's connections to the agents on the other nodes."""

import asyncio
import itertools
import socket
from functools import partial
from typing import Protocol

import msgspec

from runward._agent.handshake import shake_hands
from runward._agent.node import NodeContext
from runward._agent.node_workers import DUMP_WAIT_S, OnEvents, SendOrder
from runward._core.group.messages import Gone, StopWorkers
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._protocol.channel import Channel
from runward._protocol.controller import FromAgent
from runward._protocol.nodes import (
    AskDumps,
    Dumps,
    FromFollower,
    FromWorkers,
    Present,
    Signal,
    StartWorkers,
    ToWorkers,
    WorkersEvent,
    WorkersOrder,
)
from runward._values.words import duration

CONNECT_WAIT_S = 300.0
"""How long the lead waits for the slowest node, which may be loading a container."""

DUMPS_WAIT_S = 2 * DUMP_WAIT_S + 4.0
"""After this long, a node's workers count as having given no stacks."""

STOP_WAIT_S = 60.0
"""A node whose workers outlast their grace period by this much is lost. Slurm waits as long."""

_FROM_FOLLOWER = msgspec.msgpack.Decoder(FromFollower)


class PeerListener(Protocol):
    """Is told when another node's agent receives a warning signal, or is lost."""

    def on_signal(self, name: str) -> None: ...
    def on_lost(self, fault: Fault) -> None: ...


class Peer:
    """The lead agent's handle on the agent of one other node."""

    def __init__(self, sock: socket.socket, context: NodeContext, lead: PeerListener) -> None:
        self._context, self._lead = context, lead
        self._loop = asyncio.get_running_loop()
        self.present: asyncio.Future[Present] = self._loop.create_future()
        self._ids = itertools.count()
        self._pending: dict[int, tuple[OnEvents, set[int]]] = {}
        """Each set of workers' listener, and what is awaited: ranks, and `~number` for dumps."""
        self._channel = Channel(sock, _FROM_FOLLOWER, self._on_messages, self._lose)

    def start_workers(self, request: StartWorkers, on_events: OnEvents) -> SendOrder:
        workers_id = next(self._ids)
        ranks = range(request.first_rank, request.first_rank + len(request.grant.gpus))
        self._pending[workers_id] = on_events, set(ranks)
        self._channel.send(ToWorkers(workers_id, request))
        return partial(self._send_order, workers_id, on_events)

    def _send_order(self, workers_id: int, on_events: OnEvents, order: WorkersOrder) -> None:
        if isinstance(order, AskDumps):
            self._pending.setdefault(workers_id, (on_events, set()))[1].add(~order.number)
            none: list[WorkersEvent] = [Dumps(order.number, {})]
            self._loop.call_later(DUMPS_WAIT_S, self._on_worker_events, workers_id, none)
        elif isinstance(order, StopWorkers):
            self._loop.call_later(order.grace_s + STOP_WAIT_S, self._expect_gone, workers_id)
        self._channel.send(ToWorkers(workers_id, order))

    def _on_messages(self, messages: list[FromFollower]) -> None:
        for message in messages:
            match message:
                case FromWorkers(workers_id, events):
                    self._on_worker_events(workers_id, events)
                case FromAgent(ticket, run, inner):
                    self._context.send(ticket, run, inner)
                case Present():
                    self.present.set_result(message)
                case Signal(name):
                    self._lead.on_signal(name)

    def _on_worker_events(self, workers_id: int, events: list[WorkersEvent]) -> None:
        """Pass events on. A request for stacks is answered once, with none if the node is late."""
        if workers_id not in self._pending:
            return
        on_events, owed = self._pending[workers_id]
        events = [x for x in events if not isinstance(x, Dumps) or ~x.number in owed]
        for event in events:
            if isinstance(event, Gone | Dumps):
                owed.discard(event.rank if isinstance(event, Gone) else ~event.number)
        if not owed:
            del self._pending[workers_id]
        on_events(events)

    def _expect_gone(self, workers_id: int) -> None:
        if workers_id in self._pending and max(self._pending[workers_id][1]) >= 0:
            self._lose(f"did not stop its workers within {duration(STOP_WAIT_S)}")

    def _lose(self, how: str = "was lost") -> None:
        name = self.present.result().name if self.present.done() else ""
        message = f"the agent on {name or 'a node'} {how}"
        self._lead.on_lost(Fault(Kind.LOST, Exit.NODE_FAILURE, message, node=name))


async def accept_followers(
    listener: socket.socket, secret: bytes, count: int, context: NodeContext, lead: PeerListener
) -> list[Peer]:
    """Wait for this many followers, stop listening, and return them in their nodes' order."""
    loop = asyncio.get_running_loop()
    arrived: asyncio.Queue[Peer] = asyncio.Queue()

    async def admit(sock: socket.socket) -> None:
        try:
            await shake_hands(sock, secret, leads=True)
        except OSError:
            sock.close()
            return
        context.address = sock.getsockname()[0]
        peer = Peer(sock, context, lead)
        await peer.present
        arrived.put_nowait(peer)

    async def accept() -> None:
        while True:
            sock, _ = await loop.sock_accept(listener)
            tasks.append(loop.create_task(admit(sock)))

    listener.setblocking(False)
    tasks = [loop.create_task(accept())]
    peers: list[Peer] = []
    try:
        async with asyncio.timeout(CONNECT_WAIT_S):
            while len(peers) < count:
                peers.append(await arrived.get())
    except TimeoutError:
        missing = f"{count - len(peers)} of the {count + 1} nodes' agents"
        message = f"{missing} did not reach {context.name} within {duration(CONNECT_WAIT_S)}"
        lead.on_lost(Fault(Kind.LOST, Exit.NODE_FAILURE, message))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        listener.close()
    return sorted(peers, key=lambda peer: peer.present.result().node)
