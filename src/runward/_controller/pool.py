"""Performs the allocation pool's instructions on a backend, with one task for each allocation."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from runward._backends.base import (
    AllocationError,
    Backend,
    JobHandle,
    NodeEvent,
    NodeRequest,
    Nodes,
    for_pool,
)
from runward._core import events as e
from runward._core import instructions as i
from runward._core.job_steps import StepEnded
from runward._core.pool import messages as m
from runward._core.pool.pool import AllocationPool
from runward._model.reasons import Why
from runward._model.records import ROOT, Role
from runward._model.spec import JobSpec
from runward._protocol.controller import AskStacks, FromAgent, Lines, Progress, Stacks, ToAgent
from runward._store.journal.lease import Lease


class Host(Protocol):
    """The controller, as its pool needs it."""

    def post(self, run: str, event: e.Event) -> None: ...
    def wake(self) -> None: ...
    def open_child(self, parent: str, child: i.OpenChild) -> None: ...
    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...


@dataclass
class _Held:
    """An allocation that the backend has been asked for."""

    acquiring: asyncio.Timeout | None = None
    """Expiring this gives the request up."""
    nodes: Nodes | None = None
    early: list[m.Send | m.Release | m.Cancel] = field(default_factory=list)
    """Instructions that came before the nodes took any."""
    gone: asyncio.Event = field(default_factory=asyncio.Event)
    job: JobHandle | None = None


class PoolDriver:
    """Connects an `AllocationPool` to the backend, and to the runs whose workloads it places."""

    def __init__(
        self,
        backend: Backend,
        lease: Lease,
        host: Host,
        show: Callable[[str, Lines | Progress], None],
    ) -> None:
        self._backend, self._tree, self._host, self._show = backend, lease.tree, host, show
        self._pool = AllocationPool(backend.policy, lease.tree, last_ticket=lease.segment << 32)
        self._held: dict[str, _Held] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._stacks: dict[str, asyncio.Future[str]] = {}

    @property
    def has_room(self) -> bool:
        return self._pool.has_room

    @property
    def due_in_s(self) -> float:
        return self._pool.deadline - _now()

    def adopt(self) -> dict[str, set[int | None]]:
        """Returns what has outlived the last controller: by run, each workload's `index`."""
        survivors = list(self._backend.survivors())
        backlogs = self._pool.adopt(survivors)
        for each in survivors:
            self._acquire(
                m.Acquire(each.name, each.need, 1, each.is_dedicated), backlogs[each.name]
            )
        alive: dict[str, set[int | None]] = {}
        for run, index in self._pool.workloads:
            alive.setdefault(run, set()).add(index)
        return alive

    def order(self, run: str, order: i.Order) -> None:
        self._pool.order(run, order, _now())

    def plan(self, demand: int) -> None:
        self._pool.demand = demand
        for instruction in self._pool.plan(_now()):
            match instruction:
                case i.Post(run, event):
                    self._host.post(run, event)
                case m.Acquire():
                    self._acquire(instruction)
                case m.Send(workload):
                    self._steer(workload.allocation, instruction)
                case m.Release(name) | m.Cancel(name):
                    self._steer(name, instruction)

    def observe(self, run: str, event: e.Event) -> None:
        """Pass a job's events on to its handle, and the root's `resume` to the live jobs."""
        if run == ROOT and isinstance(event, e.ResumeRequested):
            for name in self._tree.live_allocations:
                self._host.post(name, event)
        elif (held := self._held.get(run)) and held.job:
            held.job.results += [event.result] if isinstance(event, StepEnded) else []
            held.job.changed.set()
            if held.job.history.is_terminal:
                held.job.recorded.set()

    async def wind_up(self, run: str) -> None:
        """The run is about to end. Returns once nothing that was started for it is left."""
        if (held := self._held.get(run)) and held.job:
            held.job.has_ended = True
            held.job.changed.set()
            await held.gone.wait()  # The workloads' end must be on record before the job's.
        elif run == ROOT and self._tasks:
            self._pool.is_winding_up = True
            self._host.wake()
            await asyncio.wait(self._tasks)

    async def stacks_of(self, run: str) -> str:
        """Where the run's workers are. Empty if it has none."""
        workload = self._pool.workloads.get((run, None))
        name = workload.allocation if workload else None
        nodes = self._held[name].nodes if name else None
        if not (workload and name and nodes and self._pool.allocations[name].has_agents):
            return ""
        answer = self._stacks.setdefault(run, asyncio.get_running_loop().create_future())
        nodes.send(ToAgent(workload.ticket, run, AskStacks()))
        return await asyncio.shield(answer)

    def _acquire(self, order: m.Acquire, backlog: Sequence[m.WorkloadNews] = ()) -> None:
        self._held[order.allocation] = _Held()
        task = self._host.spawn(self._hold(order, backlog))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _hold(self, order: m.Acquire, backlog: Sequence[m.WorkloadNews]) -> None:
        """One allocation's whole life."""
        name, held = order.allocation, self._held[order.allocation]
        feed = partial(self._feed, name)
        open_job = partial(self._open_job, name)
        request = NodeRequest(
            name,
            order.need,
            order.count,
            order.is_dedicated,
            feed,
            open_job,
            order.avoid,
            order.exclude,
        )
        try:
            async with asyncio.timeout(
                0 if m.Cancel(name) in held.early else None
            ) as held.acquiring:
                async with self._backend.acquire(request) as nodes:
                    held.acquiring.reschedule(None)
                    held.nodes = nodes
                    for instruction in held.early:
                        self._steer(name, instruction)
                    feed(m.Connected(tuple(nodes.sizes), nodes.cluster_size))
                    for news in backlog:
                        feed(news)
                    async for batch in nodes.events():
                        for item in batch:
                            self._take(name, item)
        except AllocationError as error:
            feed(m.Gone(error.fault))
        except TimeoutError:
            if not (held.acquiring and held.acquiring.expired()):
                raise
            feed(m.Gone())
        del self._held[name]

    def _steer(self, name: str | None, instruction: m.Send | m.Release | m.Cancel) -> None:
        if (held := self._held.get(name or "")) is None or held.gone.is_set():
            return
        match held.nodes, instruction:
            case None, _:
                held.early.append(instruction)
                if isinstance(instruction, m.Cancel) and held.acquiring:
                    held.acquiring.reschedule(0)
            case Nodes() as nodes, m.Send(workload, order):
                grants = workload.grants if isinstance(order, i.Start | i.JoinGroup) else {}
                nodes.send(ToAgent(workload.ticket, workload.run, order, grants))
            case Nodes() as nodes, m.Release():
                nodes.release()
            case Nodes() as nodes, m.Cancel():
                nodes.cancel()

    def _open_job(self, name: str, spec: JobSpec | None) -> JobHandle:
        if spec is not None:
            self._host.open_child(ROOT, i.OpenChild(name, Role.ALLOCATION, spec))
            self._host.post(name, e.Admitted())
        cancel = partial(self._host.post, name, e.AbortRequested(Why.JOB_NOT_NEEDED()))
        job = self._held[name].job = JobHandle(self._tree[name], cancel)
        return job

    def _take(self, name: str, item: NodeEvent) -> None:
        match item:
            case FromAgent(_, run, Stacks(text)):
                if answer := self._stacks.pop(run, None):
                    answer.set_result(text)
            case FromAgent(_, run, Lines() | Progress() as display):
                self._show(run, display)
            case _:
                if event := for_pool(item) if isinstance(item, FromAgent) else item:
                    self._feed(name, event)

    def _feed(self, name: str, event: m.AllocationEvent) -> None:
        if name in self._pool.allocations:  # A thread may report after its request was given up.
            self._pool.handle(name, event, _now())
            self._host.wake()
        if isinstance(event, m.Gone):
            self._held[name].gone.set()


def _now() -> float:
    """The loop's clock, which leaves out the time for which this process was suspended."""
    return asyncio.get_running_loop().time()
