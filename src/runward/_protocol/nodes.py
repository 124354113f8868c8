"""Messages between the lead agent and the agents of an allocation's other nodes."""

from runward._core.group.messages import FromChild, WorkerOrder
from runward._core.pool.placement import Grant, Node
from runward._model.checkpoints import Manifest
from runward._model.data import Data
from runward._model.spec import TrainSpec
from runward._protocol.controller import Address, FromAgent


class StartWorkers(Data, frozen=True, tag="StartWorkers"):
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


class AskDumps(Data, frozen=True, tag="AskDumps"):
    number: int


class Dumps(Data, frozen=True, tag="Dumps"):
    number: int
    texts: dict[int, str]


WorkersOrder = WorkerOrder | AskDumps

WorkersEvent = FromChild | Address | Dumps


class ToWorkers(Data, frozen=True):
    crew: int
    order: StartWorkers | WorkersOrder


class FromWorkers(Data, frozen=True, tag="FromWorkers"):
    crew: int
    events: list[WorkersEvent]


class Present(Data, frozen=True, tag="Present"):
    node: int
    name: str
    size: Node


class Signal(Data, frozen=True, tag="Signal"):
    name: str


FromFollower = FromWorkers | FromAgent | Present | Signal
