"""The lead agent's real surroundings: its node, the other nodes' agents, and the run's storage."""

import asyncio
import socket
import time
from functools import partial
from random import Random
from typing import TYPE_CHECKING, NoReturn

from runward._agent.fork_servers import ForkServers
from runward._agent.lead import ControllerLink, LeadAgent
from runward._agent.node import NodeContext, exit_agent
from runward._agent.node_workers import Spawner, start_workers
from runward._core.instructions import JoinGroup
from runward._core.pool.messages import AgentsUp
from runward._model.faults import Fault
from runward._model.spec import TrainSpec
from runward._protocol.channel import Channel, OpenChannel
from runward._protocol.nodes import Leaving, Signal
from runward._store.checkpoints.bucket import Listener
from runward._store.checkpoints.store import CheckpointStore, store_for
from runward._store.folder import Folder

if TYPE_CHECKING:
    from runward._agent.peers import Peer


async def lead(link: ControllerLink, servers: ForkServers) -> NoReturn:
    await LeadAgent(link, LeadNode(link, servers)).run()


class LeadNode(NodeContext):
    """The `LeadHost` of a real process."""

    clock = staticmethod(time.monotonic)

    def __init__(self, link: ControllerLink, servers: ForkServers) -> None:
        super().__init__(link.config, servers, link)
        self._link, self.random = link, Random()

    async def connect(self, lead: LeadAgent) -> tuple[list[Spawner], AgentsUp]:
        self._lead = lead
        self.listen_for_warnings(lead.on_signal)
        spawners: list[Spawner] = [partial(start_workers, self)]
        sizes, names = [self.size], [self.name]
        if followers := self._link.config.nodes - 1:
            from runward._agent.peers import accept_followers  # One node need not load this.

            with self._link.listen() as (listener, secret):
                peers = await accept_followers(listener, secret, followers, self, self)
            if isinstance(peers, Fault):
                lead.give_up(peers)
            spawners += [peer.start_workers for peer in peers]
            sizes += [peer.present.result().size for peer in peers]
            names += [peer.present.result().name for peer in peers]
        return spawners, AgentsUp(tuple(sizes), tuple(names), self._take_guests())

    async def reach(self, order: JoinGroup) -> OpenChannel:
        from runward._agent.handshake import connect_to_lead

        sock = await connect_to_lead(order.address, self._link.secret_of(order.home))
        return self._channel_on(sock)

    def on_notice(self, peer: "Peer", notice: Signal | Leaving) -> None:
        assert isinstance(notice, Signal)
        self._lead.on_signal(notice.name)

    def on_lost(self, peer: "Peer", fault: Fault) -> None:
        self._lead.on_lost(fault, peer.present.result().node if peer.present.done() else None)

    def _take_guests(self) -> tuple[str, int] | None:
        if (listening := self._link.listen_for_guests()) is None:
            return None
        from runward._agent.handshake import accept_agents

        (listener, host, secret), guests = listening, self._lead.guests
        self._accepting = asyncio.create_task(
            accept_agents(listener, secret, lambda sock: guests.admit(self._channel_on(sock)))
        )
        self._accepting.add_done_callback(asyncio.Task.result)
        return host, listener.getsockname()[1]

    def _channel_on(self, sock: socket.socket) -> OpenChannel:
        """A connection within this machine says nothing of how others reach it."""
        own = sock.getsockname()[0]
        self.address = self.address if own.startswith("127.") else own
        return partial(Channel, sock)

    def store_for(self, run: str, spec: TrainSpec, on_setback: Listener) -> CheckpointStore:
        return store_for(Folder(self.root, run), spec, on_setback)

    def exit(self, status: int) -> NoReturn:
        exit_agent(status)
