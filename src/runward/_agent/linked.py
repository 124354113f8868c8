"""An agent with a socket to its controller, or to a Ray actor. When that closes, it ends."""

import asyncio
import socket
import sys
from pathlib import Path

import msgspec

from runward._agent.agent import Agent
from runward._agent.fork_servers import Servers
from runward._agent.node import NodeContext, at_end, end
from runward._core.pool.messages import AgentsLeaving
from runward._model.faults import Fault
from runward._model.records import ROOT
from runward._os.suspension import Watchdog
from runward._protocol.channel import Channel
from runward._protocol.controller import AgentConfig, ToAgent
from runward._protocol.worker import WARNINGS
from runward._store import files
from runward._store.journal.lease import BEAT_S

_TO_AGENT = msgspec.msgpack.Decoder(ToAgent)


async def serve(servers: Servers, *arguments: str) -> None:
    charter = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=AgentConfig)
    link = socket.socket(fileno=int(arguments[0]))
    if charter.relays:
        at_end.callback(files.remove_tree, Path(charter.root).parent)
    if charter.actor_pid:
        Watchdog(charter.actor_pid).start()
    if charter.node == 0:
        await Linked(link, charter, servers).start()
    else:
        from runward._agent.follower import follow

        Channel(link, _TO_AGENT, lambda _: None, end)
        await follow(charter, servers)


class Linked:
    def __init__(self, link: socket.socket, charter: AgentConfig, servers: Servers) -> None:
        self._charter = charter
        self._station = NodeContext(charter, servers, Channel(link, _TO_AGENT, self._obey, end))
        self._agent = Agent(self._station)

    async def start(self) -> None:
        """With several nodes, no order comes before the `AgentsUp`."""
        for number in WARNINGS:
            asyncio.get_running_loop().add_signal_handler(number, self.on_signal, number.name)
        charter, peers = self._charter, []
        if charter.listener_fd is not None:
            from runward._agent.peers import gather

            listener = socket.socket(fileno=charter.listener_fd)
            peers = await gather(listener, charter.secret, charter.nodes - 1, self._station, self)
        self._agent.open(peers)
        while True:  # A controller that was replaced while it was suspended closes no socket.
            await asyncio.sleep(BEAT_S)
            self._station.check_lease()

    def on_signal(self, name: str) -> None:
        self._agent.warn(name)

    def on_lost(self, fault: Fault) -> None:
        self._station.tell(0, ROOT, AgentsLeaving(fault))
        end(1)

    def _obey(self, messages: list[ToAgent]) -> None:
        for message in messages:
            self._agent.obey(message)
