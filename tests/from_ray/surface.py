"""Print Ray's public names, each with its arguments, and the members of what users are handed."""

import dataclasses
import enum
import importlib
import inspect
import json

MODULES = ["train", "train.torch", "train.collective", "tune", "tune.schedulers", "tune.search"]
ELSEWHERE = {
    "train.DataParallelTrainer": "train.v2.api.data_parallel_trainer",
    "tune.search.optuna.OptunaSearch": "tune.search.optuna",
    "tune.integration.ray_train.TuneReportCallback": "tune.integration.ray_train",
}
WITH_MEMBERS = [
    "train.Checkpoint",
    "train.CheckpointConsistencyMode",
    "train.CheckpointUploadMode",
    "train.DataParallelTrainer",
    "train.ReportedCheckpointStatus",
    "train.Result",
    "train.TrainContext",
    "train.UserCallback",
    "tune.Result",
    "tune.ResultGrid",
    "tune.Stopper",
    "tune.TuneContext",
    "tune.Tuner",
]


def arguments(value):
    """In order, with "*" before those that are keyword-only. None if it isn't called."""
    if not callable(value) or isinstance(value, enum.EnumType):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return None
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name
        for p in parameters
        if p.name != "self" and p.name[0] != "_" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]


def members(cls):
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    return sorted(name for name in {*dir(cls), *fields} if not name.startswith("_"))


found = {}
for path in MODULES:
    module = importlib.import_module(f"ray.{path}")
    found |= {f"{path}.{name}": getattr(module, name) for name in module.__all__}
for name, path in ELSEWHERE.items():
    found[name] = getattr(importlib.import_module(f"ray.{path}"), name.rpartition(".")[2])
for name in WITH_MEMBERS:
    found |= {f"{name}.{each}": getattr(found[name], each, None) for each in members(found[name])}
print(json.dumps({name: arguments(found[name]) for name in sorted(found)}))
