"""A simulated backend whose allocations are batch jobs, which outlive their controller.

Each job is driven by the real job machine against a `Site`, and read through the real `JobNodes`.
"""

from contextlib import asynccontextmanager
from functools import partial

from msgspec.structs import replace

from runward._backends.base import Backend
from runward._backends.batch.backend import LINGER_S, survivor_of
from runward._backends.batch.job_nodes import JobNodes
from runward._core import events as e
from runward._core.group.lead import JobLimits, orders_to_replay
from runward._core.job_steps import Refused, Seen, Verb
from runward._core.pool.allocation import LEAVE_WAIT_S, STATUS_LAG_S
from runward._core.pool.faults import VACATED
from runward._core.pool.placement import Node, lay_out
from runward._core.pool.policy import PoolPolicy
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.jobs import Phase
from runward._model.retry import RetryPolicy
from runward._protocol.mailbox import FORMAT, AllocationConfig
from tests.core.batch import FULL, NO_QUEUE, OUTAGE, Site, job_spec
from tests.core.lead import Agent

NODE_FAILED = Fault(Kind.LOST, Exit.NODE_FAILURE, "the job lost a node")
EVICTED = Fault(Kind.PREEMPTED, Exit.PREEMPTED, "the job was preempted")
OF_JOBS = ("time_limit", "evict", "lose_node")
OF_QUEUES = ("full_queue", "outage", "lost_reply")
"""These delay a run, and never fail it."""
FATAL = ("refusal", "cancel_job")

NODES = ["n1", "n2", "n3", "n4"]
_JOB = job_spec(retry=RetryPolicy(max_failures=0, max_preemptions=0))
_LIMITS = JobLimits(is_evictable=True, warning_s=40.0)


class Allocation:
    """What is really so of one allocation: its jobs in the queue, its mailbox and its agent."""

    def __init__(self, world, name, config, avoid):
        self._world, self.name, self.config = world, name, config
        others = [node for node in NODES if node not in avoid]
        self._nodes = others if len(others) >= config.nodes else NODES
        self.sizes = (config.node,) * config.nodes
        self._site = Site(world.random)
        self.orders, self.news = [], []
        self.agent = self._job = self._loss = None
        self._orders_read, self.is_cleared = 0, False

    @property
    def site(self):
        self._site.now = self._world.now
        return self._site

    @property
    def is_queued(self):
        return any(map(self._site.can_run, self._site.live))

    def moves(self):
        moves = [
            partial(self._move, job)
            for job in self._site.live
            if job.ending or job.cancelled or job.phase is Phase.WAITING
        ]
        if self.agent and self.agent.exit_status is not None:
            return [*moves, self._exit]
        has_orders = bool(self.agent) and self._orders_read < len(self.orders)
        return moves + [self._deliver_order] * has_orders

    def suffer(self, trouble):
        agent, random = self.agent, self._world.random
        match trouble:
            case "time_limit" if agent and not agent.policy.is_vacating:
                agent.warn()
            case "evict" if agent:
                agent.evict()
            case "lose_node" if agent:
                self._end("node", NODE_FAILED if random.random() < 0.7 else None)
            case "kill_agent" if agent:
                if self.config.nodes > 1 and random.random() < 0.5:  # It was not the lead.
                    agent.lose_follower()
                self._end("exit 3")
            case "cancel_job":
                for job in self._site.live:
                    job.cancelled = True

    def _move(self, job):
        if self.agent and job is self._job:
            self._end("cancelled")
            return
        self.site.move(job)
        if job.phase is Phase.RUNNING and not job.ending:
            self._start_agent(job)

    def _start_agent(self, job):
        assert self.agent is None, "two jobs run one allocation's agents"
        self._job, self._orders_read = job, len(self.orders)
        news = [(item.ticket, item.message) for item in self.news]
        replayed = [
            (order, earlier, self._loss if earlier else None)
            for order, earlier in orders_to_replay(self.orders, news)
        ]
        names = tuple(self._world.random.sample(self._nodes, len(self.sizes)))
        self.agent = Agent(self._world, self.sizes, names, self._write, _LIMITS, replayed)

    def _deliver_order(self):
        self._orders_read += 1
        self.agent.take(self.orders[self._orders_read - 1])

    def _write(self, item):
        if isinstance(item.message, e.FromGroup):
            item = replace(item, message=replace(item.message, at=self._world.now))
        self.news.append(item)

    def _exit(self):
        if self.agent.policy.is_evicted:
            self._end("preempted", EVICTED)
        elif self.agent.exit_status == VACATED:
            self._end("vacated", EVICTED)
        else:
            self._end("success")

    def _end(self, ending, requeued_for=None):
        """As with the real job script, only a job that is for one group can be requeued."""
        self.agent.die()
        self.agent, job = None, self._job
        self.site.end(job, ending)
        if requeued_for and self.config.is_private and not job.cancelled:
            job.phase, job.ending, self._loss = Phase.WAITING, None, requeued_for


