"""Messages between a controller and an allocation's lead agent."""

from runward._core.events import FromGroup, ValidationGone
from runward._core.instructions import Order
from runward._core.pool.messages import OfAgents
from runward._core.pool.placement import Grants
from runward._model.data import Data
from runward._model.reports import Row


class Address(Data, frozen=True, tag="Address"):
    host: str
    port: int


class AgentConfig(Data, frozen=True):
    """The settings that an agent starts with. They come on a pipe, as they may hold a secret."""

    root: str
    """The run's folder or, if the agent `relays`, a stand-in on its own node."""
    fence: str = ""
    """Once this file is gone, the run is no longer the agent's to write to."""
    relays: bool = False
    node: int = 0
    """The node's number. The agent on node 0 leads, and the others follow."""
    nodes: int = 1
    name: str | None = None
    cpus: float | None = None
    gpus: tuple[str, ...] | None = None
    """By default the agent finds its name, CPUs and GPUs out for itself."""
    memory_mb: int | None = None
    interface: str | None = None
    """The network that the user has chosen for the nodes to meet on."""
    is_evictable: bool = False
    """SIGTERM means that a scheduler is ending the job."""
    lead: Address | None = None
    listener_fd: int | None = None
    secret: bytes = b""
    guest_host: str = ""
    """On Ray, the address at which the lead of an elastic group's allocation takes guests."""
    actor_pid: int | None = None
    """The Ray actor that carries the agent's messages. The agent continues it if it is stopped."""


class AskStacks(Data, frozen=True, tag="AskStacks"):
    """Asks for the stacks of a group's workers."""


class Dismiss(Data, frozen=True, tag="Dismiss"):
    """Tells the agents that no more work will come, so that they exit once they are idle."""


class ToAgent(Data, frozen=True):
    """An order for the lead agent, with the group or validation that it is about."""

    ticket: int
    """The number that names one group or validation, for as long as the run lives."""
    run: str
    order: Order | AskStacks | Dismiss
    grants: Grants = {}


class Written(Data, frozen=True, tag="Written"):
    """Data for the controller to write to the run's folder, from a node that doesn't see it."""

    path: str
    data: bytes
    opens: bool
    heading: str | None
    """The heading of a log, or None for a metrics file."""


class Lines(Data, frozen=True, tag="Lines"):
    """Output for the console. It is already in the logs."""

    source: str
    is_stderr: bool
    lines: list[str]


class Progress(Data, frozen=True, tag="Progress"):
    """Rank 0's latest report, a few times a second at most."""

    row: Row


class Stacks(Data, frozen=True, tag="Stacks"):
    """The answer to `AskStacks`."""

    text: str


Display = Lines | Progress | Stacks
"""The messages that are only shown to a person, and decide nothing."""

AgentMessage = FromGroup | ValidationGone | OfAgents | Written | Display


class FromAgent(Data, frozen=True, tag="FromAgent"):
    """A message for the controller, with the group or validation that it is about."""

    ticket: int
    run: str
    message: AgentMessage
