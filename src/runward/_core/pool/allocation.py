"""The allocation machine: some nodes with an agent on each, from request to release."""

import math
from enum import Enum, auto

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.history import History
from runward._core.job_steps import Seen
from runward._core.pool import messages as m
from runward._core.pool.faults import NO_AGENTS, for_workloads
from runward._core.pool.placement import NodeResources
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.jobs import Phase, status_of
from runward._model.reasons import Why
from runward._model.spec import Resources
from runward._model.states import State

STATUS_LAG_S = 90.0
"""A status that says that a job waits may be this much older than the news that its agents are up.

Busy schedulers answer slowly, and some sites answer from a cache.
"""
LEAVE_WAIT_S = 30.0
"""Agents that are still there this long after they were released are cancelled."""


class AllocationState(Enum):
    """Where an allocation is between its request and its release."""

    REQUESTED = auto()
    QUEUED = auto()
    UP = auto()
    DRAINING = auto()
    """The agents finish what they have, and take nothing new."""
    LOST = auto()
    """The agents have failed. The scheduler may yet requeue their job."""
    RELEASING = auto()
    CANCELLING = auto()


class Trigger(Enum):
    """What moves an allocation from one state to another."""

    ACCEPTED = auto()
    AGENTS_UP = auto()
    AGENTS_LEAVING = auto()
    AGENTS_LOST = auto()
    REQUEUED = auto()
    RELEASE = auto()
    CANCEL = auto()


S, T = AllocationState, Trigger
_WITHOUT_AGENTS = {T.AGENTS_UP: S.UP, T.RELEASE: S.CANCELLING, T.CANCEL: S.CANCELLING}
_WITH_AGENTS = {
    T.AGENTS_LOST: S.LOST,
    T.REQUEUED: S.QUEUED,
    T.RELEASE: S.RELEASING,
    T.CANCEL: S.CANCELLING,
}
TRANSITIONS: dict[AllocationState, dict[Trigger, AllocationState]] = {
    S.REQUESTED: {**_WITHOUT_AGENTS, T.ACCEPTED: S.QUEUED, T.AGENTS_LOST: S.LOST},
    S.QUEUED: {**_WITHOUT_AGENTS, T.AGENTS_LOST: S.LOST},
    S.UP: {**_WITH_AGENTS, T.AGENTS_LEAVING: S.DRAINING},
    S.DRAINING: {**_WITH_AGENTS, T.AGENTS_UP: S.UP},
    S.LOST: {**_WITHOUT_AGENTS, T.REQUEUED: S.QUEUED},
    S.RELEASING: dict.fromkeys((T.AGENTS_LOST, T.REQUEUED, T.CANCEL), S.CANCELLING),
    S.CANCELLING: {},
}
"""A trigger that a state doesn't list changes nothing. `Gone` ends the machine in any state."""


