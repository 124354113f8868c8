"""The settings of scaling, failures, checkpoints and validation. Each checks its arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from msgspec.structs import replace

from runward._model.errors import UsageError
from runward._model.spec import Resources
from runward._values.arguments import (
    amount,
    cpus_and_gpus,
    instance,
    needs,
    one_of,
    optional,
    whole,
)
from runward._values.unsupported import unsupported

RetryRule = type[BaseException] | int | Callable[[BaseException], bool]
_WHICH_NODES = "choose nodes with a Cluster's queue or directives, or GPUs by CUDA_VISIBLE_DEVICES"


@unsupported(
    trainer_resources="the controller needs none, so leave it out",
    placement_strategy="workers are packed; to spread them, give the backend workers_per_node",
    accelerator_type=_WHICH_NODES,
    label_selector=_WHICH_NODES,
    use_tpu="only CPUs and GPUs are assigned",
    topology="only CPUs and GPUs are assigned",
    elastic_resize_monitor_interval_s="the group grows as soon as that is worth a restart",
)
@dataclass(frozen=True)
class ScalingConfig:
    """How many workers there are, and what each gets.

    Args:
        num_workers: There may be more of them than cores. A pair, the fewest and the most, makes
            the group elastic.
        use_gpu: Give each worker a GPU.
        resources_per_worker: Such as `{"CPU": 4, "GPU": 0.5}`. "CPU" sets the number of threads,
            which is otherwise an equal share of the cores. A cluster also sets "memory" aside,
            in bytes.
    """

    num_workers: int | tuple[int, int] = 1
    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None

    def __post_init__(self) -> None:
        fields = (self.num_workers, self.use_gpu, self.resources_per_worker)
        if not any(map(_is_searched, fields)):  # A searched one is checked for each trial.
            resources_of(self)


def resources_of(scaling: ScalingConfig) -> Resources:
    fewest, most = _range_of(scaling.num_workers)
    asked = cpus_and_gpus("resources_per_worker", scaling.resources_per_worker)
    gpus = asked.get("GPU", float(one_of("use_gpu", scaling.use_gpu, True, False)))
    if bool(gpus) != scaling.use_gpu:
        raise UsageError(f"use_gpu is {scaling.use_gpu}, but resources_per_worker has GPU={gpus:g}")
    return replace(needs(most, asked | {"GPU": gpus}), fewest=fewest if fewest < most else 0)


def _range_of(workers: object) -> tuple[int, int]:
    """A config file gives a list in place of a tuple."""
    if isinstance(workers, str) or not isinstance(workers, Sequence):
        return (whole("num_workers", workers, 1),) * 2
    if len(workers) != 2:
        raise UsageError(f"num_workers must be a number, or (fewest, most), not {workers!r}")
    fewest, most = (whole("each end of num_workers", end, 1) for end in workers)
    if fewest > most:
        raise UsageError(f"num_workers={workers!r} is backwards: give ({most}, {fewest})")
    return fewest, most


def _is_searched(value: object) -> bool:
    if isinstance(value, dict):
        return "grid_search" in value or any(map(_is_searched, value.values()))
    return hasattr(value, "sample")


@unsupported(
    controller_failure_limit="a controller that dies is replaced by `runward resume`",
    preemption_grace_s="use RunConfig(backend=Local(grace_period_s=...))",
    relax_collectives_on_preemption="collectives always need every rank",
)
@dataclass(frozen=True)
class FailureConfig:
    """What is tried again.

    Args:
        max_failures: How often a lost worker may restart the group. -1 is no limit.
        max_preemption_failures: The same for preemptions, which have their own budget.
        fail_fast: In a sweep, abort the other trials when one ends ERRORED.
        retry_on: Errors of your own code that deserve a restart too: exception types, exit
            codes, or functions that take the exception and return True.
        hang_timeout_s: Restart a group that makes no report for this long.
    """

    max_failures: int = 3
    _: KW_ONLY
    max_preemption_failures: int = -1
    fail_fast: bool = False
    retry_on: RetryRule | Sequence[RetryRule] | None = None
    hang_timeout_s: float | None = None

    def __post_init__(self) -> None:
        whole("max_failures", self.max_failures, -1)
        whole("max_preemption_failures", self.max_preemption_failures, -1)
        one_of("fail_fast", self.fail_fast, True, False)
        optional(amount, "hang_timeout_s", self.hang_timeout_s)
        for rule in retry_rules(self):
            if isinstance(rule, int):
                whole("an exit code in retry_on", rule, 1, 255)
            elif not (
                issubclass(rule, BaseException) if isinstance(rule, type) else callable(rule)
            ):
                raise UsageError(
                    f"retry_on takes exception types, exit codes and functions, not {rule!r}"
                )


def retry_rules(config: FailureConfig) -> list[Any]:
    rules = [] if config.retry_on is None else config.retry_on
    return list(rules) if isinstance(rules, list | tuple | set | frozenset | range) else [rules]


@unsupported()
@dataclass(frozen=True)
class CheckpointConfig:
    """Which checkpoints are kept. The latest always is, and any that awaits validation.

    Args:
        num_to_keep: How many of the best to keep. None keeps all.
        checkpoint_score_attribute: The reported or validated metric that says which are best.
            Without one, the newest are.
        checkpoint_score_order: Whether "max" or "min" is better.
        checkpoint_frequency: For a `tune.Trainable` class: report a checkpoint every so many steps.
        checkpoint_at_end: For such a class: False turns its automatic saves off, the last included.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: Literal["max", "min"] = "max"
    checkpoint_frequency: int = 0
    checkpoint_at_end: bool | None = None

    def __post_init__(self) -> None:
        whole("checkpoint_frequency", self.checkpoint_frequency, 0)
        one_of("checkpoint_at_end", self.checkpoint_at_end, True, False, None)
        optional(whole, "num_to_keep", self.num_to_keep, 1)
        optional(instance, "checkpoint_score_attribute", self.checkpoint_score_attribute, str)
        one_of("checkpoint_score_order", self.checkpoint_score_order, "max", "min")


