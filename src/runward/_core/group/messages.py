"""The group machine's events and instructions. Those from and to workers go on the wire as is."""

from enum import StrEnum
from typing import Any

from runward._core.events import FromGroup, Tick
from runward._core.instructions import GroupOrder
from runward._model.checkpoints import KeptCheckpoint, Manifest, ValidationRequest
from runward._model.data import Data, Tagged
from runward._model.faults import Fault
from runward._model.reports import Row


class Op(StrEnum):
    """The collectives, by the names that users know them by."""

    START = "start-up"
    BARRIER = "barrier()"
    BROADCAST = "broadcast_from_rank_zero()"
    ALL_GATHER = "all_gather()"
    PREEMPTION = "get_preemption_info()"
    VERDICT = "report()"


class Shard(Data, frozen=True):
    """One rank's files for a checkpoint. `Staged` follows, once they are copied and flushed."""

    path: str
    name: str | None = None
    external: bool = False
    """They are to stay where they are: outside the run, or at a URL."""
    source: str = ""
    """The same for ranks that copied them from one folder."""
    taken_at: float = 0.0
    rank: int = 0


# From a worker.


class Report(Tagged, frozen=True):
    rank: int
    row: bytes
    """A `Row`, as the line that goes into the metrics file. It is rarely decoded."""
    shard: Shard | None = None
    validation: ValidationRequest | None = None


class Staged(Tagged, frozen=True):
    rank: int
    report: int


class AwaitCommits(Tagged, frozen=True):
    """Answer once this rank's reports so far are paired, and their checkpoints committed."""

    rank: int


class Join(Tagged, frozen=True):
    rank: int
    op: Op
    value: bytes | None = None


class AskCheckpoints(Tagged, frozen=True):
    rank: int
    validated: bool
    timeout_s: float | None = None


class Warned(Tagged, frozen=True):
    rank: int
    signal: str


class Heard(Tagged, frozen=True):
    """A handler of the user's has got one of the warning signals."""

    signal: str


class Handles(Tagged, frozen=True):
    """The user's code has set a handler for one."""


class Reads(Tagged, frozen=True):
    """The user's code asks for its checkpoint."""


class Done(Tagged, frozen=True):
    """A trial has reported `done`, and all ranks have made that report."""


class Held(Tagged, frozen=True):
    """The storage is out of reach, and is being tried again."""

    reason: str


class Returning(Tagged, frozen=True):
    """Part of a return value that needs a file. The worker's own agent writes it."""

    file: str
    data: bytes


class Returned(Tagged, frozen=True):
    rank: int
    value: Any = None
    file: str | None = None


class Raised(Tagged, frozen=True):
    rank: int
    fault: Fault


class Exiting(Tagged, frozen=True):
    """It called `sys.exit` with an error code. Its threads or children may delay the exit."""

    code: int


class CannotStart(Tagged, frozen=True):
    """Nothing is wrong with the user's code: a fork failed, or a port is taken."""

    reason: str


FromWorker = (
    Report
    | Staged
    | AwaitCommits
    | Join
    | AskCheckpoints
    | Warned
    | Heard
    | Handles
    | Reads
    | Done
    | Returning
    | Held
    | Returned
    | Raised
    | CannotStart
)

# From the agent.


class Spawned(Tagged, frozen=True):
    rank: int
    host: str
    pid: int
    gpus: tuple[str, ...] = ()


class Printed(Tagged, frozen=True):
    pass


class Exited(Tagged, frozen=True):
    """All that the worker sent has been heard. `fault` is None for a script that succeeded."""

    rank: int
    fault: Fault | None


class Gone(Tagged, frozen=True):
    """So are its descendants."""

    rank: int


class Committed(Tagged, frozen=True):
    manifest: Manifest


class WriteFailed(Tagged, frozen=True):
    fault: Fault


class Vacate(Tagged, frozen=True):
    """The nodes are about to be taken away. The workers may save, and are not restarted here."""

    notice_s: float
    signal: str | None = None
    """None at the time limit. What a signal means, only the scheduler's records will tell."""
    held_s: float = 0.0
    """How long the agents have had the nodes."""


class StacksDumped(Tagged, frozen=True):
    attempt: int
    text: str


FromChild = FromWorker | Spawned | Printed | Exited | Gone | WriteFailed
GroupEvent = FromChild | GroupOrder | Committed | Vacate | StacksDumped | Tick

# Instructions.


class Preemption(Data, frozen=True):
    signal: str
    ranks: tuple[int, ...]
    left_s: float


class Answer(Tagged, frozen=True):
    """What a waiting worker is told. Which field is set depends on what it asked."""

    values: tuple[bytes, ...] = ()
    latest: str | None = None
    checkpoints: tuple[KeptCheckpoint, ...] = ()
    preemption: Preemption | None = None


class Reply(Tagged, frozen=True):
    ranks: tuple[int, ...]
    answer: Answer


class SpawnWorkers(Tagged, frozen=True):
    attempt: int
    latest: Manifest | None


class StopWorkers(Tagged, frozen=True):
    grace_s: float


class SignalWorkers(Tagged, frozen=True):
    signal: str


class Commit(Tagged, frozen=True):
    """Merge the shards, lowest rank first, and answer `Committed` or `WriteFailed`."""

    index: int
    shards: tuple[Shard, ...]
    row: Row
    validation: ValidationRequest | None

    @property
    def name(self) -> str:
        return next(filter(None, (s.name for s in self.shards)), f"checkpoint_{self.index:06d}")


class Draft(Tagged, frozen=True):
    """This commit will follow once its files are ready. Whatever can be done before saves time."""

    commit: Commit


class DumpStacks(Tagged, frozen=True):
    attempt: int


class Suspend(Tagged, frozen=True):
    """The group has vacated its nodes without ending. Whoever comes next decides how it goes on."""


WorkerOrder = Reply | StopWorkers | SignalWorkers
GroupInstruction = WorkerOrder | SpawnWorkers | Draft | Commit | DumpStacks | FromGroup | Suspend
