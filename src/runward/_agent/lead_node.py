"""The lead agent's real surroundings: its node, the other nodes' agents, and the run's storage."""

import time
from functools import partial
from random import Random
from typing import NoReturn

from runward._agent.fork_servers import ForkServers
from runward._agent.lead import ControllerLink, LeadAgent
from runward._agent.node import NodeContext, exit_agent
from runward._agent.node_workers import Spawner, start_workers
from runward._core.pool.messages import AgentsUp
from runward._model.spec import TrainSpec
from runward._store.checkpoints.bucket import Listener
from runward._store.checkpoints.store import CheckpointStore, store_for
from runward._store.folder import Folder


async def lead(link: ControllerLink, servers: ForkServers) -> NoReturn:
    await LeadAgent(link, LeadNode(link, servers)).run()


class LeadNode(NodeContext):
    """The `LeadHost` of a real process."""

    clock = staticmethod(time.monotonic)

    def __init__(self, link: ControllerLink, servers: ForkServers) -> None:
        super().__init__(link.config, servers, link)
        self._link, self.random = link, Random()

    async def connect(self, lead: LeadAgent) -> tuple[list[Spawner], AgentsUp]:
        self.listen_for_warnings(lead.on_signal)
        spawners: list[Spawner] = [partial(start_workers, self)]
        sizes, names = [self.size], [self.name]
        if followers := self._link.config.nodes - 1:
            from runward._agent.peers import accept_followers  # One node need not load this.

            with self._link.listen() as (listener, secret):
                peers = await accept_followers(listener, secret, followers, self, lead)
            spawners += [peer.start_workers for peer in peers]
            sizes += [peer.present.result().size for peer in peers]
            names += [peer.present.result().name for peer in peers]
        return spawners, AgentsUp(tuple(sizes), tuple(names))

    def store_for(self, run: str, spec: TrainSpec, on_setback: Listener) -> CheckpointStore:
        return store_for(Folder(self.root, run), spec, on_setback)

    def exit(self, status: int) -> NoReturn:
        exit_agent(status)
