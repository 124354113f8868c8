"""The group machine's events and instructions. Those from and to workers go on the wire as is."""

from enum import StrEnum
from typing import Any

from runward._core.events import FromGroup, StoredState, TasksDone, Tick
from runward._core.instructions import GroupOrder
from runward._model.checkpoints import (
    KeptCheckpoint,
    Manifest,
    SaveKind,
    StateSave,
    ValidationRequest,
)
from runward._model.data import Data
from runward._model.faults import Fault
from runward._model.records import NodeDescribed
from runward._model.reports import Row
from runward._model.tasks import Ranges
from runward._model.timing import GpuUse


class Op(StrEnum):
    """The collectives, by the names that users know them by."""

    START = "start-up"
    BARRIER = "barrier()"
    BROADCAST = "broadcast_from_rank_zero()"
    ALL_GATHER = "all_gather()"
    PREEMPTION = "get_preemption_info()"
    VERDICT = "report()"
    STEP = "a step of State's loop"
    SAVED = "a save of State"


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
    state: StateSave | None = None


# From a worker.


class Report(Data, frozen=True, tag="Report"):
    rank: int
    row: bytes
    """A `Row`, as the line that goes into the metrics file. It is rarely decoded."""
    shard: Shard | None = None
    validation: ValidationRequest | None = None


class Staged(Data, frozen=True, tag="Staged"):
    rank: int
    report: int


class AwaitCommits(Data, frozen=True, tag="AwaitCommits"):
    """Answer once this rank's reports so far are paired, and their checkpoints committed."""

    rank: int


class Join(Data, frozen=True, tag="Join"):
    rank: int
    op: Op
    value: bytes | None = None


class AskCheckpoints(Data, frozen=True, tag="AskCheckpoints"):
    rank: int
    validated: bool
    timeout_s: float | None = None


class AskTasks(Data, frozen=True, tag="AskTasks"):
    count: int


class Lap(Data, frozen=True, array_like=True):
    """A rank's own time for each batch of one step, without what it spent waiting for others."""

    data_s: float
    compute_s: float


class Stepped(Data, frozen=True, tag="Stepped"):
    """A rank with a `State` is between two steps. It waits for a `NextStep`."""

    rank: int
    step: int
    size: int = 0
    """The bytes that a save would write."""
    period_s: float | None = None
    """The time between saves, if the user has chosen it."""
    wants_save: bool = False
    has_left: bool = False
    """The rank has left the loop."""
    holds: bool = False
    """The rank keeps each step's state until the next, so that it can be rescued."""
    digests: dict[str, int] = {}
    """Of each part that it now holds."""
    parts: dict[str, bytes] = {}
    """Small parts, whole. If the rank dies, no other may have the same."""
    laps: tuple[Lap, ...] = ()
    data_s: float = 0.0
    saving_s: float = 0.0
    """These three are since the rank's last `Stepped`."""
    micro_batches: int = 0
    """How many batches the ranks share in a step of `State.steps`."""


class Saved(Data, frozen=True, tag="Saved"):
    """A rank has staged its files, if it has any, for an automatic save or a rescue."""

    rank: int
    row: Row
    shard: Shard | None
    is_rescue: bool = False


class Offer(Data, frozen=True, tag="Offer"):
    """The steps after which a rank holds the whole state. It stays as it is from now on."""

    rank: int
    steps: tuple[int, ...]


class Warned(Data, frozen=True, tag="Warned"):
    rank: int
    signal: str


class Heard(Data, frozen=True, tag="Heard"):
    """A handler of the user's has got one of the warning signals."""

    signal: str


class Handles(Data, frozen=True, tag="Handles"):
    """The user's code has set a handler for a warning signal."""


class Reads(Data, frozen=True, tag="Reads"):
    """The user's code asks for its checkpoint."""


class Debugging(Data, frozen=True, tag="Debugging"):
    """A rank has stopped at a debugger's prompt, or has left it."""

    rank: int
    is_at_prompt: bool


