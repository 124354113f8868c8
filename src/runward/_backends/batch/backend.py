"""Allocations as batch jobs. Each is a child run, with all that a job machine does for one."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from random import Random

import msgspec

from runward._backends.base import AllocationError, Backend, NodeRequest, Nodes, for_pool
from runward._backends.batch.follow_up import FollowUp
from runward._backends.batch.given import GivenBackend
from runward._backends.batch.job_nodes import JobNodes
from runward._backends.batch.mailbox_client import MailboxClient
from runward._backends.batch.settings import BatchSettings
from runward._backends.batch.sizing import plan_job, stated_in
from runward._batch.transport import Transport
from runward._core import instructions as i
from runward._core.events import Awaiting
from runward._core.job.backoff import StepBackoff
from runward._core.job_steps import Failed, Trouble, Verb
from runward._core.pool import messages as m
from runward._core.pool.allocation import LEAVE_WAIT_S
from runward._core.pool.placement import Node
from runward._core.pool.policy import PoolPolicy
from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.spec import JobSpec, TrainSpec
from runward._protocol.controller import FromAgent, ToAgent
from runward._protocol.mailbox import FORMAT, AllocationConfig, Mailbox
from runward._store.journal.lease import Lease
from runward.schedulers import SchedulerError
from runward.schedulers._allocations import ListedNode
from runward.schedulers._registry import allocations_of

LINGER_S = 30.0
"""An empty job is kept this long for the next trial or validation, since a new one must queue."""


class BatchBackend(Backend):
    """Gets each allocation by submitting a batch job, which outlives the controller."""

    outlives_controller = True

    def __init__(self, lease: Lease, training: TrainSpec) -> None:
        super().__init__(lease, training)
        self._settings = settings = msgspec.convert(training.backend, BatchSettings)
        self._allocations = allocations_of(settings.cluster.scheduler)
        self._nodes: list[ListedNode] | None = None
        self._adopted: dict[str, Mailbox] = {}
        self.policy = PoolPolicy(
            is_shared=self._has_many_groups,
            colocates_validations=self._has_many_groups or not settings.validation_jobs,
            max_allocations=settings.max_jobs,
            linger_s=LINGER_S,
            stop_wait_s=LEAVE_WAIT_S,
            per_node=settings.workers_per_node,
        )

    @classmethod
    def create(cls, lease: Lease, training: TrainSpec) -> Backend:
        """Inside a job of the user's own, that job's nodes are used."""
        settings = msgspec.convert(training.backend, BatchSettings)
        nodes = allocations_of(settings.cluster.scheduler).given_nodes(os.environ)
        if nodes and not lease.tree.live_allocations:
            return GivenBackend(lease, training, settings, nodes)
        return cls(lease, training)

    @asynccontextmanager
    async def acquire(self, request: NodeRequest) -> AsyncIterator[Nodes]:
        if mailbox := self._adopted.pop(request.name, None):
            job = request.open_job(None)
        else:
            spec, config = await self._plan(request)
            mailbox = Mailbox(self._lease.folder.of(request.name).mailbox)
            mailbox.create(config)
            job = request.open_job(spec)
        client = MailboxClient(mailbox, self._lease.segment, job.changed)
        try:
            config = mailbox.brief
            yield JobNodes(job, client, _sizes(config), config.cluster_size)
        finally:
            if job.has_ended:  # Should a node that was cut off come back, it writes no more.
                mailbox.begin_life()
        await job.recorded.wait()  # Until then, a new controller would read the mailbox again.
        mailbox.clear()

    def survivors(self) -> Iterator[m.Survivor]:
        for name in self._lease.tree.live_allocations:
            mailbox = self._adopted[name] = Mailbox(self._lease.folder.of(name).mailbox)
            config, orders, news = mailbox.brief, mailbox.orders.read(), mailbox.news.read()
            mailbox.asides.skip()
            yield survivor_of(name, config, orders, news)

    def close(self) -> None:
        if self._lease.tree.root.is_terminal:
            FollowUp(self._lease.folder, self._training).cancel()

    async def _plan(self, request: NodeRequest) -> tuple[JobSpec, AllocationConfig]:
        folder = self._lease.folder.of(request.name)
        try:
            nodes = await self._list_nodes(request)
            return plan_job(self._settings, self._training, self.policy, request, folder, nodes)
        except UsageError as error:
            raise AllocationError(Fault(Kind.REFUSED, Exit.INVALID_OPTION, str(error))) from None

    async def _list_nodes(self, request: NodeRequest) -> list[ListedNode]:
        """The nodes that the queue has, if the scheduler can tell."""
        stated = stated_in(self._settings)
        if request.avoid:  # Which of the others are up may have changed.
            self._nodes = None
        command = self._allocations.nodes_command(stated)
        backoff = StepBackoff(self._settings.cluster.backoff, Random())
        while command and self._nodes is None:
            try:
                self._nodes = self._allocations.parse_nodes(await Transport().run(command), stated)
            except (SchedulerError, OSError) as error:
                if self._settings.workers_per_node:  # The job can be sized without them.
                    break
                wait = backoff.add(Verb.PROBE, Failed(Trouble.OUTAGE, str(error)))
                request.report(Awaiting(wait.reason, stalled=wait.pauses))
                await asyncio.sleep(wait.delay_s)
        return self._nodes or []


def survivor_of(
    name: str, config: AllocationConfig, orders: list[ToAgent], news: list[FromAgent]
) -> m.Survivor:
    workloads = [
        m.Workload(sent.ticket, sent.run, sent.order, sent.grants)
        for sent in orders
        if isinstance(sent.order, i.Start)
    ]
    events = [event for item in news if (event := for_pool(item))]
    if config.format < FORMAT:  # Agents of an earlier version can't run this version's new code.
        events.append(m.AgentsLeaving())
    return m.Survivor(name, config.need, config.is_private, _sizes(config), workloads, events)


def _sizes(config: AllocationConfig) -> tuple[Node, ...]:
    return (config.node,) * config.nodes if config.node else ()
