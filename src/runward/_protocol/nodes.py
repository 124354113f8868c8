"""Messages between the lead agent and the agents of an allocation's other nodes."""

from runward._core.group.messages import FromChild, Vacate, WorkerOrder
from runward._core.pool.placement import Grant, Node
from runward._model.checkpoints import Manifest
from runward._model.data import Data
from runward._model.spec import TrainSpec
from runward._protocol.controller import Address, FromAgent


class StartWorkers(Data, frozen=True, tag="StartWorkers"):
    """Orders one node to start its share of an attempt's workers, or a validation."""

    ticket: int
    run: str
    spec: TrainSpec
    grant: Grant
    checkpoint: Manifest | None
    """The checkpoint to carry on from, or to validate."""
    validates: bool = False
    attempt: int = 0
    tag: str = ""
    """A random string that is new for each attempt."""
    world_size: int = 1
    """How many workers the attempt has, on all its nodes."""
    first_rank: int = 0
    node_rank: int = 0
    nodes: int = 1
    master: Address | None = None
    """MASTER_ADDR and MASTER_PORT. Rank 0's node is given none: it chooses, and reports them."""

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + len(self.grant.gpus))


class AskDumps(Data, frozen=True, tag="AskDumps"):
    """Asks for the stacks of a node's workers. The number pairs it with its `Dumps`."""

    number: int


class Dumps(Data, frozen=True, tag="Dumps"):
    """The stacks of a node's workers, by rank."""

    number: int
    texts: dict[int, str]


WorkersOrder = WorkerOrder | AskDumps

WorkersEvent = FromChild | Address | Dumps


class ToWorkers(Data, frozen=True, tag="ToWorkers"):
    """An order for a follower. The id names the workers that one `StartWorkers` started."""

    workers_id: int
    order: StartWorkers | WorkersOrder


class FromWorkers(Data, frozen=True, tag="FromWorkers"):
    workers_id: int
    events: list[WorkersEvent]


class Present(Data, frozen=True, tag="Present"):
    """A follower's first message, which says which node it is on."""

    node: int
    name: str
    size: Node
    guest: str = ""
    grant: Grant | None = None
    """A node of another allocation says which that is, and what it offers an elastic group."""


class Signal(Data, frozen=True, tag="Signal"):
    """Says that a follower has received a warning signal."""

    name: str


class Leaving(Data, frozen=True, tag="GuestLeaving"):
    """A guest node is about to hang up: once its job ends or, with no `vacate`, at once."""

    vacate: Vacate | None = None


class NotNeeded(Data, frozen=True, tag="NotNeeded"):
    """The elastic group has let this guest node go."""


FromFollower = FromWorkers | FromAgent | Present | Signal | Leaving
ToFollower = ToWorkers | NotNeeded
