"""The pickles of format 1, as today's objects.

They name runward's private modules, and hold its objects' private attributes. They are
translated to the names and fields that `pickle_names` describes, which later renames don't change.
"""

import copy
import importlib
import pickle
from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar

from runward._store import pickle_names

_Attributes = dict[str, Any]

_MOVED = {
    "_controller.callbacks.news.Stored": "stored_callback/1",
    "_core.checkpoints.CheckpointStatus": "runward.train:ReportedCheckpointStatus",
    "_core.errors.UsageError": "runward.schedulers:UsageError",
    "_core.exit_codes.Exit": "runward.schedulers:Exit",
    "_core.exit_codes.ExitCode": "runward.runs:ExitCode",
    "_core.faults.Frame": "frame/1",
    "_core.job.status.JobStatus": "runward.schedulers:JobStatus",
    "_core.job.status.Phase": "runward.schedulers:Phase",
    "_core.search.Plan": "plan/1",
    "_core.spec.Objective": "objective/1",
    "_core.spec.Resources": "resources/1",
    "_core.spec.Torch": "torch/1",
    "_store.checkpoint.Checkpoint": "runward.train:Checkpoint",
    "_store.code.Call": "call/1",
    "_store.folder.Folder": "folder/1",
    "runs._grid.ResultGrid": "runward.tune:ResultGrid",
    "runs._result.Result": "runward.train:Result",
    "runs._result.WorkerFailure": "worker_failure/1",
    "train._callbacks.WorkerError": "worker_error/1",
    "train._listeners.Hooks": "callback_listener/1",
    "train._stopping.Stopper": "runward.tune:Stopper",
    "train._stopping._Goals": "stop_goals/1",
    "train._stopping._OfFunction": "stop_function/1",
    "train._stopping._OfStopper": "stop_stopper/1",
    "tune._space.domains.Choice": "choice/1",
    "tune._space.domains.Float": "float/1",
    "tune._space.domains.Function": "sample_from/1",
    "tune._space.domains.Grid": "grid/1",
    "tune._space.domains.Integer": "integer/1",
    "tune._space.domains.Normal": "normal/1",
    "tune._trainables._Dressed": "bound_function/1",
    "tune._trainables._Reporting": "reporting_function/1",
    "tune._trainables._function_needs": "function_resources/1",
    "tune._trainables._trainer_needs": "trainer_resources/1",
}
"""Today's tag or public name for each old name, but for those that their own package exports."""

_STRUCT_FIELDS = {
    "call/1": ("function", "arguments", "sources", "takes_config", "trial_key", "argv"),
    "frame/1": ("file", "line", "function", "source"),
    "objective/1": ("metric", "mode"),
    "plan/1": ("searcher", "scheduler", "resources_for"),
    "resources/1": ("workers", "cpus", "gpus", "memory_mb"),
    "stored_callback/1": ("name", "pickled"),
    "torch/1": ("backend", "timeout_s"),
}
"""A struct was pickled as its values in this order, without their names."""


