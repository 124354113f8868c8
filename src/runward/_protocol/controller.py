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
    """The settings that an agent starts with. They come on a pipe, as they may hold a secret."""

    root: str
    """The run's folder or, if the agent `relays`, a stand-in on its own node."""
    successor: str = ""
    """Once this file exists, the run is no longer the agent's to write to."""
    relays: bool = False
    node: int = 0
    """The node's number. The agent on node 0 leads, and the others follow."""
    nodes: int = 1
    name: str | None = None
    cpus: float | None = None
    gpus: tuple[str, ...] | None = None
    """By default the agent finds its name, CPUs and GPUs out for itself."""
    lead: Address | None = None
    listener_fd: int | None = None
    secret: bytes = b""
    actor_pid: int | None = None
    """The Ray actor that carries the agent's messages. The agent continues it if it is stopped."""


class AskStacks(Tagged, frozen=True):
    """Asks for the stacks of a group's workers."""


class Dismiss(Tagged, frozen=True):
    """Tells the agents that no more work will come, so that they exit once they are idle."""


class ToAgent(Data, frozen=True):
    """An order for the lead agent, with the group or validation that it is about."""

    ticket: int
    """The number that names one group or validation, for as long as the run lives."""
    run: str
    order: Order | AskStacks | Dismiss
    grants: Grants = {}


class Hello(Tagged, frozen=True):
    """Says that the agents of all nodes have connected, and what each node has."""

    nodes: tuple[Node, ...]


class Leaving(Tagged, frozen=True):
    """Says that the agents take no more work. With a fault, the work that they had is lost."""

    fault: Fault | None = None


class Written(Tagged, frozen=True):
    """Data for the controller to write to the run's folder, from a node that doesn't see it."""

    path: str
    data: bytes
    opens: bool
    heading: str | None
    """The heading of a log, or None for a metrics file."""


class Lines(Tagged, frozen=True):
    """Output for the console. It is already in the logs."""

    source: str
    is_stderr: bool
    lines: list[str]


class Progress(Tagged, frozen=True):
    """Rank 0's latest report, a few times a second at most."""

    row: Row


class Stacks(Tagged, frozen=True):
    """The answer to `AskStacks`."""

    text: str


Display = Lines | Progress | Stacks
"""The messages that are only shown to a person, and decide nothing."""

AgentMessage = FromGroup | ValidationGone | Hello | Leaving | Written | Display


class FromAgent(Tagged, frozen=True):
    """A message for the controller, with the group or validation that it is about."""

    ticket: int
    run: str
    message: AgentMessage
