"""The lead agent's connections to the agents on the other nodes."""

import asyncio
import itertools
import socket
from collections.abc import Callable
from functools import partial
from typing import Protocol

import msgspec
from msgspec.structs import replace

from runward._agent.handshake import accept_agents
from runward._agent.node import NodeContext
from runward._agent.node_workers import DUMP_WAIT_S, OnEvents, SendOrder
from runward._core.group.messages import Exited, Gone, StopWorkers
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.reasons import Why
from runward._protocol.channel import Channel, OpenChannel
from runward._protocol.controller import AgentMessage, FromAgent
from runward._protocol.nodes import (
    AskDumps,
    Dumps,
    FromFollower,
    FromWorkers,
    Leaving,
    NotNeeded,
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
    """Is told when another node's agent receives a warning signal, is leaving, or is lost."""

    def on_notice(self, peer: "Peer", notice: Signal | Leaving) -> None: ...
    def on_lost(self, peer: "Peer", fault: Fault) -> None: ...


class Peer:
    """The lead agent's handle on the agent of one other node."""

    def __init__(
        self,
        open_channel: OpenChannel,
        pass_on: Callable[[int, str, AgentMessage], None],
        listener: PeerListener,
    ) -> None:
        """`pass_on` takes the node's messages for the controller."""
        self._pass_on, self._listener = pass_on, listener
        self._fault: Fault | None = None
        self._loop = asyncio.get_running_loop()
        self.present: asyncio.Future[Present] = self._loop.create_future()
        self._ids = itertools.count()
        self._pending: dict[int, tuple[OnEvents, set[int]]] = {}
        """Each set of workers' listener, and what is awaited: ranks, and `~number` for dumps."""
        self._channel = open_channel(_FROM_FOLLOWER, self._on_messages, self._lose)

    @property
    def is_lost(self) -> bool:
        return self._fault is not None

    def start_workers(self, request: StartWorkers, on_events: OnEvents) -> SendOrder:
        workers_id = next(self._ids)
        self._pending[workers_id] = on_events, set(request.ranks)
        if self._fault:
            self._loop.call_soon(self._end_workers, workers_id, self._fault)
        self._channel.send(ToWorkers(workers_id, request))
        return partial(self._send_order, workers_id, on_events)

    def hang_up(self, *, is_let_go: bool) -> None:
        """For a guest node. One that `is_let_go` ends its job, and any other awaits orders."""
        if is_let_go:
            self._channel.send(NotNeeded())
        self._lose()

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
                    self._pass_on(ticket, run, inner)
                case Present():
                    self.present.set_result(message)
                case Signal() | Leaving():
                    self._listener.on_notice(self, message)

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
        """The listener hears first, so that no restart counts on this node."""
        if self._fault is None:
            name = self.present.result().name if self.present.done() else ""
            message = f"the agent on {name or 'a node'} {how}"
            self._fault = Fault(Kind.LOST, Exit.NODE_FAILURE, message, node=name)
            self._channel.close()
            self._listener.on_lost(self, self._fault)
            for workers_id in list(self._pending):
                self._end_workers(
                    workers_id, replace(self._fault, message=Why.LOST_WITH_NODE(node=name))
                )

    def _end_workers(self, workers_id: int, fault: Fault) -> None:
        ranks = sorted(rank for rank in self._pending[workers_id][1] if rank >= 0)
        self._on_worker_events(workers_id, [*(Exited(x, fault) for x in ranks), *map(Gone, ranks)])


async def accept_followers(
    listener: socket.socket, secret: bytes, count: int, context: NodeContext, lead: PeerListener
) -> list[Peer] | Fault:
    """Wait for this many followers, stop listening, and return them in their nodes' order."""
    arrived: asyncio.Queue[Peer] = asyncio.Queue()

    def admit(sock: socket.socket) -> None:
        context.address = sock.getsockname()[0]
        peer = Peer(partial(Channel, sock), context.send, lead)
        peer.present.add_done_callback(lambda _: arrived.put_nowait(peer))

    accepting = asyncio.create_task(accept_agents(listener, secret, admit))
    peers: list[Peer] = []
    try:
        async with asyncio.timeout(CONNECT_WAIT_S):
            while len(peers) < count:
                peers.append(await arrived.get())
    except TimeoutError:
        missing = f"{count - len(peers)} of the {count + 1} nodes' agents"
        message = f"{missing} did not reach {context.name} within {duration(CONNECT_WAIT_S)}"
        return Fault(Kind.LOST, Exit.NODE_FAILURE, message)
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])
    return sorted(peers, key=lambda peer: peer.present.result().node)