class AllocationMachine:
    """One allocation's state and workloads. It decides when the allocation must be cancelled."""

    def __init__(
        self, name: str, need: Resources, out: list[m.PoolInstruction], *, is_dedicated: bool
    ) -> None:
        """Instructions are appended to `out`."""
        self.name, self.need, self._out = name, need, out
        self.is_dedicated = is_dedicated
        """True if it serves one group, whose order is sent early to start with no controller."""
        self.state = S.REQUESTED
        self.nodes: list[NodeResources] = []
        """Empty until their size is known."""
        self.names: tuple[str, ...] = ()
        self.cluster_size = 0
        self.avoid: tuple[str, ...] = ()
        """The nodes that it was asked to keep off."""
        self.exclude: tuple[str, ...] = ()
        """Those that it must."""
        self.bad: set[int] = set()
        """Those of its nodes, by position, that workloads are kept off."""
        self.lost: set[int] = set()
        self.address: tuple[str, int] | None = None
        self.joined: i.JoinGroup | None = None
        """The last such order, which holds until the allocation gets another or a group."""
        self.workloads: dict[int, m.Workload] = {}
        self.met_full_queue = self.is_out_of_time = False
        self.was_used = False
        """True once any workload has been placed here."""
        self.empty_since = math.inf
        self._was_up = self._is_called_off = False
        self._last_fault: Fault | None = None
        self._job: History | None = None
        self._awaiting = e.Awaiting("")
        self._requeueable_at = math.inf
        """The time after which a status of WAITING means that the job was requeued."""
        self._cancel_at: dict[int | None, float] = {}
        """When to cancel it, by the ticket of a stopping workload. None is for the agents."""

    @property
    def is_open(self) -> bool:
        """Whether it can take workloads, now or once it is up."""
        return self.state in (S.REQUESTED, S.QUEUED, S.UP)

    @property
    def is_elastic(self) -> bool:
        """Whether it was asked for as a part of an elastic group."""
        return bool(self.need.fewest)

    @property
    def has_agents(self) -> bool:
        return self.state in (S.UP, S.DRAINING, S.RELEASING)

    @property
    def is_released(self) -> bool:
        return self.state in (S.RELEASING, S.CANCELLING)

    @property
    def has_started(self) -> bool:
        """Whether its agents were ever heard from."""
        return self._was_up or self._last_fault is not None

    @property
    def deadline(self) -> float:
        return min(self._cancel_at.values(), default=math.inf)

    @property
    def awaiting(self) -> e.Awaiting:
        """Why the allocation has no nodes yet, for the run's status."""
        if (run := self._job) is None:
            return self._awaiting
        reason, job, is_awaited = run.reason, run.job, not (self.has_agents or self.is_released)
        if not reason and run.outcome is None and is_awaited and job and job.id:
            why = Why.JOB_ENDING if self.state is S.LOST or job.reason else Why.JOB_SETTING_UP
            reason = why(id=job.id) if job.phase is Phase.RUNNING else status_of(job)
        return e.Awaiting(reason, stalled=run.state is State.PAUSED)

    def slots(self, need: Resources) -> int:
        """How many workloads with this need it holds when it is empty."""
        if not self.nodes:
            return int(need == self.need)
        if need.memory_mb and not self.need.memory_mb:  # It has only the site's default.
            return 0
        return sum(free.node.holds(need) for free in self.nodes) // need.workers

    def handle(self, event: m.AllocationEvent, now: float) -> None:
        match event:
            case m.Accepted():
                self._trigger(T.ACCEPTED)
            case m.Connected(nodes, cluster_size):
                self.cluster_size = cluster_size
                self.nodes = self.nodes or [NodeResources(node) for node in nodes]
                self._awaiting = e.Awaiting("")
            case m.NodeGone(node):
                self.lost.add(node)
            case m.AgentsUp(nodes, names, address):
                self.names, self.bad, self.lost = names, set(), set()
                self.address, self.joined = address, None
                self.nodes = self.nodes or [NodeResources(node) for node in nodes]
                self._was_up, self._last_fault, self.is_out_of_time = True, None, False
                self._requeueable_at = now + STATUS_LAG_S
                self._trigger(T.AGENTS_UP)
            case m.AgentsLeaving(fault, at_time_limit):
                self.is_out_of_time |= at_time_limit
                self._last_fault, self._requeueable_at = fault, -math.inf
                self._trigger(T.AGENTS_LOST if fault else T.AGENTS_LEAVING)
            case e.Awaiting():
                self._awaiting = event
            case m.JobSeen(job, results):
                self._job = job
                for result in results:
                    if isinstance(result, Seen) and result.status:
                        self._see_phase(result.status.phase, now)
                if job.job and job.job.id:
                    self._trigger(T.ACCEPTED)
        self._cancel_if_unheard()

    def send(self, workload: m.Workload, order: i.Order, must_end_at: float = math.inf) -> None:
        self._out.append(m.Send(workload, order))
        if self.is_dedicated and isinstance(order, i.HoldRestarts | i.StopGroup | i.SaveAndStop):
            self._is_called_off = i.calls_off(order)
            self._cancel_if_unheard()
        if must_end_at < self._cancel_at.get(workload.ticket, math.inf):
            self._cancel_at[workload.ticket] = must_end_at

    def remove(self, workload: m.Workload) -> None:
        del self.workloads[workload.ticket]
        self._cancel_at.pop(workload.ticket, None)

    def release(self, now: float) -> None:
        self._trigger(T.RELEASE)
        if self.state is S.RELEASING:
            self._cancel_at.setdefault(None, now + LEAVE_WAIT_S)

    def cancel(self) -> None:
        self._trigger(T.CANCEL)

    def tick(self, now: float) -> None:
        if now >= self.deadline:
            self._cancel_at = {}
            self._trigger(T.CANCEL)

    def fault_of(self, gone: m.Gone) -> Fault | None:
        """What the allocation's end means for the workloads that are still in it."""
        fault = gone.fault
        if gone.is_exit and fault:
            fault = for_workloads(fault, was_up=self._was_up)
        elif gone.is_exit and not self._was_up:
            fault = NO_AGENTS
        if self._last_fault and (fault is None or fault.exit is Exit.WORKER_LOST):
            return self._last_fault  # The lead agent knew which node it was.
        if fault and fault.kind is Kind.LOST and self._job and len(self.names) == 1:
            return replace(fault, node=self.names[0])
        return fault

    def _trigger(self, trigger: Trigger) -> None:
        if (state := TRANSITIONS[self.state].get(trigger)) is not None:
            self.state = state
            if state is S.RELEASING:
                self._out.append(m.Release(self.name))
            elif state is S.CANCELLING:
                self._out.append(m.Cancel(self.name))

    def _see_phase(self, phase: Phase, now: float) -> None:
        if phase is Phase.RUNNING and self.has_agents:
            self._requeueable_at = -math.inf
        elif phase is Phase.WAITING and now >= self._requeueable_at:
            self._trigger(T.REQUEUED)
            groups = (workload for workload in self.workloads.values() if workload.is_group)
            self._out += [i.Post(group.run, e.Requeued()) for group in groups]

    def _cancel_if_unheard(self) -> None:
        """Cancel a job whose one group was stopped while no agent was there to hear of it."""
        if self._is_called_off and not self.has_agents:
            self._trigger(T.CANCEL)
