"""The real lead agent, on simulated nodes and storage, with an event loop of its own.

The first node's workers are heard at once. The others' messages cross a network, in order and late.
"""

import math
from collections import Counter, deque
from functools import partial

from runward._agent.lead import LeadAgent
from runward._core import events as e
from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.group.lead import JobLimits, Notice
from runward._core.pool.messages import AgentsUp
from runward._model.records import AttemptEnded
from runward._protocol.controller import Address, FromAgent, Progress
from runward._protocol.nodes import AskDumps, Dumps
from runward._values.metrics import freeze
from tests.core.kit import AGENT_LOST
from tests.core.loop import SteppedLoop


class Wire:
    """One direction of a connection between two agents."""

    def __init__(self, deliver, *, is_instant):
        self._deliver, self._is_instant, self._on_the_way = deliver, is_instant, deque()

    def send(self, message):
        self._deliver(message) if self._is_instant else self._on_the_way.append(message)

    def moves(self):
        return [lambda: self._deliver(self._on_the_way.popleft())] * 2 * bool(self._on_the_way)


class Socket:
    """One end of a connection between two lead agents."""

    def __init__(self, agent):
        self._agent, self._inbox, self.is_closed = agent, deque(), False
        self.other = self._on_messages = self._on_end = None
        agent.sockets.append(self)

    def open(self, decoder, on_messages, on_end):
        self._on_messages, self._on_end = on_messages, on_end
        return self

    def send(self, message):
        if not self.is_closed:
            self.other._inbox.append(message)

    def close(self):
        self.send(None)
        self.is_closed = True

    def moves(self):
        return [self._deliver] * 2 * bool(self._inbox and self._on_end and not self.is_closed)

    def _deliver(self):
        if (message := self._inbox.popleft()) is None:
            self.is_closed = True
            self._agent.call(self._on_end)
        else:
            self._agent.call(self._on_messages, [message])


class Share:
    """The processes that one attempt, or one validation, has on one node."""

    def __init__(self, agent, node, request, on_events):
        self.request, self._agent, self._is_stopped = request, agent, False
        self._up = Wire(lambda event: agent.call(on_events, [event]), is_instant=node == 0)
        self.orders = Wire(self._take, is_instant=node == 0)
        ranks = range(request.first_rank, request.first_rank + len(request.grant.gpus))
        programs = {} if request.validates else dict.fromkeys(ranks, agent.world.steps)
        disk, host = agent.world.disks[request.run], agent.names[node]
        start = m.SpawnWorkers(request.attempt, request.checkpoint)
        self.workers = agent.world.start_workers(
            programs, request.spec, start, disk, self._up.send, host
        )
        self.is_validating = request.validates
        self._replies = [Address(host, 1)] if request.nodes > 1 and not request.master else []

    def moves(self):
        replies = [lambda: self._up.send(self._replies.pop(0))] * bool(self._replies)
        ending = [self.end_validation] * self.is_validating
        return [
            *self._up.moves(),
            *self.orders.moves(),
            *(replies or self.workers.moves()),
            *ending,
        ]

    def end_validation(self, fault=None):
        metrics = freeze({"acc": self._agent.random.choice([0.1, 0.5, 0.9, math.nan])})
        last = m.Raised(0, fault) if fault else m.Returned(0, metrics)
        self.is_validating = False
        self._replies += [m.Gone(0)] if self._is_stopped else [last, m.Gone(0)]

    def _take(self, order):
        self._is_stopped |= isinstance(order, m.StopWorkers)
        if isinstance(order, AskDumps):
            self._replies.append(Dumps(order.number, {}))
        else:
            self.workers.take(order)


class Store:
    """One run's checkpoints, as the lead reaches them."""

    def __init__(self, agent, run):
        self._agent, self._disk = agent, agent.world.disks[run]

    async def survey(self, order):
        found = self._disk.survey() if order.after_loss else None
        await self._agent.delay()
        return found

    def draft(self, order):
        pass

    async def commit(self, order, workers, check_lease):
        await self._agent.delay()
        if (manifest := self._disk.commit(order)) is None:
            raise OSError(28, "No space left on device")
        await self._agent.delay()
        return m.Committed(manifest)

    def end_attempt(self, attempt):
        pass


