"""What a run was asked to do. A spec and the code files that it names are all `resume` needs."""

from typing import Any, ClassVar, Literal

import msgspec
from msgspec.structs import replace

from runward._model.data import Data
from runward._model.provenance import Invocation
from runward._model.reports import Metrics, Mode
from runward._model.retry import Backoff, RetryPolicy


class Resources(Data, frozen=True):
    """What a group of processes needs. `cpus` and `gpus` are for each one."""

    workers: int = 1
    cpus: float | None = None
    """None asks for an equal share of the machine, or in a sweep for one core."""
    gpus: float = 0.0
    memory_mb: int | None = None
    """Only a cluster sets it aside."""
    fewest: int = 0
    """An elastic group has from this many up to `workers`. It is 0 for a group of a fixed size."""


class Torch(Data, frozen=True):
    backend: str | None = None
    timeout_s: float = 1800.0


class Function(Data, frozen=True, tag="Function"):
    code: str
    """A file in the run's `code` folder."""
    torch: Torch | None = None
    overrides: bytes | None = None
    """A trial's config, pickled."""


class Printout(Data, frozen=True):
    """Which metrics are needed of a script, and how they are found in what it prints."""

    metrics: tuple[str, ...]
    pattern: str | None = None
    """The user's regular expression, in place of the usual forms."""
    is_read: bool = True
    """False for a script that is known to call `report()`."""


class Script(Data, frozen=True, tag="Script"):
    argv: tuple[str, ...]
    form: Literal["file", "module", "program"] = "file"
    master_port: int | None = None
    spellings: dict[str, dict[str, str]] = {}
    """In a sweep, by parameter and `repr`, the values that were typed in another way."""
    printout: Printout | None = None
    overrides: bytes | None = None
    """A trial's config, pickled. It fills the placeholders in `argv`."""


class Tasks(Data, frozen=True):
    """What a map's workers are to call their function or their command on."""

    items: str
    """A file in the run's `code` folder."""
    count: int
    digest: str
    """The same for the same items in the same order."""
    timeout_s: float | None = None


class Origin(Data, frozen=True):
    """Where the run was started, so that workers find the same files and modules."""

    cwd: str
    sys_path: tuple[str, ...]
    executable: str
    python: str
    portable: bool = False
    """`sys_path` leaves Python's own folders out, since a node's Python brings others."""
    source: str | None = None
    """A folder in the run's `code` folder, with the project's files as they were."""
    is_copy: bool = False
    """`cwd` is in the copy of a project that is on another machine."""
    invocation: Invocation | None = None


class ClusterSpec(Data, frozen=True):
    scheduler: str
    backoff: Backoff
    poll_interval_s: float
    host: str | None = None
    ssh_options: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()
    queue_full: tuple[str, ...] = ()


BackendSpec = dict[str, Any]
"""A backend's name under "type", and its settings, which that backend's module defines."""


class Objective(Data, frozen=True):
    metric: str
    mode: Mode


class RetentionPolicy(Data, frozen=True):
    keep: int | None = None
    objective: Objective | None = None
    ranked_on: Objective | None = None
    """A sweep's objective. The checkpoint that validated best by it is kept as well."""
    frequency: int = 0
    """A trainable that is a class reports a checkpoint after so many steps."""


class ValidationSpec(Data, frozen=True):
    code: str
    max_in_flight: int = 1
    timeout_s: float | None = None
    resources: Resources = Resources()


class StartingPoint(Data, frozen=True):
    """What a run's workers get in place of a checkpoint, until it has one of its own."""

    asked: str
    source: str
    """The path or URL that `asked` stood for then. Before that, the awaited run that will tell."""
    code: str = ""
    """The folder in `code` that has the run's own copy. Empty until the checkpoint is taken."""
    version: str = ""
    """Tells a run's checkpoint from any other that has had its path."""
    is_aside: bool = False
    """A `State` saved it outside its loop, where the code may have changed the parts."""
    resume_code: str | None = None
    """The copy of the earlier checkpoint from which that run would itself go on, if another."""
    superseded_by: str = ""
    """What the source, an awaited run, has come to give instead. It is part of the experiment."""