class Client:
    """One controller's end of a mailbox."""

    def __init__(self, world, allocation, wakeup, read):
        self._world, self.allocation, self._wakeup, self._read = world, allocation, wakeup, read
        self._repeats = []

    @property
    def has_unread_news(self):
        return self._read < len(self.allocation.news) or bool(self._repeats)

    def moves(self):
        return [self._wakeup.set] * 2 if self.has_unread_news and not self._wakeup.is_set() else []

    def send(self, message):
        self._world.check_sent(self.allocation.name, message)
        self.allocation.orders.append(message)

    def collect(self):
        news = self._repeats + self.allocation.news[self._read :]
        self._read, self._repeats = len(self.allocation.news), []
        return news

    async def collect_last(self):
        return self.collect()

    async def wait(self):
        await self._wakeup.sleep()

    def repeat_news(self):
        if heard := [item for item in self.allocation.news[: self._read] if item.ticket]:
            self._repeats.append(self._world.random.choice(heard))


class Runner:
    """Performs one job's steps. A poll returns once it has something new, which may be stale."""

    def __init__(self, world, cluster, allocation):
        self._world, self._cluster, self._allocation = world, cluster, allocation
        self._last_phase = None

    async def perform(self, step):
        world = self._world
        await world.delay(lambda: step.verb is not Verb.POLL or self._has_news(step))
        result, asked_at = self._cluster.answer(self._allocation.site, step), world.now
        await world.delay()
        if step.verb is Verb.POLL:
            if world.now - asked_at >= STATUS_LAG_S:
                result = self._allocation.site.answer(step)
            self._last_phase = result.status.phase if isinstance(result, Seen) else None
        return result

    def close(self):
        pass

    def _has_news(self, step):
        phase = self._allocation.site.jobs[step.job.id].phase
        return phase is not self._last_phase or phase is Phase.ENDED


class Cluster(Backend):
    """A scheduler's queue, with a size of node and a limit of jobs that are drawn by chance."""

    outlives_controller = True

    def __init__(self, world):
        self._world, self.allocations, self._clients, self._adopted = world, {}, [], {}
        self._kinds = [world.random.choice([Node(2, 2), Node(6, 4)])] * len(NODES)
        self._troubles = []
        """What is in store for the next steps."""
        is_sweep = world.spec is not world.spec.training
        colocates = is_sweep or world.random.random() < 0.5
        self.policy = PoolPolicy(
            is_shared=is_sweep,
            colocates_validations=colocates,
            max_allocations=world.random.randint(1, 3),
            linger_s=LINGER_S,
            stop_wait_s=LEAVE_WAIT_S,
        )

    @property
    def is_empty(self):
        return not any(allocation.is_queued for allocation in self.allocations.values())

    @property
    def has_unread_news(self):
        return any(client.has_unread_news for client in self._clients)

    @asynccontextmanager
    async def acquire(self, request):
        name, read = request.name, self._adopted.pop(request.name, None)
        if read is None:
            await self._world.delay()
            assert name not in self._world.tree, "an allocation's name is used again"
            nodes = lay_out(request.need, request.count, self._kinds, None)
            config = AllocationConfig(
                FORMAT, "", "model", request.need, len(nodes), nodes[0], request.is_dedicated, 40.0
            )
            self.allocations[name] = Allocation(self._world, name, config, request.avoid)
        job, allocation = request.open_job(_JOB if read is None else None), self.allocations[name]
        self._clients.append(client := Client(self._world, allocation, job.changed, read or 0))
        try:
            yield JobNodes(job, client, allocation.sizes, len(self._kinds))
        finally:
            self._clients.remove(client)
        await job.recorded.wait()
        allocation.is_cleared = True

    def survivors(self):
        self._adopted = {}
        for name in self._world.tree.live_allocations:
            allocation = self.allocations[name]
            assert not allocation.is_cleared, "the mailbox of a live allocation is gone"
            self._adopted[name] = len(allocation.news)
            yield survivor_of(name, allocation.config, allocation.orders, allocation.news)

    def runner_for(self, name, show):
        return Runner(self._world, self, self.allocations[name])

    def answer(self, site, step):
        fits = self._troubles and (step.verb is Verb.SUBMIT or self._troubles[0] == "outage")
        trouble = self._troubles.pop(0) if fits else None
        if trouble in (None, "lost_reply"):
            result = site.answer(step)
            queued = sum(allocation.is_queued for allocation in self.allocations.values())
            assert queued <= self.policy.max_allocations, "too many jobs are in the queue"
            return OUTAGE if trouble else result
        return {"full_queue": FULL, "outage": OUTAGE, "refusal": Refused(NO_QUEUE)}[trouble]

    def moves(self):
        parts = [each for each in self.allocations.values() if not each.is_cleared] + self._clients
        return [move for part in parts for move in part.moves()]

    def suffer(self, trouble):
        choice = self._world.random.choice
        if trouble in (*OF_QUEUES, "refusal"):
            self._troubles = [trouble] * choice([1, 1, 4])
        elif self._clients and trouble == "repeat_news":
            choice(self._clients).repeat_news()
        elif queued := [each for each in self.allocations.values() if each.is_queued]:
            choice(queued).suffer(trouble)