class Agent:
    """A `LeadAgent`'s link and host. It asserts that workloads are placed and ended soundly."""

    has_controller, notice, warning, exit_status = True, Notice(), None, None

    def __init__(self, world, sizes, names, send, limits=None, replayed=()):
        self.world, self.names, self.random = world, names, world.random
        self._sizes, self._send, self.limits = sizes, send, limits or JobLimits()
        self._replayed, self._orders, self._receiving = list(replayed), [], None
        self._starts = {sent.ticket: sent for sent, _, _ in self._replayed if _starts(sent)}
        self._told = {sent.ticket: len(news) for sent, news, _ in self._replayed if _starts(sent)}
        self._alive, self._stopped, self._delays, self.shares = set(), set(), [], []
        self.sockets, self.address = [], ("host", next(world.ports))
        self.loop, self._lead, self._is_running = SteppedLoop(world), LeadAgent(self, self), False
        self.policy = self._lead._policy
        world.agents.append(self)
        self._task = self.loop.create_task(self._lead.run())
        self._run()

    @property
    def deadline(self):
        return self.loop.deadline if self.exit_status is None else math.inf

    def moves(self):
        if self.exit_status is not None:
            return []
        by_share = [(share, share.moves()) for share in self.shares]
        self.shares = [
            share
            for share, moves in by_share
            if moves or share.workers.alive or self._may_be_asked(share)
        ]
        moves = [move for _, moves in by_share for move in moves]
        moves += [move for each in self.sockets for move in each.moves()]
        moves += [
            partial(self.call, each.set_result, None) for each in self._delays if not each.done()
        ]
        return moves + [self._run] * self.loop.is_ready

    def take(self, message):
        self._starts |= {message.ticket: message} if _starts(message) else {}
        self._stopped |= {message.ticket} if isinstance(message.order, i.StopGroup) else set()
        self._orders.append(message)
        self.call(self._wake)

    def warn(self):
        self.warning = Notice(grace_s=self.random.choice([None, None, 100.0]))
        self.call(self._wake)

    def evict(self):
        self.call(self._lead.on_signal, "SIGTERM")

    def lose_follower(self):
        self.call(self._lead.on_lost, AGENT_LOST)

    def cut_connections(self):
        for each in self.sockets:
            each.send(None)
            each.other.send(None)

    def die(self):
        self.world.agents.remove(self)
        self.world.alive -= self._alive
        self.exit_status = self.exit_status or 0
        for each in self.sockets:
            each.close()
        self.loop.abandon()

    def call(self, function, *arguments):
        self.loop.call_soon(function, *arguments)
        self._run()

    def delay(self):
        self._delays = [each for each in self._delays if not each.done()]
        self._delays.append(future := self.loop.create_future())
        return future

    # As the lead's link.

    def replay(self):
        return self._replayed

    async def receive(self):
        if not self._orders:
            self._receiving = self.loop.create_future()
            await self._receiving
        orders, self._orders = self._orders, []
        return orders

    async def ask_notice(self):
        await self.delay()
        return Notice(grace_s=self.random.choice([None, 0.0, 100.0]))

    # As its host.

    def clock(self):
        return self.world.now

    async def connect(self, lead):
        spawners = [partial(self._spawn, node) for node in range(len(self._sizes))]
        return spawners, AgentsUp(self._sizes, self.names, self.address)

    async def reach(self, order):
        await self.delay()
        live = (each for each in self.world.agents if each.exit_status is None)
        if not (home := next((each for each in live if each.address == order.address), None)):
            raise ConnectionRefusedError
        ours, theirs = Socket(self), Socket(home)
        ours.other, theirs.other = theirs, ours
        home.loop.call_soon(lambda: home._lead.guests.admit(theirs.open))
        return ours.open

    def store_for(self, run, spec, on_setback):
        return Store(self, run)

    def check_lease(self, *, must_know=False):
        pass

    def exit(self, status):
        raise SystemExit(status)

    def send(self, ticket, run, message):
        if isinstance(message, e.FromGroup):
            self._told[ticket] = self._told.get(ticket, 0) + 1
            assert message.number == self._told[ticket]
            if isinstance(message.news, AttemptEnded | e.GroupEnded):
                assert not self._workers_of(ticket), "an ending was told with workers alive"
        if not isinstance(message, Progress):
            self._send(FromAgent(ticket, run, message))

    def _spawn(self, node, request, on_events):
        if request.validates:
            assert request.checkpoint.index in self.world.disks[request.run].manifests
        elif request.spec.resources.fewest:  # A guest may still be killing the last one's workers.
            assert request.world_size in request.spec.sizes
        elif request.first_rank == 0:
            assert not self._workers_of(request.ticket), "two attempts overlap"
            assert request.ticket not in self._stopped, "an attempt started after a stop"
        self.shares.append(share := Share(self, node, request, on_events))
        return share.orders.send

    def _wake(self):
        if self._receiving and not self._receiving.done():
            self._receiving.set_result(None)

    def _workers_of(self, ticket):
        return [w for s in self.shares if s.request.ticket == ticket for w in s.workers.alive]

    def _may_be_asked(self, share):
        group = self._lead._groups.get(share.request.ticket)
        return bool(group and share.orders.send in group._senders)

    def _run(self):
        if self._is_running or self.exit_status is not None:
            return
        self._is_running = True
        try:
            while self.loop.is_ready:
                self.loop.turn()
            assert not self._task.done() or self._task.result()
        except SystemExit as exit_:
            self.exit_status = exit_.code
        self._is_running = False
        self._check_workloads()

    def _check_workloads(self):
        alive = {
            key_of(self._starts[ticket])
            for ticket in (*self._lead._groups, *self._lead._validations)
        }
        if alive != self._alive:
            assert not (alive - self._alive) & self.world.alive, "a workload runs in two places"
            self.world.alive = self.world.alive - self._alive | alive
            self._alive = alive
            self._check_gpus()

    def _check_gpus(self):
        used = Counter()
        for start in map(self._starts.get, self._lead._groups):
            need, grants = start.order.spec.resources, start.grants
            processes = [(at, own) for at, grant in grants.items() for own in grant.gpus]
            assert {len(own) for _, own in processes} <= {math.ceil(need.gpus)}
            assert len(processes) == need.workers or need.fewest
            for at, own in processes:
                assert all(gpu < self._sizes[at].gpus for gpu in own)
                used.update({(at, gpu): min(need.gpus, 1) for gpu in own})
        assert max(used.values(), default=0) <= 1, "a GPU is given to two groups"


def _starts(message):
    return isinstance(message.order, i.Start)


def key_of(start):
    """A workload's run and, if it is a validation, its checkpoint's index."""
    return start.run, None if isinstance(start.order, i.StartGroup) else start.order.manifest.index