class _AnyMember(type):
    """Lets `_Dropped` stand for an enum, whose members are pickled as attributes of their class."""

    def __getattr__(cls, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class _Dropped(metaclass=_AnyMember):
    """Stands for a private class that is no longer stored. It only holds the old attributes."""

    def __new__(cls, *values: object) -> "_Dropped":
        return super().__new__(cls)


def _ranking_scheduler(old: _Attributes, **arguments: Any) -> _Attributes:
    own = {"metric": old["_own"].metric, "mode": old["_own"].mode}
    return {"time_attr": old["_time_attr"], "objective": old.get("_objective"), **own, **arguments}


def _asha(old: _Attributes) -> _Attributes:
    return _ranking_scheduler(
        old,
        grace_period=old["_brackets"][0][0].time,
        brackets=len(old["_brackets"]),
        **_without_underscores(old, "max_t", "reduction_factor", "stop_last_trials"),
    )


def _median(old: _Attributes) -> _Attributes:
    return _ranking_scheduler(
        old, grace_period=old["_grace_period"], min_samples_required=old["_min_samples"]
    )


def _basic_variant(old: _Attributes) -> _Attributes:
    space, num_samples = {}, -1
    if "_passes" in old:  # Otherwise the searcher was never planned.
        whole, planned = old["_passes"][-1], old["_planned"]
        space = whole.container
        if planned is not None:
            num_samples = len(old["_points"]) + (planned - old["_starts"][-1]) // whole.cells
    return {
        "points_to_evaluate": old["_points"],
        "random_state": old["_random_state"],
        "param_space": space,
        "num_samples": num_samples,
        "earlier_trials": 0,
        "covered": (),
    }


def _optuna(old: _Attributes) -> _Attributes:
    parsed = vars(old.get("_space", _Dropped()))
    space = parsed["_tree"].container if "_tree" in parsed else parsed.get("_constants", {})
    return {
        "space": old["_own_space"],
        "metric": old["_own"].metric,
        "mode": old["_own"].mode,
        "points_to_evaluate": old["_points"],
        "param_space": _with_distributions(space),
        "max_trials": old.get("_planned"),
        "objective": old.get("_objective"),
        **_without_underscores(old, "pickled_sampler", "seed"),
    }


def _with_distributions(space: Any) -> Any:
    """Optuna's distributions were wrapped in a private class, in dicts at any depth."""
    if isinstance(space, dict):
        space = copy.copy(space)
        space.update({key: _with_distributions(item) for key, item in space.items()})
    return vars(space).get("of", space) if isinstance(space, _Dropped) else space


def _tensorboard(old: _Attributes) -> _Attributes:
    added = {key: item for key, item in old.items() if key not in ("_log_dir", "_runs")}
    return {"log_dir": old["_log_dir"], "subclass_attributes": added}


def _result_grid(old: _Attributes) -> _Attributes:
    """A `ResultGrid` held its sweep's journal, which is now read again from the sweep's folder."""
    return {"_folder": old["_snapshot"].folder, "_unpickle": True}


def _without_underscores(old: _Attributes, *keys: str) -> _Attributes:
    return {key: old[f"_{key}"] for key in keys}


_NEW_STATE: dict[str, Callable[[Any], Any]] = {
    "bound_function/1": lambda old: (*old[:3], {"resources": old[3].pop("asked"), **old[3]}),
    "callback_listener/1": lambda old: _without_underscores(old, "callback", "run_config"),
    "stop_function/1": lambda old: _without_underscores(old, "function"),
    "stop_goals/1": lambda old: _without_underscores(old, "goals", "validates"),
    "stop_stopper/1": lambda old: _without_underscores(old, "stopper"),
    "runward.train:TensorBoardCallback": _tensorboard,
    "runward.tune:ResultGrid": _result_grid,
    "runward.tune.schedulers:ASHAScheduler": _asha,
    "runward.tune.schedulers:MedianStoppingRule": _median,
    "runward.tune.search:ConcurrencyLimiter": lambda old: {
        "searcher": old["_searcher"],
        "max_concurrent": old["_limit"],
    },
    "runward.tune.search.basic_variant:BasicVariantGenerator": _basic_variant,
    "runward.tune.search.optuna:OptunaSearch": _optuna,
}
"""For each class whose stored state has changed, a function from the old state to today's."""


def _import_if_public(module: str) -> object:
    """cloudpickle listed private modules among a function's imports, if it used their names."""
    is_private = module.startswith("runward.") and "._" in module
    return None if is_private else importlib.import_module(module)


class Unpickler(pickle._Unpickler):
    """Loads a pickle of format 1. Unlike the C unpickler, this base lets old state be replaced."""

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import_if_public
        if not module.startswith("runward."):
            return super().find_class(module, name)
        outer, _, inner = name.partition(".")
        moved = _MOVED.get(f"{module.removeprefix('runward.')}.{outer}")
        if moved in _STRUCT_FIELDS:
            cls, fields = pickle_names.find(moved), _STRUCT_FIELDS[moved]
            return lambda *values: cls(**dict(zip(fields, values, strict=True)))
        package = importlib.import_module(module.partition("._")[0])
        if not moved and outer not in vars(package).get("__all__", ()):
            return _Dropped
        found = pickle_names.find(moved) if moved else getattr(package, outer)
        return attrgetter(inner)(found) if inner else found

    def load_build(self) -> None:
        target, state = self.stack[-2:]
        bases = () if isinstance(target, _Dropped) else type(target).__mro__
        # The target may be of a user's subclass.
        cls = next(filter(pickle_names.is_ours, bases), None)
        if cls and (convert := _NEW_STATE.get(pickle_names.name_of(cls) or "")):
            self.stack[-1] = state = convert(state)
        if cls and pickle_names.tag_of(cls) and (fields := pickle_names.stored_fields(cls)):
            self.stack.pop()
            target.__init__(**{field: state[field] for field in fields if field in state})
        else:
            super().load_build()  # type: ignore[misc]

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: load_build
    }