@unsupported()
@dataclass(frozen=True)
class ValidationTaskConfig:
    """The settings of one validation. Given to `report()`, they override the run's.

    Args:
        fn_kwargs: Keyword arguments for the validation function.
        timeout_s: How long it may run. None or -1 is no limit.
    """

    fn_kwargs: dict[str, Any] | None = None
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        optional(instance, "fn_kwargs", self.fn_kwargs, dict)
        if self.timeout_s not in (None, -1):
            amount("timeout_s", self.timeout_s)


@unsupported(ray_remote_kwargs='use resources={"CPU": ..., "GPU": ...}')
@dataclass(frozen=True)
class ValidationConfig:
    """How checkpoints reported with `validation=True` are validated, while training goes on.

    Args:
        fn: Called in its own process as `fn(checkpoint, **fn_kwargs)`. Returns a dict of metrics.
        task_config: Defaults for each validation.
        max_in_flight: How many may run at once.
        resources: What each gets, such as `{"CPU": 2, "GPU": 1}`.
    """

    fn: Callable[..., Mapping[str, Any]]
    task_config: ValidationTaskConfig | None = None
    _: KW_ONLY
    max_in_flight: int = 1
    resources: dict[str, float] | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"fn must be a function, not {type(self.fn).__name__}")
        optional(instance, "task_config", self.task_config, ValidationTaskConfig)
        _check_call(self.fn, (self.task_config and self.task_config.fn_kwargs) or {})
        whole("max_in_flight", self.max_in_flight, 1, 64)
        cpus_and_gpus("resources", self.resources)


def _check_call(fn: Callable[..., Any], keywords: dict[str, Any]) -> None:
    """A wrong signature is refused before the first checkpoint. Reports may add more keywords."""
    if inspect.iscoroutinefunction(fn):
        raise UsageError("the validation function can't be async: use asyncio.run() inside it")
    try:
        inspect.signature(fn, follow_wrapped=False).bind_partial("checkpoint", **keywords)
    except TypeError as error:
        raise UsageError(f"fn is called as fn(checkpoint, **fn_kwargs), but: {error}") from None
    except ValueError:
        pass  # Native code has no signature.
