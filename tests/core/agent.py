"""Two simulated backends whose agents die with their controller."""

import asyncio
from collections import deque
from contextlib import asynccontextmanager

from runward._backends.base import Backend, Nodes
from runward._backends.local import LocalBackend
from runward._core import events as e
from runward._core.pool import messages as m
from runward._core.pool.placement import Node, lay_out
from runward._core.pool.policy import PoolPolicy
from tests.core.kit import AGENT_LOST
from tests.core.lead import Agent


class Link(Nodes):
    """A slow connection to an agent. The agent dies when it is closed."""

    def __init__(self, world, name, sizes):
        self._world, self._name, self.sizes = world, name, sizes
        self._up, self._down, self._heard = deque(), deque(), []
        self._events, self._agent, self._is_closed = asyncio.Queue(), None, False

    def send(self, message):
        self._world.check_sent(self._name, message)
        self._down.append(message)

    async def events(self):
        while not (self._is_closed and self._events.empty()):
            yield [await self._events.get()]

    def close(self, fault=None):
        if not self._is_closed:
            self._is_closed = True
            self._events.put_nowait(m.Gone(fault))
            if self._agent:
                self._agent.die()

    release = cancel = close

    def moves(self):
        if self._is_closed or not self._agent:
            return [] if self._is_closed else [self._start_agent]
        if self._agent.exit_status is not None and not self._up:
            return [self.close]
        return [self._deliver_news] * 2 * bool(self._up) + [self._deliver_order] * bool(self._down)

    def repeat_news(self):
        if self._heard and not self._is_closed:
            self._events.put_nowait(self._world.random.choice(self._heard))

    def _start_agent(self):
        names = tuple(f"n{at}" for at in range(len(self.sizes)))
        self._agent = Agent(self._world, self.sizes, names, self._up.append)

    def _deliver_order(self):
        self._agent.take(self._down.popleft())

    def _deliver_news(self):
        self._events.put_nowait(item := self._up.popleft())
        self._heard += [item] if item.ticket else []


class Machine(Backend):
    """One machine with one agent. A simulated backend serves all its world's controllers."""

    policy = LocalBackend.policy
    has_unread_news = False

    def __init__(self, world):
        self._world, self._links = world, []

    @property
    def is_empty(self):
        return not self._links

    @asynccontextmanager
    async def acquire(self, request):
        self._links.append(link := Link(self._world, request.name, await self._reserve(request)))
        assert len(self._links) <= self.policy.max_allocations
        try:
            yield link
        finally:
            link.close()
            self._links.remove(link)

    def moves(self):
        return [move for link in self._links for move in link.moves()]

    def suffer(self, trouble):
        if self._links and trouble == "kill_agent":
            self._world.random.choice(self._links).close(AGENT_LOST)
        elif self._links and trouble == "repeat_news":
            self._world.random.choice(self._links).repeat_news()

    async def _reserve(self, request):
        return (Node(6, 4),)


class Elastic(Machine):
    """Allocations that are made to measure and take a while to come, as on Ray."""

    def __init__(self, world):
        super().__init__(world)
        is_sweep = world.spec is not world.spec.training
        self.policy = PoolPolicy(
            is_shared=is_sweep, colocates_validations=is_sweep, grows_slowly=True, linger_s=5.0
        )

    async def _reserve(self, request):
        await self._world.delay()
        request.report(m.Accepted())
        request.report(e.Awaiting("waiting for a node"))
        await self._world.delay()
        return lay_out(request.need, 1, [Node(2, 2)] * 4, None)
