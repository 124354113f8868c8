"""Allocations as batch jobs. Each is a run of its own, with all that a job machine does for one."""

import asyncio
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from msgspec.structs import replace

from runward._backends.base import Adopted, Backend, Link, Owner
from runward._backends.batch.link import MailboxLink
from runward._backends.batch.script import job_for
from runward._backends.batch.survivors import survivors
from runward._backends.registry import Desk
from runward._batch import wrapper
from runward._batch.runner import scheduler_for
from runward._batch.transport import Transport
from runward._core.history import live_jobs
from runward._core.job.backoff import StepBackoff
from runward._core.job.steps import Failed, Trouble, Verb
from runward._core.pool.placement import Node, lay_out
from runward._core.pool.pool import Allocation, PoolPolicy
from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.jobs import Submission
from runward._model.records import ROOT
from runward._model.spec import BatchSpec, JobSpec, SweepSpec, training_of
from runward._protocol.mailbox import FORMAT, AllocationConfig, Mailbox
from runward._store.journal.lease import Lease
from runward.schedulers import Request, SchedulerError
from runward.schedulers._registry import allocations_of
from runward.schedulers._replies import Reply

LINGER_S = 30.0
"""An empty job is kept this long for the next trial or validation, since a new one must queue."""


class BatchBackend(Backend):
    def __init__(self, lease: Lease, desk: Desk, settings: BatchSpec) -> None:
        self._lease, self._desk, self._settings = lease, desk, settings
        self._scheduler = scheduler_for(settings.cluster)
        self._allocations = allocations_of(settings.cluster.scheduler)
        self._kinds: list[Node] | None = None
        is_sweep = isinstance(lease.histories[ROOT].spec, SweepSpec)
        self.terms = PoolPolicy(
            is_shared=is_sweep,
            has_guests=is_sweep or not settings.validation_jobs,
            limit=settings.max_jobs,
            linger_s=LINGER_S,
            per_node=settings.workers_per_node,
        )

    def acquire(self, owner: Owner, allocation: Allocation, groups: int) -> Link:
        link = MailboxLink(self._lease, self._desk, owner, allocation)
        link.open(partial(self._prepare, owner, allocation, groups))
        return link

    def adopt(self, owner: Owner) -> Iterator[Adopted]:
        for name, job in live_jobs(self._lease.histories).items():
            assert isinstance(job.spec, JobSpec)
            mailbox = Mailbox(self._lease.folder.of(name).mailbox)
            brief = mailbox.brief
            assert brief.node is not None
            allocation = Allocation(name, brief.need, is_private=brief.is_private)
            allocation.size([brief.node] * brief.nodes)
            allocation.is_asked, orders = True, mailbox.orders.read()
            allocation.is_taken = bool(orders)
            starts, backlog = survivors(self._lease.histories, orders, mailbox.news.read())
            mailbox.asides.skip()
            link = MailboxLink(self._lease, self._desk, owner, allocation)
            link.adopt(job.spec, mailbox, backlog)
            yield Adopted(allocation, link, starts)

    async def _prepare(
        self, owner: Owner, allocation: Allocation, groups: int
    ) -> tuple[JobSpec, AllocationConfig] | Fault:
        settings, scheduler, allocations = self._settings, self._scheduler, self._allocations
        given: dict[str, Any] = dict(settings.settings)
        request = scheduler.read_request(
            scheduler.header(Request(**given, directives=settings.directives))
        )
        need, kinds = allocation.need, await self._node_kinds(owner, allocation, request)
        if need.cpus is None and request.cpus:
            need = replace(need, cpus=request.cpus)
        nodes = lay_out(need, groups, kinds, settings.workers_per_node)
        if len(nodes) > 1 and not allocations.spans_nodes:
            message = f"only Slurm can give a group {len(nodes)} nodes: put all its workers on one"
            return Fault(Kind.REFUSED, Exit.INVALID_RESOURCES, message)
        limit_s, warning_s = request.time_limit_s, settings.warning_s
        warning_s = max(1.0, min(warning_s, limit_s / 4)) if limit_s else warning_s
        folder = self._lease.folder.of(allocation.name)
        brief = AllocationConfig(
            FORMAT,
            str(folder.root),
            settings.cluster.scheduler,
            allocation.need,
            len(nodes),
            nodes[0],
            allocation.is_private,
            warning_s,
            warn_after_s=limit_s - warning_s if limit_s and not allocations.warns else None,
        )
        cwd = training_of(self._lease.histories[ROOT].spec).origin.cwd
        spec = job_for(settings, folder, brief, cwd)
        try:
            wrapper.write(scheduler, spec, Submission(attempt=1, token="TOKEN"))
        except UsageError as error:
            return Fault(Kind.REFUSED, Exit.INVALID_OPTION, str(error))
        return spec, brief

    async def _node_kinds(
        self, owner: Owner, allocation: Allocation, request: Request
    ) -> list[Node]:
        command = None if self._settings.workers_per_node else self._allocations.nodes_command
        setbacks = StepBackoff(self._settings.cluster.backoff, Random())
        while command and self._kinds is None:
            try:
                reply = Reply(*await Transport().run(command))
                self._kinds = self._allocations.parse_nodes(reply, request)
            except (SchedulerError, OSError) as error:
                wait = setbacks.add(Verb.PROBE, Failed(Trouble.OUTAGE, str(error)))
                owner.on_waiting(allocation, wait.reason, stalled=wait.pauses)
                await asyncio.sleep(wait.delay_s)
        return self._kinds or []
