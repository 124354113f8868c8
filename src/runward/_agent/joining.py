"""Offering this allocation's nodes to the lead agent of another, which has the elastic group."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from runward._agent.follower import TO_FOLLOWER, WorkerRelay
from runward._agent.node_workers import Spawner
from runward._core import instructions as i
from runward._core.pool.messages import AgentsUp
from runward._core.pool.placement import Grants
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.reasons import Why
from runward._protocol.channel import Connection, OpenChannel
from runward._protocol.nodes import Leaving, NotNeeded, Present, Signal, ToFollower

TRIES, TRY_GAP_S = 30, 2.0
"""The home may have been lost just now, and then another order follows."""


class Joining:
    """One connection for each node. Without its connection, a node's workers are killed."""

    def __init__(
        self,
        order: i.JoinGroup,
        grants: Grants,
        reach: Callable[[i.JoinGroup], Awaitable[OpenChannel]],
        own: tuple[Sequence[Spawner], AgentsUp],
        on_end: Callable[[Fault | None], None],
    ) -> None:
        """`on_end` is called if the group has no use for the nodes, or can't be reached."""
        self.order, self._on_end, (self._spawners, self._up) = order, on_end, own
        self._grants = dict(grants)
        self._open: dict[int, Connection] = {}
        self._relays: dict[int, WorkerRelay] = {}
        self._task = asyncio.create_task(self._connect(reach))

    @property
    def is_active(self) -> bool:
        return bool(self._open) or not self._task.done()

    @property
    def has_workers(self) -> bool:
        return any(relay.has_workers for relay in self._relays.values())

    def tell(self, notice: Signal | Leaving) -> None:
        if isinstance(notice, Leaving):
            self._task.cancel()
        for connection in self._open.values():
            connection.send(notice)

    def drop(self, node: int) -> None:
        self._grants.pop(node, None)
        if connection := self._open.pop(node, None):
            connection.close()
            self._relays[node].kill_workers()

    def close(self) -> None:
        self.tell(Leaving())
        for node in list(self._open):
            self.drop(node)

    async def _connect(self, reach: Callable[[i.JoinGroup], Awaitable[OpenChannel]]) -> None:
        failures = 0
        while left := self._grants.keys() - self._relays.keys():
            try:
                open_channel = await reach(self.order)
            except OSError as error:
                if (failures := failures + 1) == TRIES:
                    reason = Why.HOME_UNREACHABLE(str(error), host=self.order.address[0])
                    self._on_end(Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, reason))
                    return
                await asyncio.sleep(TRY_GAP_S)
            else:
                self._offer(min(left), open_channel)

    def _offer(self, node: int, open_channel: OpenChannel) -> None:
        connection = self._open[node] = open_channel(
            TO_FOLLOWER, partial(self._on_messages, node), partial(self.drop, node)
        )
        self._relays[node] = WorkerRelay(connection, self._spawners[node])
        if grant := self._grants.get(node):
            name, size = self._up.names[node], self._up.nodes[node]
            connection.send(Present(node, name, size, self.order.guest, grant))
        else:
            self.drop(node)

    def _on_messages(self, node: int, messages: list[ToFollower]) -> None:
        for message in messages:
            if isinstance(message, NotNeeded):
                self._on_end(None)
            else:
                self._relays[node].perform(message)