class _Spec(Data, frozen=True):
    """What code can ask of any kind of run, without knowing which kind it is."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def training(self) -> "TrainSpec | None":
        """The settings of the workers that the run starts, if it has its own."""
        return None

    @property
    def command(self) -> tuple[str, ...] | None:
        """A training script's command line."""
        return None

    @property
    def awaits(self) -> tuple[str, ...]:
        """The runs that must have finished first: paths, from the folder that this run is in."""
        return self.training.after if self.training else ()

    @property
    def untaken_start(self) -> StartingPoint | None:
        """The run's `start_from`, while its checkpoint is still to come from an awaited run."""
        start = self.training.start_from if self.training else None
        return start if start and not start.code else None

    @property
    def code_files(self) -> set[str | None]:
        """The names that the spec refers to in the run's `code` folder."""
        return set()


class TrialSpec(_Spec, frozen=True, tag="trial"):
    """A trial's own config and resources, or a map's worker's. The rest is its parent's."""

    index: int
    config: Metrics
    """For readers: values that JSON can't hold appear as their repr."""
    pickled: bytes
    resources: Resources
    told: int = 0
    """How many results the searcher had when it chose the config."""


class TrainSpec(_Spec, frozen=True, tag="train"):
    task: Function | Script
    origin: Origin
    resources: Resources = Resources()
    retry: RetryPolicy = RetryPolicy()
    hang_timeout_s: float | None = None
    retention: RetentionPolicy = RetentionPolicy()
    validation: ValidationSpec | None = None
    backend: BackendSpec = msgspec.field(default_factory=lambda: {"type": "local"})
    storage_url: str | None = None
    """Where the checkpoints go, if not into the run's folder. It ends with the run's name."""
    preload: tuple[str, ...] = ()
    judged: bool = False
    """Each report waits for the verdict of a scheduler or a stop rule."""
    takes_turns: bool = False
    """The scheduler may pause a trial, and clone its checkpoint."""
    saves_on_stop: bool = False
    """An early stop waits for the end of a step, and for a save."""
    is_quiet: bool = False
    """The console gets only warnings and failures."""
    started_by: Literal["", "python", "sweep", "hydra", "map", "Map"] = ""
    """How a sweep was started, so that advice can be given in its user's terms."""
    retry_code: str | None = None
    """The code file of the exception types and functions in `retry_on`."""
    stop_code: str | None = None
    """The code file of `RunConfig.stop`."""
    callbacks_code: str | None = None
    """The code file of `RunConfig.callbacks`."""
    config: Metrics | None = None
    """For readers, as in `TrialSpec`."""
    token: str = ""
    """Tells the run from any other that has had its name. Its first controller chooses it."""
    experiment: dict[str, str] = {}
    """What the run's name stands for, with a sweep's space: see `_core/experiment.py`."""
    tasks: Tasks | None = None
    after: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    start_from: StartingPoint | None = None

    @property
    def is_script(self) -> bool:
        """Whether the worker's process is the script's. A map's worker runs it in others."""
        return isinstance(self.task, Script) and not self.tasks

    @property
    def starter(self) -> str:
        return self.started_by or ("run" if self.is_script else "python")

    @property
    def is_local(self) -> bool:
        """Whether the workers run on the controller's machine."""
        return not self.origin.portable

    @property
    def grace_s(self) -> float:
        """How long a process has between SIGTERM and SIGKILL."""
        return float(self.backend.get("grace_period_s", 5.0))

    @property
    def sizes(self) -> range:
        """The numbers of workers that the group may have: whole nodes, if its range is of such."""
        most, per_node = self.resources.workers, self.backend.get("workers_per_node") or 1
        fewest = self.resources.fewest or most
        return range(fewest, most + 1, 1 if fewest % per_node or most % per_node else per_node)

    @property
    def training(self) -> "TrainSpec":
        return self

    @property
    def command(self) -> tuple[str, ...] | None:
        return self.task.argv if isinstance(self.task, Script) else None

    @property
    def code_files(self) -> set[str | None]:
        task = self.task.code if isinstance(self.task, Function) else None
        validation = self.validation.code if self.validation else None
        start = (self.start_from.code, self.start_from.resume_code) if self.start_from else ()
        rules = (self.retry_code, self.stop_code, self.callbacks_code, *start)
        items = self.tasks.items if self.tasks else None
        return {task, validation, self.origin.source, items, *rules}

    def with_training(self, training: "TrainSpec") -> "TrainSpec":
        return training

    def for_trial(self, trial: TrialSpec) -> "TrainSpec":
        task = replace(self.task, overrides=trial.pickled)
        return replace(self, task=task, resources=trial.resources, config=trial.config)


