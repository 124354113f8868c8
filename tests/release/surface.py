"""Prints what users may depend on, a line for each thing.

Types and prose are left out. Adding a line to `surface.txt` makes a promise, and no line may ever
be taken out of it, though a signature may grow by an optional argument.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import click
import msgspec

import runward
from runward import runs, train, tune
from runward._cli import main
from runward._cli.common import _EXIT_CODES, NO_CONTROLLER
from runward._dashboard.app import create_app
from runward._dashboard.prometheus import _Scrape
from runward._dashboard.steering import COMMANDS
from runward._dashboard.storage import Storage
from runward._model.faults import Frame
from runward._model.states import STATUSES
from runward.runs._result import ReportedCheckpoint, WorkerFailure
from runward.train._listeners import WorkerError
from runward.train._worker import PreemptionInfo, TrainContext

FOR_THE_PAGES = "/plots"
INTERNAL_VARIABLES = {
    "RUNWARD_CONTROLLER_TOKEN",
    "RUNWARD_DIRECT_JOB_ID",
    "RUNWARD_LIGHTNING_PACKAGE",
}
FRAMEWORKS = ("lightning", "transformers")
PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__")

UNNAMED = (Frame, PreemptionInfo, ReportedCheckpoint, TrainContext, WorkerError, WorkerFailure)
"""Users are handed these, and can't import them."""

NOT_MADE_BY_USERS = (
    *UNNAMED,
    runs.Run,
    train.Result,
    train.RunContext,
    train.TrainingFailedError,
    tune.ResultGrid,
)


def public_modules(package=runward):
    for found in pkgutil.iter_modules(package.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            yield module
            yield from public_modules(module) if found.ispkg else ()


def signature(function):
    found = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty)
        for each in found.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def is_ours(cls):
    return cls.__module__.startswith("runward")


def describe_class(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    is_made = not issubclass(cls, NOT_MADE_BY_USERS) and has_own_constructor(cls)
    yield name + (signature(cls) if is_made else "")
    bases = [base.__name__ for base in cls.__mro__[1:] if issubclass(base, Exception)]
    yield from (f"{name} is a {base}" for base in bases if base != "RunwardError")
    ours = list(filter(is_ours, cls.__mro__))
    fields = {key for base in ours for key in inspect.get_annotations(base)}
    members = {key for base in ours for key in vars(base) if hasattr(cls, key)}
    if any(base.__module__.startswith(FRAMEWORKS) for base in cls.__mro__):
        fields, members = set(), set(filter(str.isupper, members))  # The hooks are theirs.
    for key in sorted(fields | members):
        if not key.startswith("_") or key in PROTOCOLS:
            is_method = key not in fields and callable(getattr(cls, key))
            yield f"{name}.{key}" + (signature(getattr(cls, key)) if is_method else "")


def has_own_constructor(cls):
    if dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct):
        return True
    return any("__init__" in vars(base) for base in filter(is_ours, cls.__mro__))


def python_api():
    seen = {}
    for module in public_modules():
        yield module.__name__
        for key in sorted(getattr(module, "__all__", ())):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if seen.setdefault(id(value), name) != name:
                yield f"{name} is {seen[id(value)]}"
            elif inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield name + signature(value)
    for cls in UNNAMED:
        yield from describe_class(f"<{cls.__name__}>", cls)


def command_line():
    for name, command in sorted(main.commands.items()):
        yield f"runward {name}"
        for parameter in command.params:
            if isinstance(parameter, click.Argument):
                many = "..." * (parameter.nargs == -1)
                yield f"runward {name} <{'' if parameter.required else 'optional '}argument>{many}"
                continue
            value = "" if parameter.is_flag else f" <{parameter.type.name}>"
            if isinstance(parameter.type, click.Choice):
                value = f" {'|'.join(parameter.type.choices)}"
            if not parameter.is_flag and isinstance(parameter.default, int | str):
                value += f" = {parameter.default}"
            for spelling in (*parameter.opts, *parameter.secondary_opts):
                yield f"runward {name} {spelling}{value}{'...' * parameter.multiple}"


def the_rest():
    for route in create_app(Storage(Path()), "token").routes:
        if hasattr(route, "methods") and not route.path.endswith(FOR_THE_PAGES):
            paths = {route.path.replace("{verb}", verb) for verb in COMMANDS}
            yield from (f"{min(route.methods)} {path}" for path in sorted(paths))
    for family in _Scrape([]).collect():
        yield f"{family.type} {family.name}{{{','.join(family._labelnames)}}}"
    yield from (f"status {status}" for status in STATUSES)
    yield from (f"runward exits {code} for {state}" for state, code in _EXIT_CODES.items())
    yield f"runward exits {NO_CONTROLLER} for a run with no controller"
    source = "".join(path.read_text() for path in Path(runward.__path__[0]).rglob("*.py"))
    yield from sorted(set(re.findall(r"\bRUNWARD_[A-Z_]+", source)) - INTERNAL_VARIABLES)


if __name__ == "__main__":
    print(*python_api(), *command_line(), *the_rest(), sep="\n")
