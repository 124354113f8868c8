"""A simulated lead agent, and two backends whose agents die with their controller."""

import asyncio
import math
from collections import Counter, deque
from contextlib import asynccontextmanager
from functools import partial

from runward._backends.base import Backend, Nodes
from runward._backends.local import LocalBackend
from runward._core import events as e
from runward._core import instructions as i
from runward._core.group.lead import ExitPolicy, JobLimits
from runward._core.group.messages import Suspend
from runward._core.pool import messages as m
from runward._core.pool.placement import Node, lay_out
from runward._core.pool.policy import PoolPolicy
from runward._model.records import ROOT
from runward._protocol.controller import Dismiss, FromAgent
from runward._values.metrics import freeze
from tests.core.kit import AGENT_LOST
from tests.core.node import SimulatedGroup


class Agent:
    """Runs an allocation's groups and validations, and asserts that they were placed soundly."""

    def __init__(self, world, sizes, send, limits=None):
        self._world, self._sizes, self._send = world, sizes, send
        self.policy = ExitPolicy(limits or JobLimits(), world.now)
        self.groups, self.validations, self._starts = {}, set(), {}
        world.agents.append(self)
        send(FromAgent(0, ROOT, m.AgentsUp(sizes)))

    @property
    def exit_status(self):
        return self.policy.exit_status(is_idle=not self._starts, has_controller=True)

    def moves(self):
        moves = [move for group in self.groups.values() for move in group.moves()]
        return moves + [partial(self.end_validation, ticket) for ticket in self.validations]

    def take(self, message, earlier=(), loss=None):
        world, ticket, run = self._world, message.ticket, message.run
        tell = partial(self._tell, ticket, run)
        match message.order:
            case Dismiss():
                self.policy.on_dismissed()
            case i.StartGroup() if self.policy.is_vacating:
                self._send(FromAgent(ticket, run, e.FromGroup(1, e.GroupEnded())))
            case i.StartValidation(manifest=manifest) if self.policy.is_vacating:
                self._send(FromAgent(ticket, run, e.ValidationGone(manifest.index)))
            case i.StartGroup() as order:
                self._begin(message)
                programs, disk = [world.steps] * order.spec.resources.workers, world.disks[run]
                self.groups[ticket] = SimulatedGroup(
                    order, programs, disk, world, world.random, tell, earlier, loss
                )
                self._check_gpus()
            case i.StartValidation(manifest=manifest):
                assert manifest.index in world.disks[run].manifests
                self._begin(message)
                self.validations.add(ticket)
            case i.CancelValidation(index) if ticket in self.validations:
                tell(e.ValidationGone(index))
            case order if ticket in self.groups:
                self.groups[ticket].feed(order)

    def end_validation(self, ticket, fault=None):
        run, index = key_of(self._starts[ticket])
        metrics = freeze({"acc": self._world.random.choice([0.1, 0.5, 0.9, math.nan])})
        self._tell(ticket, run, e.ValidationGone(index, None if fault else metrics, fault))

    def vacate(self, vacate):
        self._send(FromAgent(0, ROOT, m.AgentsLeaving()))
        for group in list(self.groups.values()):
            group.feed(vacate)

    def die(self):
        self._world.agents.remove(self)
        self._world.alive -= set(map(key_of, self._starts.values()))

    def _begin(self, message):
        assert key_of(message) not in self._world.alive, "a workload runs in two places"
        self._world.alive.add(key_of(message))
        self._starts[message.ticket] = message

    def _tell(self, ticket, run, news):
        if isinstance(news, Suspend):
            self.policy.on_suspended()
        else:
            self._send(FromAgent(ticket, run, news))
        if not isinstance(news, e.FromGroup) or isinstance(news.news, e.GroupEnded):
            self._world.alive.remove(key_of(self._starts.pop(ticket)))
            self.groups.pop(ticket, None)
            self.validations.discard(ticket)

    def _check_gpus(self):
        used = Counter()
        for start in map(self._starts.get, self.groups):
            need, grants = start.order.spec.resources, start.grants
            processes = [(at, own) for at, grant in grants.items() for own in grant.gpus]
            assert [len(own) for _, own in processes] == [math.ceil(need.gpus)] * need.workers
            for at, own in processes:
                assert all(gpu < self._sizes[at].gpus for gpu in own)
                used.update({(at, gpu): min(need.gpus, 1) for gpu in own})
        assert max(used.values(), default=0) <= 1, "a GPU is given to two groups"


def key_of(start):
    """A workload's run and, if it is a validation, its checkpoint's index."""
    return start.run, None if isinstance(start.order, i.StartGroup) else start.order.manifest.index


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
        return [self._deliver_news] * 2 * bool(self._up) + [self._deliver_order] * bool(self._down)

    def repeat_news(self):
        if self._heard and not self._is_closed:
            self._events.put_nowait(self._world.random.choice(self._heard))

    def _start_agent(self):
        self._agent = Agent(self._world, self.sizes, self._up.append)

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
