"""What a run was asked to do. A spec and the code files that it names are all `resume` needs."""

from typing import Literal

from msgspec.structs import replace

from runward._model.data import Data, Tagged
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


class Torch(Data, frozen=True):
    backend: str | None = None
    timeout_s: float = 1800.0


class Function(Tagged, frozen=True):
    code: str
    """A file in the run's `code` folder."""
    torch: Torch | None = None
    overrides: bytes | None = None
    """A trial's config, pickled."""


class Script(Tagged, frozen=True):
    argv: tuple[str, ...]
    form: Literal["file", "module", "program"] = "file"
    master_port: int | None = None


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


class ClusterSpec(Data, frozen=True):
    scheduler: str
    backoff: Backoff
    poll_interval_s: float
    host: str | None = None
    ssh_options: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()
    queue_full: tuple[str, ...] = ()


class _Backend(Tagged, frozen=True):
    grace_period_s: float = 5.0
    start_method: Literal["fork", "spawn"] | None = None


class LocalSpec(_Backend, frozen=True, tag="local"):
    pass


class BatchSpec(_Backend, frozen=True, kw_only=True, tag="batch"):
    cluster: ClusterSpec
    python: str
    max_jobs: int
    warning_s: float
    settings: dict[str, int | str] = {}
    """Fields of `schedulers.Request`."""
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()
    workers_per_node: int | None = None
    validation_jobs: bool = True


class RaySpec(_Backend, frozen=True, tag="ray"):
    address: str | None = None
    workers_per_node: int | None = None


BackendSpec = LocalSpec | BatchSpec | RaySpec


class Objective(Data, frozen=True):
    metric: str
    mode: Mode


class RetentionPolicy(Data, frozen=True):
    keep: int | None = None
    objective: Objective | None = None
    ranked_on: Objective | None = None
    """A sweep's objective. The checkpoint that validated best by it is kept as well."""


class ValidationSpec(Data, frozen=True):
    code: str
    max_in_flight: int = 1
    timeout_s: float | None = None
    resources: Resources = Resources()


class TrialSpec(Tagged, frozen=True, tag="trial"):
    """What sets a trial apart. The rest comes from its sweep's current spec."""

    index: int
    config: Metrics
    """For readers: values that JSON can't hold appear as their repr."""
    pickled: bytes
    resources: Resources


class TrainSpec(Tagged, frozen=True, tag="train"):
    task: Function | Script
    origin: Origin
    resources: Resources = Resources()
    retry: RetryPolicy = RetryPolicy()
    hang_timeout_s: float | None = None
    retention: RetentionPolicy = RetentionPolicy()
    validation: ValidationSpec | None = None
    backend: BackendSpec = LocalSpec()
    storage_url: str | None = None
    """Where the checkpoints go, if not into the run's folder. It ends with the run's name."""
    preload: tuple[str, ...] = ()
    judged: bool = False
    """Each report waits to hear whether to go on."""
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

    @property
    def is_script(self) -> bool:
        return isinstance(self.task, Script)


class SweepSpec(Tagged, frozen=True, tag="sweep"):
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


class JobSpec(Tagged, frozen=True, tag="job"):
    cluster: ClusterSpec
    name: str
    """In the queue."""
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


RootSpec = TrainSpec | SweepSpec | JobSpec
Spec = RootSpec | TrialSpec


def inputs(spec: Spec) -> tuple[Metrics | None, tuple[str, ...] | None]:
    """A run's or a trial's config, and a script's command line."""
    task = spec.task if isinstance(spec, TrainSpec) else None
    config = spec.config if isinstance(spec, TrainSpec | TrialSpec) else None
    return config, task.argv if isinstance(task, Script) else None


def training_of(root: Spec) -> TrainSpec:
    """The settings of a run, or those that a sweep's trials share."""
    assert isinstance(root, TrainSpec | SweepSpec)
    return root.trial if isinstance(root, SweepSpec) else root


def training_for(trial: TrialSpec, sweep: SweepSpec) -> TrainSpec:
    assert isinstance(sweep.trial.task, Function)
    task = replace(sweep.trial.task, overrides=trial.pickled)
    return replace(sweep.trial, task=task, resources=trial.resources, config=trial.config)
