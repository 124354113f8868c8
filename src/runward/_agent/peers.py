"""The lead agent's side of the agents on other nodes."""

import asyncio
import itertools
import socket
from functools import partial
from typing import Protocol

import msgspec

from runward._agent.handshake import shake_hands
from runward._agent.node import NodeContext
from runward._agent.node_workers import DUMP_WAIT_S, Hear, Obey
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

MEET_WAIT_S = 300.0
"""For the slowest node, which may be loading a container from a busy filesystem."""

DUMPS_WAIT_S = 2 * DUMP_WAIT_S + 4.0
"""Then a node's workers count as having given no stacks."""

STOP_WAIT_S = 60.0
"""A node whose workers outlast their grace period by this much is lost. Slurm waits as long."""

_FROM_FOLLOWER = msgspec.msgpack.Decoder(FromFollower)


class Lead(Protocol):
    def on_signal(self, name: str) -> None: ...
    def on_lost(self, fault: Fault) -> None: ...


class Peer:
    """A `Host`."""

    def __init__(self, sock: socket.socket, station: NodeContext, lead: Lead) -> None:
        self._station, self._lead = station, lead
        self._loop = asyncio.get_running_loop()
        self.present: asyncio.Future[Present] = self._loop.create_future()
        self._numbers = itertools.count()
        self._crews: dict[int, tuple[Hear, set[int]]] = {}
        """Those that still owe something: the ranks that aren't gone, and dumps as negatives."""
        self._channel = Channel(sock, _FROM_FOLLOWER, self._hear, self._lose)

    def __call__(self, muster: StartWorkers, hear: Hear) -> Obey:
        crew = next(self._numbers)
        ranks = range(muster.first_rank, muster.first_rank + len(muster.grant.gpus))
        self._crews[crew] = hear, set(ranks)
        self._channel.send(ToWorkers(crew, muster))
        return partial(self._order, crew, hear)

    def _order(self, crew: int, hear: Hear, order: WorkersOrder) -> None:
        if isinstance(order, AskDumps):
            self._crews.setdefault(crew, (hear, set()))[1].add(~order.number)
            none: list[WorkersEvent] = [Dumps(order.number, {})]
            self._loop.call_later(DUMPS_WAIT_S, self._hear_crew, crew, none)
        elif isinstance(order, StopWorkers):
            self._loop.call_later(order.grace_s + STOP_WAIT_S, self._expect_gone, crew)
        self._channel.send(ToWorkers(crew, order))

    def _hear(self, messages: list[FromFollower]) -> None:
        for message in messages:
            match message:
                case FromWorkers(crew, events):
                    self._hear_crew(crew, events)
                case FromAgent(ticket, run, word):
                    self._station.tell(ticket, run, word)
                case Present():
                    self.present.set_result(message)
                case Signal(name):
                    self._lead.on_signal(name)

    def _hear_crew(self, crew: int, events: list[WorkersEvent]) -> None:
        """Dumps are heard once: from the node, or as empty ones if those are late."""
        if crew not in self._crews:
            return
        hear, owed = self._crews[crew]
        events = [x for x in events if not isinstance(x, Dumps) or ~x.number in owed]
        for event in events:
            if isinstance(event, Gone | Dumps):
                owed.discard(event.rank if isinstance(event, Gone) else ~event.number)
        if not owed:
            del self._crews[crew]
        hear(events)

    def _expect_gone(self, crew: int) -> None:
        if crew in self._crews and max(self._crews[crew][1]) >= 0:
            self._lose(f"did not stop its workers within {duration(STOP_WAIT_S)}")

    def _lose(self, how: str = "was lost") -> None:
        name = self.present.result().name if self.present.done() else "a node"
        self._lead.on_lost(Fault(Kind.LOST, Exit.NODE_FAILURE, f"the agent on {name} {how}"))


async def gather(
    listener: socket.socket, secret: bytes, count: int, station: NodeContext, lead: Lead
) -> list[Peer]:
    """Wait for this many followers, and then stop listening. They are in their nodes' order."""
    loop = asyncio.get_running_loop()
    arrived: asyncio.Queue[Peer] = asyncio.Queue()

    async def admit(sock: socket.socket) -> None:
        try:
            await shake_hands(sock, secret, leads=True)
        except OSError:
            sock.close()
            return
        station.address = sock.getsockname()[0]
        peer = Peer(sock, station, lead)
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
        async with asyncio.timeout(MEET_WAIT_S):
            while len(peers) < count:
                peers.append(await arrived.get())
    except TimeoutError:
        missing = f"{count - len(peers)} of the {count + 1} nodes' agents"
        message = f"{missing} did not reach {station.name} within {duration(MEET_WAIT_S)}"
        lead.on_lost(Fault(Kind.LOST, Exit.NODE_FAILURE, message))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        listener.close()
    return sorted(peers, key=lambda peer: peer.present.result().node)
