"""The allocation pool: which allocations a controller asks for, and what it places in each.

An allocation is some nodes with an agent on each: this machine, a batch job or a placement group.
Workloads are placed in order, so that a stream of small ones can't starve a large one.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.job_steps import Failed, StepResult, Trouble
from runward._core.pool import messages as m
from runward._core.pool.adoption import still_owed
from runward._core.pool.allocation import AllocationMachine, AllocationState
from runward._core.pool.awaited import Awaited
from runward._core.pool.elastic import ElasticPlanner, is_first_request, is_further
from runward._core.pool.faults import (
    NO_JOB_TO_SPARE,
    TOO_FEW_LEFT,
    for_validation,
    too_large,
    would_recur,
)
from runward._core.pool.placement import Grants
from runward._core.pool.policy import PoolPolicy
from runward._core.tree import RunTree
from runward._model.faults import Fault
from runward._model.records import ROOT, AttemptFailed, AttemptStarted
from runward._model.spec import Resources

ABORT_WAIT_S = 15.0
"""In an abort, an allocation is cancelled if a workload outlasts its grace period by this much."""


class AllocationPool:
    """Takes the runs' orders and the backend's events. `plan` then gives what is to be done."""

    def __init__(self, policy: PoolPolicy, tree: RunTree, last_ticket: int = 0) -> None:
        self._policy, self._tree, self._last_ticket = policy, tree, last_ticket
        self._limit = policy.max_allocations
        # Allocations that were given up before they became jobs leave gaps in the numbers.
        self._named = max((int(name.rpartition("_")[2]) for name in tree.allocations), default=0)
        self.allocations: dict[str, AllocationMachine] = {}
        self.workloads: dict[tuple[str, int | None], m.Workload] = {}
        """The unended workloads, by run and checkpoint index. A group has no index."""
        self._waiting: dict[int, m.Workload] = {}
        self._bad_nodes: set[str] = set()
        self._awaiting, self._elastic = e.Awaiting(""), ElasticPlanner(policy, tree)
        self._out: list[m.PoolInstruction] = []
        self.demand = 0
        """How many groups could run at once, though they are not yet waiting."""
        self.is_winding_up = False

    @property
    def has_room(self) -> bool:
        """Whether another child run could start, or could cause an allocation to be asked for."""
        if self._waiting or not self._policy.is_fixed:
            return not self._waiting
        nodes = [free for allocation in self._open for free in allocation.nodes]
        return not nodes or any(free.has_room for free in nodes)

    @property
    def deadline(self) -> float:
        """When `plan` is next due, if nothing else happens."""
        since = min((allocation.empty_since for allocation in self._open), default=math.inf)
        waits = (awaited.joins_at for awaited in self._awaited())
        allocations = (allocation.deadline for allocation in self.allocations.values())
        return min([since + self._policy.linger_s, self._elastic.deadline, *allocations, *waits])

    def adopt(self, survivors: Iterable[m.Survivor]) -> dict[str, list[m.WorkloadNews]]:
        """Take over what the last controller left. Returns each allocation's news to hear again."""
        backlogs, placed = {}, []
        for survivor in survivors:
            allocation = self._add(survivor.name, survivor.need, survivor.is_dedicated)
            for event in (m.Connected(survivor.nodes), m.Accepted(), *survivor.events):
                allocation.handle(event, -math.inf)
            allocation.was_used = bool(survivor.workloads)
            unfinished, backlogs[survivor.name] = still_owed(self._tree, survivor)
            placed += [(workload, allocation) for workload in unfinished]
        for workload, allocation in sorted(placed, key=lambda pair: -pair[0].ticket):
            if self.workloads.setdefault((workload.run, workload.index), workload) is workload:
                workload.joins_group = allocation.is_dedicated and not workload.is_group
                for at, grant in workload.grants.items():
                    is_colocated = self._policy.is_colocated(workload)
                    allocation.nodes[at].take_again(grant, group=not is_colocated)
                workload.allocation, allocation.workloads[workload.ticket] = (
                    allocation.name,
                    workload,
                )
        return backlogs

    def order(self, run: str, order: i.Order, now: float) -> None:
        if isinstance(order, i.Start):
            self._last_ticket += 1
            new = m.Workload(self._last_ticket, run, order)
            self.workloads[run, new.index] = self._waiting[new.ticket] = new
            return
        index = order.index if isinstance(order, i.CancelValidation) else None
        if (workload := self.workloads.get((run, index))) is None:
            return  # The order has crossed the news that its workload has ended.
        if workload.allocation is not None:
            wait_s = math.inf
            if isinstance(order, i.ListCheckpoints):
                workload.waits_since = math.inf
            if isinstance(order, i.StopGroup | i.CancelValidation):
                is_abort = self._tree.root.is_aborting
                wait_s = order.grace_s + (ABORT_WAIT_S if is_abort else self._policy.stop_wait_s)
            self.allocations[workload.allocation].send(workload, order, now + wait_s)
        elif i.calls_off(order):
            self._evict([workload], None)

    def handle(self, name: str, event: m.AllocationEvent, now: float) -> None:
        allocation = self.allocations[name]
        match event:
            case m.WorkloadNews(ticket, news):
                if workload := allocation.workloads.get(ticket):
                    self._pass_on(workload, news, now)
            case m.GuestLost(guest):
                if lost := self.allocations.get(guest):
                    self._elastic.lose_guest(lost, name, now)
            case m.Gone():
                fault = allocation.fault_of(event)
                self._out += self._elastic.note_gone(allocation, fault, self._elastic_group, now)
                self._lose(allocation, fault)
            case _:
                allocation.handle(event, now)
        if isinstance(event, m.AgentsUp):  # Whatever made us do with fewer may have passed.
            self._limit = min(self._policy.max_allocations, self._limit + 1)
            self._bad_nodes -= {*allocation.avoid} & {*event.names}  # The cluster had no others.
            self._mark_bad_nodes()
            self._elastic.note_up(allocation, event.names, now)
        elif isinstance(event, m.JobSeen) and any(map(_is_queue_full, event.results)):
            self._meet_full_queue(allocation, now)

    def plan(self, now: float) -> list[m.PoolInstruction]:
        """The instructions that follow from all that has happened since the last call."""
        self._move_groups(now)
        self._join_groups(now)
        self._place_waiting()
        self._plan_elastic(now)
        for allocation in self.allocations.values():
            allocation.tick(now)
            self._release_if_idle(allocation, now)
        self._acquire()
        needed = (a for a in self.allocations.values() if not is_further(a, self._elastic_group))
        waits = (wait for a in needed if (wait := a.awaiting).reason)
        worst = max(waits, key=lambda wait: wait.stalled, default=e.Awaiting(""))
        if worst != self._awaiting:
            self._awaiting = worst
            self._out.append(i.Post(ROOT, worst))
        instructions, self._out[:] = self._out[:], []
        return instructions

    @property
    def _open(self) -> list[AllocationMachine]:
        return [allocation for allocation in self.allocations.values() if allocation.is_open]

    @property
    def _elastic_group(self) -> m.Workload | None:
        """Only a run that is no sweep can have one."""
        group = self.workloads.get((ROOT, None))
        return group if group and group.is_elastic else None

    def _plan_elastic(self, now: float) -> None:
        group, planner = self._elastic_group, self._elastic
        members = planner.members(group, self._open)
        if group and (placed := planner.place(group, members)):
            self._start_in(*placed, group)
        planner.tick(now, group, members)
        if group and planner.is_stranded(group, members):
            self._evict([group], TOO_FEW_LEFT)
        elif group:
            planner.release_surplus(group, members)
            if group.allocation:
                self._out += planner.joins(group, self.allocations[group.allocation], members)

    def _add(self, name: str, need: Resources, is_dedicated: bool) -> AllocationMachine:
        self.allocations[name] = AllocationMachine(name, need, self._out, is_dedicated=is_dedicated)
        return self.allocations[name]

    def _mark_bad_nodes(self) -> None:
        for allocation in self.allocations.values():
            allocation.bad = {
                at for at, name in enumerate(allocation.names) if name in self._bad_nodes
            }

    def _move_groups(self, now: float) -> None:
        """Stop the groups that are to leave a bad node. Their runs then order new ones."""
        for group in [each for each in self.workloads.values() if each.is_moving]:
            group.is_moving = False
            self.order(group.run, i.StopGroup(group.order.spec.grace_s), now)

    def _awaited(self) -> Iterator[Awaited]:
        for validation in () if self._policy.colocates_validations else self._waiting.values():
            group = self.workloads.get((validation.run, None))
            if group and group.allocation and group.waits_since < math.inf:
                coming = [each for each in self._open if self._policy.suits(each, validation)]
                if not (validation.joins_group or any(each.has_agents for each in coming)):
                    yield Awaited(validation, group, self.allocations[group.allocation], coming)

    def _join_groups(self, now: float) -> None:
        for awaited in list(self._awaited()):
            is_at_limit = not awaited.coming and len(self._open) >= self._limit
            if is_at_limit and not awaited.fits:
                self._evict([awaited.validation], NO_JOB_TO_SPARE)
            elif is_at_limit or now >= awaited.joins_at:
                awaited.validation.joins_group = awaited.group.joins_group = True

    def _place_waiting(self) -> None:
        reserved: set[str] = set()  # For an earlier group, which waits for room in them.
        for workload in list(self._waiting.values()):
            suited = [each for each in self._open if self._policy.suits(each, workload)]
            if self._policy.is_fixed and self._open and not suited:
                nodes = [free.node for free in self._open[0].nodes]
                self._evict([workload], too_large(workload.need, nodes))
                continue
            if workload.is_elastic:
                continue
            free = [each for each in suited if not (workload.is_group and each.name in reserved)]
            if not any(self._place(each, workload) for each in free) and workload.is_group:
                reserved.update(each.name for each in suited)

    def _place(self, allocation: AllocationMachine, workload: m.Workload) -> bool:
        if grants := self._policy.take_room(allocation, workload):
            choice = len(allocation.nodes) if self._policy.is_fixed else allocation.cluster_size
            has_spare_node = choice - len(self._bad_nodes) > len(grants)
            if isinstance(workload.order, i.StartGroup) and has_spare_node:
                workload.order = replace(workload.order, may_move=True)
            self._start_in(allocation, grants, workload)
        return bool(grants)

    def _start_in(
        self, allocation: AllocationMachine, grants: Grants, workload: m.Workload
    ) -> None:
        del self._waiting[workload.ticket]
        workload.allocation, workload.grants = allocation.name, grants
        allocation.workloads[workload.ticket], allocation.was_used = workload, True
        allocation.send(workload, workload.order)

    def _release_if_idle(self, allocation: AllocationMachine, now: float) -> None:
        wanting = itertools.chain(self._waiting.values(), filter(None, [self._elastic_group]))
        is_awaited = any(self._policy.suits(allocation, each) for each in wanting)
        if allocation.workloads or (is_awaited and allocation.is_open):
            allocation.empty_since = math.inf
            return
        allocation.empty_since = min(allocation.empty_since, now)
        is_kept = allocation.is_open and self._policy.keeps_empty(allocation, now)
        if self.is_winding_up or not is_kept:
            allocation.release(now)

    def _acquire(self) -> None:
        """Ask for one allocation at a time, so that a refusal or a full queue is met once."""
        policy, open_, waiting = self._policy, self._open, self._waiting.values()
        is_asking = any(allocation.state is AllocationState.REQUESTED for allocation in open_)
        if is_asking or len(self.allocations) >= self._limit:
            return
        group = self._elastic_group
        is_starting = group is not None and group.allocation is None
        if group and is_starting and self._ask_for_members(group):
            return
        for workload in waiting:
            if workload is group or (is_starting and policy.is_colocated(workload)):
                continue
            if (count := policy.shortfall(workload, open_, waiting, self.demand)) > 0:
                is_group = workload.is_group
                is_dedicated = is_group and not (policy.is_shared or policy.is_fixed)
                self._ask(workload, workload.need, count if is_group else 1, is_dedicated)
                return
        if group and not is_starting:
            self._ask_for_members(group)

    def _ask_for_members(self, group: m.Workload) -> bool:
        workers, exclude = self._elastic.request(group, self.allocations.values(), self._limit)
        if workers:
            self._ask(group, replace(group.need, workers=workers), 1, False, exclude)
        return workers > 0

    def _ask(
        self,
        workload: m.Workload,
        need: Resources,
        count: int,
        is_dedicated: bool,
        exclude: tuple[str, ...] = (),
    ) -> None:
        self._named += 1
        name = f"job_{self._named:03d}"
        avoid = tuple(sorted({*self._bad_nodes, *workload.bad_nodes}))
        allocation = self._add(name, need, is_dedicated)
        allocation.avoid, allocation.exclude = avoid, exclude
        self._out.append(m.Acquire(name, need, count, is_dedicated, avoid, exclude))

    def _meet_full_queue(self, allocation: AllocationMachine, now: float) -> None:
        """Make do with the allocations that the queue has taken, if they can do the work."""
        allocation.met_full_queue = True
        others = [each for each in self._open if each.state is not AllocationState.REQUESTED]
        others = [each for each in others if each is not allocation]
        if self._policy.is_shared and any(other.slots(allocation.need) for other in others):
            self._limit = len(others)
            allocation.release(now)

    def _pass_on(
        self, workload: m.Workload, news: e.FromGroup | e.ValidationGone, now: float
    ) -> None:
        match news:
            case e.FromGroup(news=AttemptStarted() as started):
                workload.is_moving, workload.waits_since = False, math.inf
                if workload.allocation in self._tree:
                    news = replace(news, news=replace(started, allocation=workload.allocation))
            case e.FromGroup(news=AttemptFailed(failure, decision)) if decision.moves:
                workload.is_moving = True
                self._bad_nodes.add(failure.cause.node)
                self._mark_bad_nodes()
            case e.FromGroup(news=e.CheckpointsWanted(_, True)):
                workload.waits_since = min(workload.waits_since, now)
            case e.FromGroup(news=e.GroupEnded()) | e.ValidationGone():
                self._remove(workload)
        self._out.append(i.Post(workload.run, news))

    def _lose(self, gone: AllocationMachine, fault: Fault | None) -> None:
        del self.allocations[gone.name]
        workloads = list(gone.workloads.values())
        if fault and not gone.is_released and (would_recur(fault) or not gone.has_started):
            workloads += self._stranded(gone)
            if would_recur(fault) and self._policy.is_shared:
                # If each refused allocation were replaced, workloads would wait for ever.
                self._limit = max(1, len(self._open))
        self._evict(workloads, fault)

    def _stranded(self, gone: AllocationMachine) -> list[m.Workload]:
        """The workloads that waited for this allocation, and that no other suits."""

        def waited(workload: m.Workload) -> bool:
            if workload.is_elastic:
                return is_first_request(gone, workload)
            return bool(gone.slots(workload.need)) or gone.need == workload.need

        return [
            workload
            for workload in self._waiting.values()
            if (self._policy.is_fixed or waited(workload))
            and not any(self._policy.suits(other, workload) for other in self._open)
        ]

    def _evict(self, workloads: Sequence[m.Workload], fault: Fault | None) -> None:
        groups = [workload.run for workload in workloads if workload.is_group]
        if fault and would_recur(fault) and groups:
            self._out.append(i.Post(ROOT, e.FailedOutright(fault)))
            fault = fault if ROOT in groups else None
        for workload in workloads:
            self._remove(workload)
            if workload.index is None:
                self._out.append(i.Post(workload.run, e.GroupLost(fault)))
            else:
                gone = e.ValidationGone(workload.index, fault=fault and for_validation(fault))
                self._out.append(i.Post(workload.run, gone))

    def _remove(self, workload: m.Workload) -> None:
        del self.workloads[workload.run, workload.index]
        self._waiting.pop(workload.ticket, None)
        if allocation := self.allocations.get(workload.allocation or ""):
            allocation.remove(workload)
            for at, grant in workload.grants.items():
                allocation.nodes[at].give_back(grant, group=not self._policy.is_colocated(workload))


def _is_queue_full(result: StepResult) -> bool:
    return isinstance(result, Failed) and result.trouble is Trouble.QUEUE_FULL
