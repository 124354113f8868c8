"""Messages between a controller and an allocation's lead agent."""

from runward._core.events import FromGroup, ValidationGone
from runward._core.instructions import Order
from runward._core.pool.messages import AgentsLeaving, AgentsUp
from runward._core.pool.placement import Grants
from runward._model.data import Data
from runward._model.reports import Row


class Address(Data, frozen=True, tag="Address"):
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


class AskStacks(Data, frozen=True, tag="AskStacks"):
    pass


class Dismiss(Data, frozen=True, tag="Dismiss"):
    """No more tenants will come."""


class ToAgent(Data, frozen=True):
    ticket: int
    """Names one group or validation, for as long as the run lives."""
    run: str
    order: Order | AskStacks | Dismiss
    grants: Grants = {}


class Written(Data, frozen=True, tag="Written"):
    """For a file in the run's folder, from a node that doesn't see it."""

    path: str
    data: bytes
    opens: bool
    heading: str | None
    """A log's. None for a metrics file."""


class Lines(Data, frozen=True, tag="Lines"):
    """Output for the console. It is already in the logs."""

    source: str
    is_stderr: bool
    lines: list[str]


class Progress(Data, frozen=True, tag="Progress"):
    """Rank 0's latest report, a few times a second at most."""

    row: Row


class Stacks(Data, frozen=True, tag="Stacks"):
    text: str


Display = Lines | Progress | Stacks
"""These are shown, and decide nothing."""

AgentMessage = FromGroup | ValidationGone | AgentsUp | AgentsLeaving | Written | Display


class FromAgent(Data, frozen=True, tag="FromAgent"):
    ticket: int
    run: str
    message: AgentMessage