class SweepSpec(_Spec, frozen=True, tag="sweep"):
    trial: TrainSpec
    code: str
    """The code file of the searcher and the scheduler."""
    num_samples: int
    planned: int | None
    """The number of trials, or None to go on until the time or the searcher runs out."""
    seed: int
    objective: Objective | None = None
    max_concurrent: int | None = None
    time_budget_s: float | None = None
    fail_fast: bool = False
    give_up_after: int | None = 20
    trade_offs: tuple[Objective, ...] = ()
    """The objectives of a sweep that has several, and so no `objective`."""
    repeat: int = 1
    """So many trials in a row have one config, and are ranked on their mean."""

    config: ClassVar[None] = None

    @property
    def objectives(self) -> tuple[Objective, ...]:
        return (self.objective,) if self.objective else self.trade_offs

    @property
    def training(self) -> TrainSpec:
        return self.trial

    @property
    def code_files(self) -> set[str | None]:
        return {self.code, *self.trial.code_files}

    def with_training(self, training: TrainSpec) -> "SweepSpec":
        return replace(self, trial=training)


class MapSpec(_Spec, frozen=True, tag="map"):
    worker: TrainSpec
    max_concurrent: int | None = None

    config: ClassVar[None] = None
    planned: ClassVar[None] = None
    time_budget_s: ClassVar[None] = None
    give_up_after: ClassVar[None] = None
    fail_fast: ClassVar[bool] = False

    @property
    def tasks(self) -> Tasks:
        assert self.worker.tasks is not None
        return self.worker.tasks

    @property
    def training(self) -> TrainSpec:
        return self.worker

    @property
    def command(self) -> tuple[str, ...] | None:
        return self.worker.command

    @property
    def code_files(self) -> set[str | None]:
        return self.worker.code_files

    def with_training(self, training: TrainSpec) -> "MapSpec":
        return replace(self, worker=training)


class JobSpec(_Spec, frozen=True, tag="job"):
    cluster: ClusterSpec
    name: str
    """The job's name in the queue."""
    script: bytes | None
    argv: tuple[str, ...]
    """The script's arguments or, with no script, the command."""
    settings: dict[str, int | str] = {}
    """Fields of `schedulers.Request`."""
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    folder: str | None = None
    """The job's folder on the cluster. By default it is inside the run's."""
    cwd: str | None = None
    """Where the job starts. By default, in its folder."""
    inputs: dict[str, str] = {}
    """Their paths here, by their names there."""
    outputs: tuple[str, ...] = ()
    retry: RetryPolicy = RetryPolicy()
    avoid: tuple[str, ...] = ()
    """Nodes that are known to be bad."""
    epilogue: str = ""
    """Bash that follows the script's exit. It is there if a controller stands by in the job."""
    contents: dict[str, str] = {}
    """Digests of its inputs, and of the code that its arguments name."""
    after: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    token: str = ""
    follow_up: BackendSpec | None = None
    """How to submit the small job that starts this one, once those that it awaits have ended."""
    invocation: Invocation | None = None

    config: ClassVar[None] = None

    @property
    def awaits(self) -> tuple[str, ...]:
        return self.after


WithWorkers = TrainSpec | SweepSpec | MapSpec
RootSpec = WithWorkers | JobSpec
Spec = RootSpec | TrialSpec


def with_start(spec: Spec, start: StartingPoint) -> WithWorkers:
    assert isinstance(spec, WithWorkers)
    return spec.with_training(replace(spec.training, start_from=start))


def invocation_of(spec: Spec) -> Invocation | None:
    if isinstance(spec, TrialSpec):
        return None
    return spec.invocation if isinstance(spec, JobSpec) else spec.training.origin.invocation


def with_invocation(spec: RootSpec, invocation: Invocation | None) -> RootSpec:
    if isinstance(spec, JobSpec):
        return replace(spec, invocation=invocation)
    origin = replace(spec.training.origin, invocation=invocation)
    return spec.with_training(replace(spec.training, origin=origin))


def is_same_work(old: Spec, new: Spec) -> bool:
    """Whether two specs differ at most in when and by whom they were given."""
    if isinstance(old, TrialSpec) or isinstance(new, TrialSpec):
        return old == new
    return with_invocation(old, None) == with_invocation(new, None)


def invocation_id(spec: Spec) -> str:
    """A spec that has no invocation on record goes by its snapshot's name."""
    if invocation := invocation_of(spec):
        return invocation.id
    return (spec.training and spec.training.origin.source) or ""


def tags_of(spec: Spec) -> tuple[str, ...]:
    settings = spec if isinstance(spec, JobSpec) else spec.training
    return settings.tags if settings else ()


def items_of(spec: Spec) -> str | None:
    """The digest of a map's items."""
    return spec.tasks.digest if isinstance(spec, MapSpec) else None
