"""Messages between a controller and an allocation's lead agent."""

from runward._core.events import FromGroup, ValidationGone
from runward._core.instructions import Order
from runward._core.pool.placement import Grants, Node
from runward._model.data import Data, Tagged
from runward._model.faults import Fault
from runward._model.reports import Row


class Address(Tagged, frozen=True):
    host: str
    port: int


class AgentConfig(Data, frozen=True):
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


Display = Lines | Progress | Stacks
"""These are shown, and decide nothing."""

AgentMessage = FromGroup | ValidationGone | Hello | Leaving | Written | Display


class FromAgent(Tagged, frozen=True):
    ticket: int
    run: str
    message: AgentMessage
