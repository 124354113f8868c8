"""`RunConfig` and the base class of its callbacks, whose hooks are given that config back."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from runward._model.errors import UsageError
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.checkpoints.remote import check_url
from runward._store.folder import StrPath, check_name, is_url
from runward._values.arguments import instance, one_of, optional, tag_list, texts
from runward._values.unsupported import unsupported
from runward.backends import Cluster, Local, Ray
from runward.runs._chains import After, names_in
from runward.runs._forking import StartFrom, text_of
from runward.train._config import CheckpointConfig, FailureConfig, ScalingConfig
from runward.train._stopping import StopCondition, check_stop

_NO_VERBOSITY = "verbose=0 leaves only warnings and failures, and there is no other choice"


@unsupported(
    storage_filesystem="give storage_path a folder or a URL",
    local_dir="it is called 'storage_path'",
    worker_runtime_env="set os.environ before fit() or, on Ray, give ray.init a runtime_env",
    sync_config="there is nothing to sync, as workers write to the run's folder",
    log_to_file="each rank's output always goes to the run's logs folder",
    health_config="use FailureConfig(hang_timeout_s=...)",
    logging_config=_NO_VERBOSITY,
    progress_reporter=_NO_VERBOSITY,
)
@dataclass(frozen=True)
class RunConfig:
    """Where a run lives, and how it is looked after.

    Args:
        name: One path component. Under the name of an earlier run, that run is carried on.
        storage_path: The folder of runs: by default `RUNWARD_STORAGE`, or `~/runward_results`.
            With a URL, checkpoints go there and the run's folder is in that default.
        failure_config: What is tried again.
        checkpoint_config: Which checkpoints are kept.
        backend: Where attempts execute: "local", "ray", a scheduler's name, the name of a cluster
            in `runward.toml`, or one of `runward.backends`.
        stop: End a run or trial early, as FINISHED: a dict such as `{"accuracy": 0.95}`, met when
            any metric reaches its value, a function of the run's name and its metrics, or a
            `tune.Stopper`.
        callbacks: Told of reports, validations, failures and changes of status.
        allow_changes: The keys of the config or the search space that may differ from those of
            the earlier run of this name, or True for any change.
        fresh: Move the earlier run of this name aside, under a numbered name, and start anew.
        start_from: A run, "RUN:best", a `Checkpoint` or a folder. `get_checkpoint()` gives it
            until this run has a checkpoint of its own.
        after: Runs that must have finished before this one starts.
        tags: Labels by which `ls`, `compare` and `runs.dataframe` can choose the run.
        verbose: With 0, the console gets only warnings and failures. The logs have the rest.
    """

    name: str | None = None
    storage_path: StrPath | None = None
    _: KW_ONLY
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    backend: Local | Cluster | Ray | str | None = None
    stop: StopCondition | None = None
    callbacks: "Sequence[UserCallback] | None" = None
    allow_changes: Sequence[str] | bool = False
    fresh: bool = False
    start_from: StartFrom | None = None
    after: After = ()
    tags: Sequence[str] | str = ()
    verbose: int | None = None

    def __post_init__(self) -> None:
        optional(check_name, "a run's name", self.name)
        if not isinstance(self.storage_path, str | os.PathLike | None):
            raise UsageError(f"storage_path must be a path, not {self.storage_path!r}")
        if is_url(self.storage_path):
            check_url(str(self.storage_path))
        optional(instance, "failure_config", self.failure_config, FailureConfig)
        optional(instance, "checkpoint_config", self.checkpoint_config, CheckpointConfig)
        if self.callbacks is not None:
            _check_callbacks(self.callbacks)
        if not isinstance(self.backend, Local | Cluster | Ray | str | None):
            raise UsageError(
                f"backend must be a name, or one of runward.backends, not {self.backend!r}"
            )
        if self.stop is not None:
            check_stop(self.stop)
        if not isinstance(self.allow_changes, bool):
            texts("a key in allow_changes", self.allow_changes)
        instance("fresh", self.fresh, bool)
        if self.start_from is not None:
            object.__setattr__(self, "start_from", text_of(self.start_from))
        object.__setattr__(self, "after", tuple(names_in(self.after)))
        object.__setattr__(self, "tags", tag_list(self.tags))
        one_of("verbose", self.verbose, 0, 1, 2, 3, None)


@dataclass(frozen=True)
class RunContext:
    """Which run a hook is called about, and which moment of it.

    Attributes:
        name: What `runs.get` takes: the run's name, or "SWEEP/trial_00003".
        trial: Such as "trial_00003". None for a training run, and for a sweep itself.
        path: The folder of the run or trial.
        attempt: Its number, from 1. It is 0 before the first.
        report: The number, from 1, of the report or of the validated checkpoint's report. After
            a restart it goes on from the checkpoint's. None in the other hooks.
        time: In seconds since 1970, when the report was made or anything else was recorded.
        run_id: Unique to the run or trial, and the same after a resume.
        train_loop_config: The run's or trial's config. What isn't plain data appears as text.
        scaling_config: None for a sweep itself.
        run_config: With its name and storage path filled in, and without its callbacks.
    """

    name: str
    trial: str | None
    path: str
    attempt: int
    report: int | None
    time: float
    run_id: str = field(repr=False)
    train_loop_config: dict[str, Any] | None = field(repr=False)
    scaling_config: ScalingConfig | None = field(repr=False)
    run_config: RunConfig = field(repr=False)
    _starts_over: int = field(default=0, repr=False, compare=False)

    def get_run_config(self) -> RunConfig:
        return self.run_config


class UserCallback:
    """Override any of these hooks, and give an instance to `RunConfig(callbacks=[...])`.

    They are called with keyword arguments, one at a time and in order, on a thread of the
    callback's own in the controller's process. The run never waits for them.
    """

    def after_report(
        self, run_context: RunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """Every rank has made this report, and its checkpoint, if any, is committed.

        `metrics` is in rank order.
        """

    def after_validation(
        self,
        run_context: RunContext,
        metrics: dict[str, Any],
        checkpoint: Checkpoint,
        error: Exception | None,
    ) -> None:
        """A validation returned `metrics`, or else failed or timed out with `error`."""

    def after_exception(
        self, run_context: RunContext, worker_exceptions: dict[int, Exception]
    ) -> None:
        """An attempt has failed, whether or not another follows. These are the culprits by rank."""

    def after_status_change(self, run_context: RunContext, status: str, detail: str) -> None:
        """The run, sweep or trial has a new status. Its last is FINISHED, ERRORED or ABORTED."""


_HOOKS = {name: hook for name, hook in vars(UserCallback).items() if name.startswith("after_")}
_NO_LOOP = "the controller has no steps of its own, so use on_trial_result"
_NEVER_CALLED = {
    "after_health_decision": "after_exception hears of a hang, as of any other failure",
    "on_step_begin": _NO_LOOP,
    "on_step_end": _NO_LOOP,
    "on_trial_restore": "on_trial_start hears of each start of a trial's workers",
}


def _check_callbacks(callbacks: object) -> None:
    if isinstance(callbacks, str) or not isinstance(callbacks, Sequence):
        raise UsageError(f"callbacks must be a list, not {type(callbacks).__name__}")
    for callback in callbacks:
        if not isinstance(callback, UserCallback):
            raise UsageError(f"callbacks must be train.UserCallback objects: {_advice(callback)}")
        for name, hook in _HOOKS.items():
            _check_hook(callback, name, list(inspect.signature(hook).parameters)[1:])
        for name, advice in _NEVER_CALLED.items():
            if hasattr(callback, name):
                raise UsageError(
                    f"{type(callback).__name__}.{name} would never be called: {advice}"
                )


def _advice(value: object) -> str:
    if isinstance(value, type) and issubclass(value, UserCallback):
        return f"give an instance, not the class: {value.__name__}()"
    name = type(value).__name__
    if hasattr(value, "on_trial_result"):
        return f"derive {name} from runward.tune.Callback"
    if hasattr(value, "after_report"):
        return f"derive {name} from runward.train.UserCallback"
    return f"{value!r:.80} is not one"


def _check_hook(callback: UserCallback, name: str, keywords: list[str]) -> None:
    """A wrong signature is refused now, since a hook may first be called when the run fails."""
    hook, title = getattr(callback, name), f"{type(callback).__name__}.{name}"
    if inspect.iscoroutinefunction(hook):
        raise UsageError(f"{title} can't be async: use asyncio.run() inside it")
    try:
        inspect.signature(hook).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise UsageError(f"{title} must take the keywords {', '.join(keywords)}: {error}") from None
