"""What a backend offers: allocations, each with a way to its lead agent.

A backend decides nothing. The allocation pool says when to ask for nodes, and when to return them.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import ClassVar, NoReturn

from runward._core.events import Awaiting, FromGroup, ValidationGone
from runward._core.history import History
from runward._core.job_steps import StepResult
from runward._core.pool import messages as m
from runward._core.pool.placement import Node
from runward._core.pool.policy import PoolPolicy
from runward._model.faults import Fault
from runward._model.spec import JobSpec, Resources, TrainSpec
from runward._os.tasks import Wakeup
from runward._protocol.controller import FromAgent, ToAgent
from runward._store.journal.lease import Lease

NodeEvent = FromAgent | m.JobSeen | m.Gone


class AllocationError(Exception):
    """The backend could not get the nodes."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


@dataclass
class JobHandle:
    """A batch job that the controller looks after as a child run, under the allocation's name."""

    history: History
    cancel: Callable[[], None]
    changed: Wakeup = field(default_factory=Wakeup)
    results: list[StepResult] = field(default_factory=list)
    """The results of the job's steps that the backend has not yet passed on."""
    has_ended: bool = False
    recorded: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the job's end is in the journal, and with it that of its workloads."""


@dataclass(frozen=True)
class NodeRequest:
    """What `Backend.acquire` is to get, and its ways back to the controller."""

    name: str
    need: Resources
    count: int
    """How many workloads with this need there are. The nodes must hold one, and may hold more."""
    is_dedicated: bool
    report: Callable[[m.Accepted | Awaiting], None]
    """For progress until the nodes are there."""
    open_job: Callable[[JobSpec | None], JobHandle]
    """Has a batch job submitted or, with None, follows the one that an earlier controller left."""
    avoid: tuple[str, ...] = ()
    """Nodes to keep off, if others can serve."""
    exclude: tuple[str, ...] = ()
    """Nodes that won't do, even if there are no others."""


class Nodes(ABC):
    """An allocation that takes orders."""

    sizes: Sequence[Node] = ()
    """What each node has, if that is known before the agents say so."""
    cluster_size = 0
    """How many nodes like these the backend could choose among, if it knows."""

    @abstractmethod
    def send(self, message: ToAgent) -> None: ...

    @abstractmethod
    def events(self) -> AsyncIterator[Sequence[NodeEvent]]:
        """What the agents say, in batches. The last event is `Gone`, once no process is left."""

    @abstractmethod
    def release(self) -> None:
        """Have the agents leave. They have no workloads."""

    @abstractmethod
    def cancel(self) -> None:
        """End the agents and their workloads, even if they don't answer."""


class Backend(ABC):
    """One controller's access to a source of nodes."""

    is_local: ClassVar[bool] = False
    """The workers run on the controller's machine, with its Python and its files."""
    outlives_controller = False
    policy: PoolPolicy

    def __init__(self, lease: Lease, training: TrainSpec) -> None:
        self._lease, self._training = lease, training
        self._has_many_groups = lease.tree.root.spec is not training

    @classmethod
    def create(cls, lease: Lease, training: TrainSpec) -> "Backend":
        return cls(lease, training)

    @classmethod
    def controller_environment(cls) -> dict[str, str]:
        """Variables that a controller in another process needs, to reach the same nodes."""
        return {}

    @abstractmethod
    def acquire(self, request: NodeRequest) -> AbstractAsyncContextManager[Nodes]:
        """Enters once the nodes take orders, or raises `AllocationError`. It may be cancelled.

        Leaving the block ends all that can't outlive the controller.
        """

    def survivors(self) -> Iterable[m.Survivor]:
        """The allocations that have outlived the last controller. Each is then acquired again."""
        return ()

    def close(self) -> None:  # noqa: B027 - most have nothing to do.
        pass


class NoBackend(Backend):
    """For a run that starts no workers, as a plain batch job. That job outlives its controller."""

    outlives_controller, policy = True, PoolPolicy()

    def __init__(self) -> None:
        pass

    def acquire(self, request: NodeRequest) -> NoReturn:
        raise AssertionError("a run with no workers has asked for nodes")


def for_pool(item: FromAgent) -> m.OfAgents | m.WorkloadNews | None:
    """An agent's message as the pool takes it. None for one that is only shown."""
    if isinstance(item.message, FromGroup | ValidationGone):
        return m.WorkloadNews(item.ticket, item.message)
    return item.message if isinstance(item.message, m.OfAgents) else None
