"""Performs a fleet's moves on a backend, and carries orders and news between runs and agents."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property

from msgspec.structs import replace

from runward._agent.node import open_sink
from runward._backends.base import Backend, JobLink, Link
from runward._backends.registry import Desk
from runward._core import events as e
from runward._core import instructions as i
from runward._core.history import jobs_of
from runward._core.job.steps import Step
from runward._core.pool import pool as f
from runward._core.pool.faults import for_validation, too_large, would_recur
from runward._core.pool.placement import Node
from runward._model.exit_codes import Exit
from runward._model.faults import Fault
from runward._model.records import ROOT, AttemptStarted
from runward._os.alarm import Alarm
from runward._protocol.controller import (
    AskStacks,
    FromAgent,
    Hello,
    Leaving,
    Stacks,
    ToAgent,
    Written,
)
from runward._store import files
from runward._store.checkpoints import commits
from runward._store.journal.lease import Lease

ABORT_WAIT_S = 15.0
"""In an abort, agents whose workers outlast the grace period by this much are killed."""

Key = tuple[str, int | None]


class FleetLauncher:
    def __init__(self, lease: Lease, desk: Desk, backend: Backend) -> None:
        self._lease, self._desk, self._backend = lease, desk, backend
        self._fleet = f.AllocationPool(backend.terms, named=f.last_number(jobs_of(lease.histories)))
        self._ticket = lease.segment << 32
        self._tenants: dict[Key, f.Workload] = {}
        self._links: dict[str, Link] = {}
        self._last_words: dict[str, Fault | None] = {}
        self._waits: dict[str, e.Awaiting] = {}
        self._awaiting = e.Awaiting("")
        self._is_planning = False
        self._when_empty: Callable[[], None] | None = None
        self.survivors: dict[str, set[int | None]] = {}
        self._adopt()

    def has_room(self, appetite: int) -> bool:
        self._fleet.appetite = appetite
        return self._fleet.has_room

    def perform(self, run: str, order: i.Order | Step) -> None:
        if isinstance(order, Step):
            link = self._links[run]
            assert isinstance(link, JobLink)
            link.perform(order)
        elif isinstance(order, i.Start):
            self._ticket += 1
            tenant = f.Workload(self._ticket, run, order)
            self._tenants[run, tenant.index] = self._fleet.waiting[tenant.ticket] = tenant
            self._plan()
        else:
            self._pass_on(run, order)

    def ask_stacks(self, run: str) -> None:
        tenant = self._tenants.get((run, None))
        if tenant and tenant.allocation and tenant.allocation.is_up:
            self._links[tenant.allocation.name].send(ToAgent(tenant.ticket, run, AskStacks()))
        else:
            self._desk.show(run, Stacks(""))

    def tidy(self, run: str, then: Callable[[], None]) -> None:
        if isinstance(link := self._links.get(run), JobLink):
            link.finish(then)
        elif run == ROOT:
            self._fleet.is_winding_up, self._when_empty = True, then
            self._plan()
        else:
            then()

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        self._backend.close()

    # What the backend tells.

    def on_sized(self, allocation: f.Allocation, nodes: Sequence[Node]) -> None:
        allocation.size(nodes)
        self._plan()

    def on_asked(self, allocation: f.Allocation) -> None:
        allocation.is_asked = True
        self._plan()

    def on_waiting(self, allocation: f.Allocation, reason: str, *, stalled: bool = False) -> None:
        if reason:
            self._waits[allocation.name] = e.Awaiting(reason, stalled)
        else:
            self._waits.pop(allocation.name, None)
        worst = max(self._waits.values(), key=lambda wait: wait.stalled, default=e.Awaiting(""))
        if worst != self._awaiting:
            self._awaiting = worst
            self._desk.post(ROOT, worst)

    def on_queue_full(self, allocation: f.Allocation) -> None:
        if self._fleet.meet_full_queue(allocation):
            self._plan()

    def on_requeued(self, allocation: f.Allocation) -> None:
        allocation.is_up = False
        for tenant in allocation.tenants.values():
            if tenant.is_group:
                self._desk.post(tenant.run, e.Requeued())

    def on_messages(self, allocation: f.Allocation, messages: Sequence[FromAgent]) -> None:
        for received in messages:
            run, word = received.run, received.message
            match word:
                case e.FromGroup() | e.ValidationGone():
                    if tenant := allocation.tenants.get(received.ticket):
                        self._hear(tenant, word, allocation)
                case Hello(nodes):
                    self._fleet.welcome(allocation, nodes)
                    self._last_words[allocation.name] = None
                case Leaving(fault):
                    allocation.is_closing = True
                    self._last_words[allocation.name] = fault
                case Written():
                    self._write(word)
                case _:
                    self._desk.show(run, word)
        self._plan()

    def on_gone(self, allocation: f.Allocation, fault: Fault | None) -> None:
        del self._fleet.allocations[allocation.name], self._links[allocation.name]
        self.on_waiting(allocation, "")
        was_up = allocation.name in self._last_words
        last_words = self._last_words.pop(allocation.name, None)
        if last_words and (fault is None or fault.exit is Exit.WORKER_LOST):
            fault = last_words
        tenants = list(allocation.tenants.values())
        if fault and not allocation.is_released and (would_recur(fault) or not was_up):
            tenants += self._fleet.stranded(allocation)
            if would_recur(fault):
                self._fleet.meet_refusal()
        self._evict(tenants, fault)
        self._plan()

    # Moves.

    @cached_property
    def _alarm(self) -> Alarm:
        return Alarm(self._plan)

    def _plan(self) -> None:
        """A backend may answer a move at once, which is seen to in the next round."""
        if self._is_planning:
            return
        self._is_planning, now = True, time.monotonic()
        while moves := self._fleet.plan(now):
            for move in moves:
                self._make(move)
        self._is_planning = False
        self._alarm.fire_within(self._fleet.deadline - now)
        if self._when_empty and not self._links:
            # Not at once: a job that has just gone is to end before the run that owns it.
            asyncio.get_running_loop().call_soon(self._when_empty)
            self._when_empty = None

    def _make(self, move: f.Move) -> None:
        match move:
            case f.Acquire(allocation, groups):
                self._links[allocation.name] = self._backend.acquire(self, allocation, groups)
            case f.Seat(tenant):
                assert tenant.allocation is not None
                message = ToAgent(tenant.ticket, tenant.run, tenant.order, tenant.grants)
                self._links[tenant.allocation.name].send(message)
            case f.Release(allocation):
                self._links[allocation.name].release()
            case f.TurnAway(tenant, nodes):
                self._evict([tenant], too_large(tenant.need, nodes))

    def _pass_on(self, run: str, order: i.GroupOrder | i.CancelValidation) -> None:
        """An order may cross the news that its group or validation has ended."""
        index = order.index if isinstance(order, i.CancelValidation) else None
        if (tenant := self._tenants.get((run, index))) is None:
            return
        if tenant.allocation:
            self._links[tenant.allocation.name].send(ToAgent(tenant.ticket, run, order))
            is_abort = self._lease.histories[ROOT].is_aborting
            if is_abort and isinstance(order, i.StopGroup | i.CancelValidation):
                wait_s = order.grace_s + ABORT_WAIT_S
                asyncio.get_running_loop().call_later(wait_s, self._kill_if_running, tenant)
        elif i.calls_off(order):
            self._evict([tenant], None)
            self._plan()

    def _kill_if_running(self, tenant: f.Workload) -> None:
        allocation = tenant.allocation
        if allocation and tenant.ticket in allocation.tenants and not allocation.is_released:
            allocation.is_released = True
            self._links[allocation.name].kill()

    def _remove(self, tenant: f.Workload) -> None:
        del self._tenants[tenant.run, tenant.index]
        self._fleet.remove(tenant)

    def _evict(self, tenants: Sequence[f.Workload], fault: Fault | None) -> None:
        self._lease.check()  # Or a survey would clear a successor's files away as debris.
        groups = [tenant.run for tenant in tenants if tenant.is_group]
        if fault and would_recur(fault) and groups:
            self._desk.post(ROOT, e.FailedOutright(fault))
            fault = None if ROOT not in groups else fault
        for tenant in tenants:
            self._remove(tenant)
            if tenant.index is None:
                found = commits.survey(self._lease.folder.of(tenant.run))
                self._desk.post(tenant.run, e.GroupLost(fault, found))
            else:
                gone = e.ValidationGone(tenant.index, fault=fault and for_validation(fault))
                self._desk.post(tenant.run, gone)

    def _hear(self, tenant: f.Workload, word: e.Event, allocation: f.Allocation) -> None:
        match word:
            case e.FromGroup(news=AttemptStarted() as started):
                job = self._lease.histories.get(allocation.name)
                if job and not job.is_terminal:
                    word = replace(word, news=replace(started, allocation=allocation.name))
            case e.FromGroup(news=e.GroupEnded()) | e.ValidationGone():
                self._remove(tenant)
        self._desk.post(tenant.run, word)

    def _write(self, written: Written) -> None:
        path = self._lease.folder.root / written.path
        try:
            if written.opens:
                with closing(open_sink(path, written.heading)) as sink:
                    sink.write(written.data)
            else:
                files.append(path, written.data)
        except OSError:
            if written.heading is None:  # Training goes on without a log, but not without metrics.
                raise

    def _adopt(self) -> None:
        starts = []
        for allocation, link, orders in self._backend.adopt(self):
            self._fleet.allocations[allocation.name] = allocation
            self._links[allocation.name] = link
            starts += [(order, allocation) for order in orders]
        for order, allocation in sorted(starts, key=lambda pair: -pair[0].ticket):
            assert isinstance(order.order, i.Start)
            tenant = f.Workload(order.ticket, order.run, order.order)
            if self._tenants.setdefault((tenant.run, tenant.index), tenant) is tenant:
                self._fleet.reseat(tenant, allocation, order.grants)
                self.survivors.setdefault(tenant.run, set()).add(tenant.index)
        if self._links:
            asyncio.get_running_loop().call_soon(self._plan)
