"""The base class of callbacks, and what their hooks are given."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runward._model.errors import UsageError
from runward._store.checkpoints.checkpoint import Checkpoint
from runward.runs._result import WorkerFailure

if TYPE_CHECKING:
    from runward.train._config import RunConfig, ScalingConfig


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
    scaling_config: "ScalingConfig | None" = field(repr=False)
    run_config: "RunConfig" = field(repr=False)

    def get_run_config(self) -> "RunConfig":
        return self.run_config


class WorkerError(Exception):
    """Stands for what ended a worker or a validation. `failure` has the details, as plain data."""

    failure: WorkerFailure

    def __init__(self, failure: WorkerFailure) -> None:
        super().__init__(failure)
        self.failure = failure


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


def check_callbacks(callbacks: object) -> None:
    if isinstance(callbacks, str) or not isinstance(callbacks, Sequence):
        raise UsageError(f"callbacks must be a list, not {type(callbacks).__name__}")
    for callback in callbacks:
        if not isinstance(callback, UserCallback):
            raise UsageError(f"callbacks must be train.UserCallback objects: {_advice(callback)}")
        for name, hook in _HOOKS.items():
            _check_hook(callback, name, list(inspect.signature(hook).parameters)[1:])
        if hasattr(callback, "after_health_decision"):
            raise UsageError(
                f"{type(callback).__name__}.after_health_decision would never be called: "
                "after_exception hears of a hang, as of any other failure"
            )


def _advice(stranger: object) -> str:
    if isinstance(stranger, type) and issubclass(stranger, UserCallback):
        return f"give an instance, not the class: {stranger.__name__}()"
    name = type(stranger).__name__
    if hasattr(stranger, "on_trial_result"):
        return (
            f"{name} is a Ray Tune Callback. Use after_report in place of on_trial_result and "
            "after_status_change in place of on_trial_complete; run_context.trial names the trial"
        )
    if hasattr(stranger, "after_report"):
        return f"derive {name} from runward.train.UserCallback"
    return f"{stranger!r:.80} is not one"


def _check_hook(callback: UserCallback, name: str, keywords: list[str]) -> None:
    """Or the mistake might show only when the run fails, which is when the hook is needed."""
    hook, title = getattr(callback, name), f"{type(callback).__name__}.{name}"
    if inspect.iscoroutinefunction(hook):
        raise UsageError(f"{title} can't be async: use asyncio.run() inside it")
    try:
        inspect.signature(hook).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise UsageError(f"{title} must take the keywords {', '.join(keywords)}: {error}") from None
