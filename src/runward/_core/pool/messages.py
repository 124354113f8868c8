"""The allocation pool's events and instructions, and the workloads that it places."""

import math
from dataclasses import dataclass, field

from runward._core import events as e
from runward._core import instructions as i
from runward._core.history import History
from runward._core.job_steps import StepResult
from runward._core.pool.placement import Grants, Node
from runward._model.data import Data
from runward._model.faults import Fault
from runward._model.spec import Resources


@dataclass(eq=False)
class Workload:
    """A group of workers or a validation, from its order until it has ended."""

    ticket: int
    """Names the workload to the agents, and is never used again."""
    run: str
    order: i.Start
    grants: Grants = field(default_factory=dict)
    allocation: str | None = None
    is_moving: bool = False
    """A group that is to leave a bad node, and has not yet been told to stop."""
    waits_since: float = math.inf
    """When a group's workers began to wait for their validations."""
    joins_group: bool = False
    """A validation that runs beside its group after all, or a group whose validations do."""

    @property
    def index(self) -> int | None:
        """The index of the checkpoint to validate. None for a group."""
        return None if isinstance(self.order, i.StartGroup) else self.order.manifest.index

    @property
    def is_group(self) -> bool:
        return self.index is None

    @property
    def is_elastic(self) -> bool:
        return bool(self.need.fewest)

    @property
    def bad_nodes(self) -> tuple[str, ...]:
        """Those that its run's earlier attempts have shown to be bad."""
        return self.order.spent.bad_nodes if isinstance(self.order, i.StartGroup) else ()

    @property
    def need(self) -> Resources:
        spec = self.order.spec
        return (
            spec.validation.resources if spec.validation and not self.is_group else spec.resources
        )


# What a backend tells of one allocation.


class Accepted(Data, frozen=True):
    """The cluster has taken the request, so another may be made."""


class Connected(Data, frozen=True):
    """Orders can be sent from now on, though no agent may be there to read them yet."""

    nodes: tuple[Node, ...]
    """Empty if only the agents can tell what the nodes have."""
    cluster_size: int = 0


class AgentsUp(Data, frozen=True, tag="Hello"):
    """The agents of all the nodes have met."""

    nodes: tuple[Node, ...]
    names: tuple[str, ...] = ()
    address: tuple[str, int] | None = None
    """Where other allocations can join this one, if it is for an elastic group."""


class NodeGone(Data, frozen=True, tag="NodeGone"):
    """The agents go on without this node, by its position."""

    node: int


class GuestLost(Data, frozen=True, tag="GuestLost"):
    """This other allocation had joined the group here, and has vanished."""

    guest: str


class AgentsLeaving(Data, frozen=True, tag="Leaving"):
    """The agents take no more workloads. With a fault, those that they had are lost."""

    fault: Fault | None = None
    at_time_limit: bool = False


class WorkloadNews(Data, frozen=True):
    ticket: int
    news: e.FromGroup | e.ValidationGone


class JobSeen(Data, frozen=True):
    """The history of the allocation's batch job, and the new results of its steps."""

    job: History
    results: tuple[StepResult, ...] = ()


class Gone(Data, frozen=True):
    """No process of the allocation is left. This is its last event."""

    fault: Fault | None = None
    is_exit: bool = False
    """The fault is how the agents' job or step exited, and None means that it exited with 0."""


OfAgents = AgentsUp | AgentsLeaving | NodeGone | GuestLost
AllocationEvent = Accepted | Connected | OfAgents | WorkloadNews | JobSeen | e.Awaiting | Gone


class Survivor(Data, frozen=True):
    """An allocation that has outlived the last controller, with all that passed between them."""

    name: str
    need: Resources
    is_dedicated: bool
    nodes: tuple[Node, ...]
    workloads: list[Workload]
    events: list[OfAgents | WorkloadNews]


# What the pool asks of the controller.


class Acquire(Data, frozen=True):
    """Get nodes for one workload with this need or, if that suits the backend, for `count`."""

    allocation: str
    need: Resources
    count: int
    is_dedicated: bool
    avoid: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    """Nodes that won't do, even if there are no others."""


class Send(Data, frozen=True):
    workload: Workload
    order: i.Order


class Release(Data, frozen=True):
    """Tell the agents to leave. `Gone` follows."""

    allocation: str


class Cancel(Data, frozen=True):
    """End the allocation without the help of its agents, or stop asking for it. `Gone` follows."""

    allocation: str


PoolInstruction = Acquire | Send | Release | Cancel | i.Post
