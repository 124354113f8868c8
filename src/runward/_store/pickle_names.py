"""The names under which pickles refer to runward's classes and functions.

A public object is stored under its public name, such as "runward.train:report", and a private one
under a tag from `TAGS`. So moving or renaming a tagged object changes only its line here.

An instance of a tagged dataclass or struct is stored as its constructor's keywords. To rename or
drop such a field, give the class the tag's next version, and point the old tag at a function that
takes the old keywords. Public classes with private attributes define `__getstate__` instead.
"""

import dataclasses
import importlib
from operator import attrgetter
from typing import Any

TAGS = {
    "call/1": "runward._store.code.pickles:Call",
    "class_of_main/1": "runward._store.tasks.values:class_of_main",
    "plan/1": "runward._core.children.search:Plan",
    "stored_callback/1": "runward._controller.callbacks.news:Stored",
    "callback_listener/1": "runward.train._listeners:CallbackListener",
    "stop_goals/1": "runward.train._stopping:GoalRule",
    "stop_function/1": "runward.train._stopping:FunctionRule",
    "stop_stopper/1": "runward.train._stopping:StopperRule",
    "custom_search/1": "runward.tune.search._custom:CustomSearch",
    "custom_scheduling/1": "runward.tune.schedulers._custom:CustomScheduling",
    "trial_namer/1": "runward.tune._naming:TrialNamer",
    "run_trainable/1": "runward.tune._class_api:run_trainable",
    "fixed_resources/1": "runward.tune._trainables:fixed_resources",
    "hydra_app/1": "runward._hydra.app:App",
    "hydra_job/1": "runward._hydra.jobs:Job",
    "hydra_jobs/1": "runward._hydra.jobs:JobList",
    "bound_function/1": "runward.tune._trainables:BoundFunction",
    "reporting_function/1": "runward.tune._trainables:ReportingFunction",
    "function_resources/1": "runward.tune._trainables:function_resources",
    "trainer_resources/1": "runward.tune._trainables:trainer_resources",
    "float/1": "runward.tune._space.domains:Float",
    "integer/1": "runward.tune._space.domains:Integer",
    "normal/1": "runward.tune._space.domains:Normal",
    "sample_from/1": "runward.tune._space.domains:SampleFrom",
    "choice/1": "runward.tune._space.domains:Choice",
    "grid/1": "runward.tune._space.domains:Grid",
    "objective/1": "runward._model.spec:Objective",
    "resources/1": "runward._model.spec:Resources",
    # Users are handed the rest, or objects that hold them, and their code may keep them.
    "torch/1": "runward._model.spec:Torch",
    "folder/1": "runward._store.folder:Folder",
    "frame/1": "runward._model.faults:Frame",
    "worker_failure/1": "runward.runs._result:WorkerFailure",
    "worker_error/1": "runward.train._listeners:WorkerError",
}
_TAG_OF = {place: tag for tag, place in TAGS.items()}

_EXPORTERS = tuple(f"runward.{x}" for x in ("train", "runs", "schedulers", "tune", "jobs"))
"""The public packages that export objects from other packages."""


def find(name: str) -> Any:
    """The class or function that has this public name or tag."""
    module, _, path = TAGS.get(name, name).partition(":")  # `resolve_name` costs a trial 1 ms.
    return attrgetter(path)(importlib.import_module(module))


def is_ours(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith("runward.")


def tag_of(code: Any) -> str | None:
    return _TAG_OF.get(f"{code.__module__}:{code.__qualname__}")


def name_of(code: Any) -> str | None:
    """The tag or the public name of one of runward's classes, functions or methods, if any."""
    if tag := tag_of(code):
        return tag
    outer, dot, inner = code.__qualname__.partition(".")
    value = vars(importlib.import_module(code.__module__)).get(outer) if dot else code
    for name in (code.__module__.partition("._")[0], *_EXPORTERS):
        exports = vars(importlib.import_module(name))
        for key in exports.get("__all__", ()):
            if exports.get(key) is value:
                return f"{name}:{key}{dot}{inner}"
    return None


def stored_fields(cls: type) -> tuple[str, ...] | None:
    """The constructor's keywords if the class is a dataclass or a struct."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls) if field.init)
    return getattr(cls, "__struct_fields__", None)