class Done(Data, frozen=True, tag="Done"):
    """A trial has reported `done`, and all ranks have made that report."""


class Held(Data, frozen=True, tag="Held"):
    """The storage is out of reach, and is being tried again."""

    reason: str


class Returning(Data, frozen=True, tag="Returning"):
    """Part of a return value that needs a file. The worker's own agent writes it."""

    file: str
    data: bytes


class Returned(Data, frozen=True, tag="Returned"):
    rank: int
    value: Any = None
    file: str | None = None


class Raised(Data, frozen=True, tag="Raised"):
    rank: int
    fault: Fault


class Exiting(Data, frozen=True, tag="Exiting"):
    """The worker called `sys.exit` with an error code. Its threads may delay the exit."""

    code: int


class CannotStart(Data, frozen=True, tag="CannotStart"):
    """Nothing is wrong with the user's code: a fork failed, or a port is taken."""

    reason: str


FromWorker = (
    Report
    | Staged
    | AwaitCommits
    | Join
    | AskCheckpoints
    | AskTasks
    | TasksDone
    | Stepped
    | Saved
    | Offer
    | Warned
    | Heard
    | Handles
    | Reads
    | Debugging
    | Done
    | Returning
    | Held
    | Returned
    | Raised
    | CannotStart
)

# From the agent.


class Spawned(Data, frozen=True, tag="Spawned"):
    rank: int
    host: str
    pid: int
    gpus: tuple[str, ...] = ()


class Printed(Data, frozen=True, tag="Printed"):
    pass


class GpusRead(Data, frozen=True, tag="GpusRead"):
    """How much the GPUs of one node's workers are in use, by their ids."""

    host: str
    gpus: dict[str, GpuUse]


class RowPrinted(Data, frozen=True, tag="RowPrinted"):
    """Rank 0 has printed a sweep's metric. The other ranks have no part in it, and none waits."""

    row: bytes


class Unscored(Data, frozen=True, tag="Unscored"):
    """Rank 0 is exiting, and has neither printed nor reported the metric that its sweep needs."""

    fault: Fault


class Exited(Data, frozen=True, tag="Exited"):
    """All that the worker sent has been heard. `fault` is None for a script that succeeded."""

    rank: int
    fault: Fault | None


class Gone(Data, frozen=True, tag="Gone"):
    """The worker has exited, and so have all its descendants."""

    rank: int


class Committed(Data, frozen=True):
    manifest: Manifest


class WriteFailed(Data, frozen=True, tag="WriteFailed"):
    fault: Fault


class Vacate(Data, frozen=True):
    """The nodes are about to be taken away. The workers may save, and are not restarted here."""

    notice_s: float
    signal: str | None = None
    """None at the time limit. What a signal means, only the scheduler's records will tell."""
    held_s: float = 0.0
    """How long the agents have had the nodes."""
    sends: str | None = None
    """The signal that the workers are yet to be warned with."""


class Member(Data, frozen=True):
    """A node that an elastic group may use."""

    name: str
    workers: int
    guest: str = ""
    """Its allocation, unless that is the lead agent's own."""


class NodeJoined(Data, frozen=True):
    node: int
    member: Member


class NodeLeaving(Data, frozen=True):
    """A guest's job is about to end. The rest of the group stays."""

    node: int
    vacate: Vacate


class NodeLost(Data, frozen=True):
    """The ends of its workers follow."""

    node: int


class Surveyed(Data, frozen=True):
    """The answer to `Survey`."""

    found: StoredState | Fault | None
    """A fault if the storage can't be used. None if there was no need to look through it."""


class StacksDumped(Data, frozen=True):
    attempt: int
    text: str


FromChild = (
    FromWorker
    | Spawned
    | NodeDescribed
    | Printed
    | GpusRead
    | RowPrinted
    | Unscored
    | Exited
    | Gone
    | WriteFailed
)
NodeEvent = NodeJoined | NodeLeaving | NodeLost
GroupEvent = (
    FromChild | GroupOrder | NodeEvent | Committed | Surveyed | Vacate | StacksDumped | Tick
)

