"""What a trial runs: a function of its config, a class, a command or a trainer."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runward._core.children.search import Config
from runward._model.errors import UsageError
from runward._model.spec import Resources, Script
from runward._values.arguments import cpus_and_gpus, needs
from runward._values.metrics import thaw, view
from runward._worker.session import current
from runward.train import DataParallelTrainer, ScalingConfig
from runward.train._config import resources_of
from runward.train._specs import Training, takes_config
from runward.tune._class_api import Trainable, can_save, run_trainable
from runward.tune._command import Command
from runward.tune._space.description import candidates_in
from runward.tune._space.hidden import domains_in

Runnable = Callable[..., Any] | Command | DataParallelTrainer
ResourceRequest = dict[str, float] | Callable[[Config], dict[str, float]]

_TRAINER_KEYS = ("train_loop_config", "scaling_config")


class BoundFunction(partial[Any]):
    """What `with_parameters` and `with_resources` return: a function with both bound to it."""

    resources: ResourceRequest | None = None


class ReportingFunction(partial[Any]):
    """A function whose returned dict is its last report. As a partial, it keeps its signature."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        returned = super().__call__(*args, **kwargs)
        if isinstance(returned, Mapping):
            current("report()").report(thaw(view(returned)), None, None)
        return returned


def with_parameters(trainable: Callable[..., Any], **parameters: Any) -> Callable[..., Any]:
    """Give every trial these keyword arguments. They are stored once, however many trials run.

    numpy arrays among them are mapped into each trial, and not even copied.
    """
    return _bind("with_parameters", trainable, None, parameters)


def with_resources(trainable: Callable[..., Any], resources: ResourceRequest) -> Callable[..., Any]:
    """Say what a trial needs, such as `{"cpu": 2, "gpu": 0.5}`, or a function of its config."""
    if not callable(resources):
        cpus_and_gpus("resources", resources)
    return _bind("with_resources", trainable, resources, {})


def _bind(
    caller: str,
    function: Callable[..., Any],
    resources: ResourceRequest | None,
    parameters: dict[str, Any],
) -> BoundFunction:
    if not callable(function):
        kind = "command" if isinstance(function, Command) else "trainer"
        raise UsageError(f"{caller} takes a function or a class: a {kind} has scaling_config")
    if isinstance(function, type) and issubclass(function, Trainable):
        function, parameters = run_trainable, {"trainable": function} | parameters
    if isinstance(function, BoundFunction):
        resources = function.resources if resources is None else resources
        parameters, function = function.keywords | parameters, function.func
    bound = BoundFunction(function, **parameters)
    bound.resources = resources
    return bound


def shared_training(
    trainable: Runnable, space: Config
) -> tuple[Training, Callable[[Config], Resources]]:
    """The training that all trials share, and a function from a trial's config to its resources."""
    if isinstance(trainable, Command):
        need = _with_a_core(trainable._resources)
        training = Training(trainable._script, None, need, candidates=candidates_in(space))
        return replace(training, retry=trainable._retry), partial(fixed_resources, need)
    if isinstance(trainable, type):
        if not issubclass(trainable, Trainable):
            raise UsageError(f"derive {trainable.__name__} from runward.tune.Trainable")
        trainable = with_parameters(trainable)
    if not isinstance(trainable, DataParallelTrainer):
        if not takes_config(trainable) and space:
            raise UsageError("the function must take the trial's config as its first argument")
        resources, function = None, ReportingFunction(trainable)
        if isinstance(trainable, BoundFunction):
            resources = trainable.resources
            function = ReportingFunction(trainable.func, **trainable.keywords)
        fixed = Resources() if callable(resources) else function_resources(resources, {})
        training = Training(function, None, fixed, candidates=candidates_in(space))
        saves = function.func is run_trainable and can_save(function.keywords["trainable"])
        return replace(training, saves=saves), partial(function_resources, resources)
    training = replace(
        trainable._training(), trial_key="train_loop_config", candidates=candidates_in(space)
    )
    if stray := [key for key in space if key not in _TRAINER_KEYS]:
        raise UsageError(
            f"with a trainer, param_space can set only {' and '.join(_TRAINER_KEYS)}: "
            f'write {{"train_loop_config": {{{stray[0]!r}: ...}}}}'
        )
    if key := next(domains_in(training.config), None):
        raise UsageError(
            f"the trainer's train_loop_config searches {key!r}: "
            'move that to param_space={"train_loop_config": ...}'
        )
    if "train_loop_config" in space and not takes_config(trainable._function):
        raise UsageError("param_space sets train_loop_config, but the function takes no config")
    if "scaling_config" not in space:
        _check_fixed(training.resources)
    return training, partial(trainer_resources, trainable._scaling)


def function_resources(resources: ResourceRequest | None, config: Config) -> Resources:
    found = cpus_and_gpus("resources", resources(config) if callable(resources) else resources)
    return needs(1, {"CPU": 1.0} | found)


def trainer_resources(base: ScalingConfig, config: Config) -> Resources:
    if stray := config.keys() - _TRAINER_KEYS:  # A define-by-run space is known only now.
        raise UsageError(f"with a trainer, name the parameter 'train_loop_config/{min(stray)}'")
    scaling = config.get("scaling_config", base)
    if isinstance(scaling, Mapping):
        scaling = dataclasses.replace(base, **scaling)
    if not isinstance(scaling, ScalingConfig):
        raise UsageError(f"scaling_config must be a ScalingConfig or a dict, not {scaling!r}")
    return _with_a_core(resources_of(scaling))


def fixed_resources(need: Resources, config: Config) -> Resources:
    return need


def name_of(training: Training) -> str:
    if isinstance(function := training.function, Script):
        return Path(function.argv[0]).stem
    if isinstance(function, partial):
        function = (
            function.keywords["trainable"] if function.func is run_trainable else function.func
        )
    return getattr(function, "__name__", type(function).__name__)


def _with_a_core(need: Resources) -> Resources:
    _check_fixed(need)
    return replace(need, cpus=1.0) if need.cpus is None else need


def _check_fixed(need: Resources) -> None:
    if need.fewest:
        raise UsageError(
            f"a trial has one number of workers, not {need.fewest} to {need.workers}: a sweep "
            "uses further nodes by running more trials at once"
        )
