"""The agent on any node but an allocation's first."""

import socket
from functools import partial

import msgspec

from runward._agent.fork_servers import ForkServers
from runward._agent.handshake import connect_to_lead
from runward._agent.node import NodeContext, exit_agent
from runward._agent.node_workers import SendOrder, Spawner, start_workers
from runward._core.group.messages import Gone, StopWorkers
from runward._model.errors import RunwardError
from runward._protocol.channel import Channel, Connection
from runward._protocol.controller import AgentConfig
from runward._protocol.nodes import (
    AskDumps,
    Dumps,
    FromWorkers,
    Present,
    Signal,
    StartWorkers,
    ToFollower,
    ToWorkers,
    WorkersEvent,
)

TO_FOLLOWER = msgspec.msgpack.Decoder(ToFollower)


async def follow(config: AgentConfig, servers: ForkServers) -> None:
    """Connect to the lead agent, and from then on perform its orders."""
    assert config.lead is not None
    host, port = config.lead.host, config.lead.port
    try:
        sock = await connect_to_lead((host, port), config.secret)
    except OSError as error:
        raise RunwardError(
            f"can't reach the first node's agent at {host}:{port}: {error}"
        ) from None
    FollowerAgent(sock, config, servers)


class FollowerAgent:
    """Starts and stops this node's workers for the lead agent, and ends when the lead does."""

    def __init__(self, sock: socket.socket, config: AgentConfig, servers: ForkServers) -> None:
        address = sock.getsockname()[0]
        lead = Channel(sock, TO_FOLLOWER, self._on_messages, exit_agent)
        context = NodeContext(config, servers, lead)
        context.address = address
        self._relay = WorkerRelay(lead, partial(start_workers, context))
        lead.send(Present(config.node, context.name, context.size))
        context.listen_for_warnings(lambda name: lead.send(Signal(name)))

    def _on_messages(self, messages: list[ToWorkers]) -> None:
        for message in messages:
            self._relay.perform(message)


class WorkerRelay:
    """Performs a lead agent's orders on one node, and sends it the workers' events."""

    def __init__(self, lead: Connection, spawner: Spawner) -> None:
        self._lead, self._spawner = lead, spawner
        self._workers: dict[int, tuple[SendOrder, set[int]]] = {}
        """Each set of workers, with its ranks that are not yet gone."""

    @property
    def has_workers(self) -> bool:
        return bool(self._workers)

    def perform(self, message: ToWorkers) -> None:
        workers_id, order = message.workers_id, message.order
        if isinstance(order, StartWorkers):
            send = self._spawner(order, partial(self._on_events, workers_id))
            self._workers[workers_id] = send, set(order.ranks)
        elif workers_id in self._workers:
            self._workers[workers_id][0](order)
        elif isinstance(order, AskDumps):
            self._lead.send(FromWorkers(workers_id, [Dumps(order.number, {})]))

    def kill_workers(self) -> None:
        for send, _ in list(self._workers.values()):
            send(StopWorkers(0.0))

    def _on_events(self, workers_id: int, events: list[WorkersEvent]) -> None:
        self._lead.send(FromWorkers(workers_id, events))
        if workers_id in self._workers:
            alive = self._workers[workers_id][1]
            alive -= {event.rank for event in events if isinstance(event, Gone)}
            if not alive:
                del self._workers[workers_id]