# Instructions.


class Preemption(Data, frozen=True):
    signal: str
    ranks: tuple[int, ...]
    left_s: float


class NextStep(Data, frozen=True):
    """What all ranks are to do between these two steps."""

    saves: bool = False
    stops: bool = False
    """After the save, they are to wait until they are stopped."""
    is_warned: bool = False
    holds: bool = False
    differing: tuple[str, ...] = ()
    """The parts that are not the same on every rank."""
    unannounced: int = 0
    """So many steps may pass before the next `Stepped`."""


class AskOffer(Data, frozen=True, tag="AskOffer"):
    pass


class WriteRescue(Data, frozen=True, tag="WriteRescue"):
    """Stage the state that was held after this step. Answer `Saved`, or an empty `Offer`."""

    step: int
    parts: dict[str, dict[int, bytes | None]]
    """Each part of rank 0's, and of ranks where it differs. None stands for the writer's own."""
    is_suspect: bool


class Answer(Data, frozen=True, tag="Answer"):
    """What a waiting worker is told. Which field is set depends on what it asked."""

    values: tuple[bytes, ...] = ()
    latest: str | None = None
    checkpoints: tuple[KeptCheckpoint, ...] = ()
    preemption: Preemption | None = None
    next_step: NextStep | None = None
    tasks: Ranges = ()
    is_last_step: bool = False
    """With a verdict: the ranks are to ask for a `NextStep` as soon as this step ends."""


class Reply(Data, frozen=True, tag="Reply"):
    ranks: tuple[int, ...]
    answer: Answer | AskOffer | WriteRescue


class SpawnWorkers(Data, frozen=True):
    attempt: int
    latest: Manifest | None
    layout: dict[int, int] = {}
    """How many workers each node gets, in the order of the ranks. By default, all of its grant."""


class LetGo(Data, frozen=True):
    """The group has no more use for these guest nodes."""

    nodes: tuple[int, ...]


class StopWorkers(Data, frozen=True, tag="StopWorkers"):
    grace_s: float


class SignalWorkers(Data, frozen=True, tag="SignalWorkers"):
    signal: str


class Commit(Data, frozen=True):
    """Merge the shards, lowest rank first, and answer `Committed` or `WriteFailed`."""

    index: int
    shards: tuple[Shard, ...]
    row: Row
    validation: ValidationRequest | None

    @property
    def state(self) -> StateSave | None:
        said = [shard.state for shard in self.shards if shard.state]
        return max(said, key=lambda state: state.is_suspect, default=None)

    @property
    def name(self) -> str:
        if self.state and self.state.kind is SaveKind.AUTOMATIC:
            return f"autosave_{self.index:06d}_step_{self.state.step}"
        return next(filter(None, (s.name for s in self.shards)), f"checkpoint_{self.index:06d}")


class Draft(Data, frozen=True):
    """This commit will follow once its files are ready. Whatever can be done before saves time."""

    commit: Commit


class Discard(Data, frozen=True):
    """Delete an automatic save that a later one has replaced. There may be no controller to."""

    manifest: Manifest


class Survey(Data, frozen=True):
    """Look at the storage before an attempt starts, and answer `Surveyed`."""

    latest: Manifest | None
    """If a person has deleted this checkpoint, the answer must list those that are left."""
    is_first: bool
    """This agent has not used the run's storage yet."""
    after_loss: bool
    """An earlier agent was lost, so the answer must list all that is stored."""


class DumpStacks(Data, frozen=True):
    attempt: int


class Suspend(Data, frozen=True):
    """The group has vacated its nodes without ending. Whoever comes next decides how it goes on."""


WorkerOrder = Reply | StopWorkers | SignalWorkers
GroupInstruction = (
    WorkerOrder
    | Survey
    | SpawnWorkers
    | LetGo
    | Draft
    | Commit
    | Discard
    | DumpStacks
    | FromGroup
    | Suspend
)
