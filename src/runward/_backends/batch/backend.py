"""Allocations as batch jobs. Each is a child run, with all that a job machine does for one."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from random import Random
from typing import Any

import msgspec
from msgspec.structs import replace

from runward._backends.base import AllocationError, Backend, NodeRequest, Nodes, for_pool
from runward._backends.batch.given import GivenBackend
from runward._backends.batch.job_nodes import JobNodes
from runward._backends.batch.mailbox_client import MailboxClient
from runward._backends.batch.script import job_for
from runward._backends.batch.settings import BatchSettings
from runward._batch import wrapper
from runward._batch.runner import scheduler_for
from runward._batch.transport import Transport
from runward._core import instructions as i
from runward._core.events import Awaiting
from runward._core.job.backoff import StepBackoff
from runward._core.job_steps import Failed, Trouble, Verb
from runward._core.pool import messages as m
from runward._core.pool.allocation import LEAVE_WAIT_S
from runward._core.pool.placement import Node, lay_out
from runward._core.pool.policy import PoolPolicy
from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.jobs import Submission
from runward._model.reasons import Why
from runward._model.spec import JobSpec, TrainSpec
from runward._protocol.controller import FromAgent, ToAgent
from runward._protocol.mailbox import FORMAT, AllocationConfig, Mailbox
from runward._store.journal.lease import Lease
from runward.schedulers import Request, SchedulerError
from runward.schedulers._registry import allocations_of

LINGER_S = 30.0
"""An empty job is kept this long for the next trial or validation, since a new one must queue."""


class BatchBackend(Backend):
    """Gets each allocation by submitting a batch job, which outlives the controller."""

    outlives_controller = True

    def __init__(self, lease: Lease, training: TrainSpec) -> None:
        super().__init__(lease, training)
        self._settings = settings = msgspec.convert(training.backend, BatchSettings)
        self._scheduler = scheduler_for(settings.cluster)
        self._allocations = allocations_of(settings.cluster.scheduler)
        self._kinds: list[Node] | None = None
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
            spec, config = await self._prepare(request)
            mailbox = Mailbox(self._lease.folder.of(request.name).mailbox)
            mailbox.create(config)
            job = request.open_job(spec)
        client = MailboxClient(mailbox, self._lease.segment, job.changed)
        try:
            yield JobNodes(job, client, _sizes(mailbox.brief))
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

    async def _prepare(self, request: NodeRequest) -> tuple[JobSpec, AllocationConfig]:
        settings, scheduler, allocations = self._settings, self._scheduler, self._allocations
        given: dict[str, Any] = dict(settings.settings)
        stated = scheduler.read_request(
            scheduler.header(Request(**given, directives=settings.directives))
        )
        need, kinds = request.need, await self._node_kinds(request, stated)
        if need.cpus is None and stated.cpus:
            need = replace(need, cpus=stated.cpus)
        nodes = lay_out(need, request.count, kinds, settings.workers_per_node)
        if len(nodes) > 1 and not allocations.spans_nodes:
            reason = Why.ONE_NODE_ONLY(scheduler=settings.cluster.scheduler, nodes=len(nodes))
            raise AllocationError(Fault(Kind.REFUSED, Exit.INVALID_RESOURCES, reason))
        limit_s, warning_s = stated.time_limit_s, settings.warning_s
        warning_s = max(1.0, min(warning_s, limit_s / 4)) if limit_s else warning_s
        folder = self._lease.folder.of(request.name)
        config = AllocationConfig(
            FORMAT,
            str(folder.root),
            settings.cluster.scheduler,
            request.need,
            len(nodes),
            nodes[0],
            request.is_dedicated,
            warning_s,
            warn_after_s=limit_s - warning_s if limit_s and not allocations.warns else None,
        )
        spec = job_for(settings, folder, config, self._training.origin.cwd)
        try:
            wrapper.write(scheduler, spec, Submission(attempt=1, token="TOKEN"))
        except UsageError as error:
            raise AllocationError(Fault(Kind.REFUSED, Exit.INVALID_OPTION, str(error))) from None
        return spec, config

    async def _node_kinds(self, request: NodeRequest, stated: Request) -> list[Node]:
        """The nodes that the queue has, if the scheduler can tell and it matters."""
        command = None if self._settings.workers_per_node else self._allocations.nodes_command
        backoff = StepBackoff(self._settings.cluster.backoff, Random())
        while command and self._kinds is None:
            try:
                reply = await Transport().run(command)
                self._kinds = self._allocations.parse_nodes(reply, stated)
            except (SchedulerError, OSError) as error:
                wait = backoff.add(Verb.PROBE, Failed(Trouble.OUTAGE, str(error)))
                request.report(Awaiting(wait.reason, stalled=wait.pauses))
                await asyncio.sleep(wait.delay_s)
        return self._kinds or []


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
