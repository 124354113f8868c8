"""What an agent exchanges with its controller, with other agents, and with a worker."""

import signal

from runward._core.checkpoints import Manifest
from runward._core.data import Data, Tagged
from runward._core.events import FromGroup, ValidationGone
from runward._core.faults import Fault
from runward._core.group.messages import FromChild, WorkerOrder
from runward._core.instructions import Order
from runward._core.metrics import Row
from runward._core.placement import Grant, Grants, Node
from runward._core.spec import TrainSpec

WARNINGS = (signal.SIGTERM, signal.SIGUSR1)
"""From outside, these mean that preemption is near."""

STACK_SIGNAL = signal.SIGURG
"""Forces a stack dump. A process that doesn't know this ignores it.

It is a last resort, for a worker that holds the GIL and so can't answer `ShowStack`. Walking the
frames of Python code that is running crashes about one time in 600 (CPython 3.11).
"""


class Address(Tagged, frozen=True):
    host: str
    port: int


class Charter(Data, frozen=True):
    """An agent's first message: where it is. It comes on a pipe, as it may hold a secret."""

    root: str
    """The run's folder or, if the agent `relays`, a stand-in on its own node."""
    successor: str = ""
    """Once this file exists, the run is no longer the agent's to write to."""
    relays: bool = False
    node: int = 0
    """The first node's agent leads, and the others follow."""
    nodes: int = 1
    name: str | None = None
    cpus: float | None = None
    gpus: tuple[str, ...] | None = None
    """By default the agent finds these three out."""
    lead: Address | None = None
    listener_fd: int | None = None
    secret: bytes = b""
    actor_pid: int | None = None
    """The Ray actor that carries its messages, to be continued if it is suspended."""


# Between the controller and the lead agent.


class AskStacks(Tagged, frozen=True):
    pass


class Dismiss(Tagged, frozen=True):
    """No more tenants will come."""


class ToAgent(Data, frozen=True):
    ticket: int
    """Names one group or validation, for as long as the run lives."""
    run: str
    order: Order | AskStacks | Dismiss
    grants: Grants = {}


class Hello(Tagged, frozen=True):
    """The agents of all nodes have met."""

    nodes: tuple[Node, ...]


class Leaving(Tagged, frozen=True):
    """The agents take no more tenants. With a fault, those that they had are lost."""

    fault: Fault | None = None


class Written(Tagged, frozen=True):
    """For a file in the run's folder, from a node that doesn't see it."""

    path: str
    data: bytes
    opens: bool
    heading: str | None
    """A log's. None for a metrics file."""


class Lines(Tagged, frozen=True):
    """Output for the console. It is already in the logs."""

    source: str
    is_stderr: bool
    lines: list[str]


class Progress(Tagged, frozen=True):
    """Rank 0's latest report, a few times a second at most."""

    row: Row


class Stacks(Tagged, frozen=True):
    text: str


Aside = Lines | Progress | Stacks
"""These are shown, and decide nothing."""

Word = FromGroup | ValidationGone | Hello | Leaving | Written | Aside


class FromAgent(Tagged, frozen=True):
    ticket: int
    run: str
    message: Word


# Between the lead agent and the others. A crew is one attempt's processes on one node.


class Muster(Tagged, frozen=True):
    ticket: int
    run: str
    spec: TrainSpec
    grant: Grant
    checkpoint: Manifest | None
    """The one to carry on from, or to validate."""
    validates: bool = False
    attempt: int = 0
    tag: str = ""
    """New for each attempt."""
    first_rank: int = 0
    node_rank: int = 0
    nodes: int = 1
    meeting: Address | None = None
    """Where the ranks meet. Rank 0's crew chooses, and tells."""


class AskDumps(Tagged, frozen=True):
    number: int


class Dumps(Tagged, frozen=True):
    number: int
    texts: dict[int, str]


CrewOrder = WorkerOrder | AskDumps
CrewEvent = FromChild | Address | Dumps


class ToCrew(Data, frozen=True):
    crew: int
    order: Muster | CrewOrder


class FromCrew(Tagged, frozen=True):
    crew: int
    events: list[CrewEvent]


class Present(Tagged, frozen=True):
    node: int
    name: str
    size: Node


class Signal(Tagged, frozen=True):
    name: str


FromFollower = FromCrew | FromAgent | Present | Signal

# From an agent to a worker.


class Launch(Tagged, frozen=True):
    """A worker's first message: who it is."""

    root: str
    run: str
    spec: TrainSpec
    env: dict[str, str]
    checkpoint: Manifest | None
    validates: bool
    rank: int
    local_rank: int
    local_size: int
    node_rank: int
    attempt: int
    tag: str
    device: int | None
    """Its GPU, counted among those that it can see."""


class ShowStack(Tagged, frozen=True):
    """Asks a worker to write its stacks to its stack pipe."""


class Stop(Tagged, frozen=True):
    """The SIGTERM that comes with this is ours, and no preemption warning."""
