"""What a program has set outside its own file, which a fresh process would lack.

Workers import the user's modules anew. So `settings.THRESHOLD = 0.1` has to be done there again.
A variable that a module works out, such as a device or a folder, is left to each host, unless the
program has surely assigned it. So is the record of a set-up that a module has done in this process.
"""

import inspect
import sys
import threading
from collections.abc import Container, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import ModuleType
from typing import Any

from runward._store.code.pickling import dumps
from runward._values.fingerprint import is_users_module
from runward._worker.process_state import ProcessState, Variable
from runward.train._assignments import (
    ITEMS,
    Assigned,
    Declarations,
    assigned_by_callers,
    constants_at_import,
    declarations_in,
)
from runward.train._secrets import Hider

_SCALARS = {type(None), bool, int, float, str, bytes}


def taken(*, is_mapped: bool) -> ProcessState:
    """Training needs gradients, and sets its logging up for each rank. So only a map gets those."""
    state: ProcessState = {}
    if variables := _variables():
        state["variables"] = variables
    if torch := sys.modules.get("torch"):
        if (dtype := torch.get_default_dtype()) is not torch.float32:
            state["dtype"] = dtype
        if is_mapped and not torch.is_grad_enabled():
            state["gradients"] = False
    if is_mapped and (logging := sys.modules.get("logging")) and logging.root.handlers:
        state["log_level"] = logging.root.level
    return state


def _variables() -> list[Variable]:
    modules = [each for name, each in list(sys.modules.items()) if _is_imported(name, each)]
    assigned = assigned_by_callers() if modules else {}
    found = [x for module in modules for x in _set_in(module, assigned)]
    for module in modules if found else ():  # A module comes after those that it has imported.
        found += [*_copies(module, found)]
        found += _derived_in(module, found)
    hider = Hider()
    return [
        (module, name, is_object, hider.hidden(f"{module}.{name}", value))
        for module, name, is_object, value in found
    ]


def _is_imported(name: str, module: object) -> bool:
    own = getattr(module, "__dict__", {})
    is_named = own.get("__name__") == name and "main__" not in name
    return is_named and is_users_module(module) and own["__file__"].endswith(".py")


def _set_in(module: ModuleType, assigned: Assigned) -> Iterator[Variable]:
    own = {name: value for name, value in vars(module).items() if name[:2] != "__"}
    if id(module) not in assigned and not any(_may_be_set(x, assigned) for x in own.values()):
        return  # Reading the source is the slow part.
    declared = declarations_in(str(module.__file__))
    changed = _changed(module, declared.literals, own)
    values = dict(_settings_among(changed, declared))
    values |= _assigned_to(module, assigned, sure=changed.keys() | (own.keys() - declared.bound))
    for name in declared.bound & own.keys():
        if assigned.get(id(value := own[name]), {}).get(ITEMS) and _is_table(value):
            values[name] = value
    yield from ((module.__name__, name, False, value) for name, value in values.items())
    for name in sorted((declared.bound | declared.classes.keys()) & own.keys()):
        attributes = _assigned_to(value := own[name], assigned)
        if type(value) is type and name in declared.classes:
            found = _changed(module, declared.classes[name], vars(value), f"{name}.")
            attributes |= found if all(map(_is_plain, found.values())) else {}
        elif declared.made.get(name) == type(value).__name__:  # A function may ask the host.
            attributes |= _set_on(value)
        if attributes:
            yield module.__name__, name, True, attributes


def _may_be_set(value: Any, assigned: Assigned) -> bool:
    if type(value) is type and any(_is_plain(x) for k, x in vars(value).items() if k[:2] != "__"):
        return True
    return id(value) in assigned or _is_plain(value) or _is_record(value)


def _assigned_to(owner: object, assigned: Assigned, sure: Container[str] = ()) -> dict[str, Any]:
    """If a branch may have been skipped, a value may be this host's. A float hardly is."""
    found = {}
    for name, is_sure in assigned.get(id(owner), {}).items():
        value = getattr(owner, "__dict__", {}).get(name, ...)
        is_set = is_sure or name in sure or isinstance(value, float)
        if value is not ... and is_set and _can_be_pickled(value):
            found[name] = value
    return found


def _settings_among(changed: dict[str, Any], declared: Declarations) -> Iterator[tuple[str, Any]]:
    """What the module's own functions have set may be part of a set-up, which can't be carried."""
    is_whole = all(map(_is_plain, changed.values()))
    for name, value in changed.items():
        is_setting = is_whole and name[0] != "_" and name not in declared.guards
        if _is_plain(value) and (name not in declared.managed or is_setting):
            yield name, value


def _copies(module: ModuleType, found: list[Variable]) -> Iterator[Variable]:
    """What `from settings import LR` has taken after the program set it."""
    bound = declarations_in(str(module.__file__)).bound
    for source, name, is_object, value in found:
        is_imported = source != module.__name__ and name not in bound
        if is_imported and not is_object and vars(module).get(name, ...) is value:
            yield module.__name__, name, False, value


def _derived_in(module: ModuleType, found: list[Variable]) -> list[Variable]:
    """What the module has worked out from settings alone, perhaps after the program set them."""
    carried = {(id(sys.modules[source]), name) for source, name, _, _ in found}
    for source, name, is_object, value in found:
        if is_object:
            carried |= {(id(vars(sys.modules[source])[name]), each) for each in value}
    derived: list[Variable] = []
    for name, used in declarations_in(str(module.__file__)).derived.items():
        places = [_place_of(module, each) for each in used]
        others = [(owner, each) for owner, each in places if (id(owner), each) not in carried]
        is_set = len(others) < len(places) and all(_is_constant(*each) for each in others)
        if is_set and _is_plain(value := vars(module).get(name, ...)):
            carried.add((id(module), name))
            derived.append((module.__name__, name, False, value))
    return derived


def _place_of(module: ModuleType, dotted: str) -> tuple[object, str]:
    *owners, name = dotted.split(".")
    owner: object = module
    for each in owners:
        owner = inspect.getattr_static(owner, each, None)
    return owner, name


def _is_constant(owner: object, name: str) -> bool:
    is_module = isinstance(owner, ModuleType) and _is_imported(owner.__name__, owner)
    return is_module and name in declarations_in(vars(owner)["__file__"]).literals


def _changed(
    module: ModuleType, literals: Mapping[str, str], now: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """A value that is left over from before an edit of the file was not set by the program."""

    def differs(name: str, first: str | None) -> bool:
        return not _is_plain(now[name]) or repr(now[name]) != first

    names = [name for name, first in literals.items() if name in now and differs(name, first)]
    earlier = constants_at_import(module) if names else {}
    return {name: now[name] for name in names if differs(name, earlier.get(prefix + name))}


def _is_record(value: Any) -> bool:
    """Only an object that is cheap to make can be compared with a new one."""
    kind = type(value)
    is_bare = kind.__init__ is object.__init__ or "Namespace" in kind.__name__
    return (is_bare or is_dataclass(kind)) and not callable(value) and hasattr(value, "__dict__")


def _set_on(value: Any) -> dict[str, Any]:
    if not _is_record(value) or isinstance(value, threading.local):
        return {}
    try:
        new = vars(type(value)())
    except Exception:  # A class's methods are the user's code.
        return {}
    plain = {name: each for name, each in vars(value).items() if _is_plain(each)}
    return {name: each for name, each in plain.items() if repr(each) != repr(new.get(name, ...))}


def _is_plain(value: Any, depth: int = 8) -> bool:
    if type(value) in (list, tuple, set, dict):
        inner = value.items() if type(value) is dict else value
        return depth > 0 and all(_is_plain(each, depth - 1) for each in inner)
    return type(value) in _SCALARS or issubclass(type(value), PurePath | Number | Enum)


def _is_table(value: Any) -> bool:
    """Such as a dict or a list of settings, or a config tree like yacs's."""
    return isinstance(value, dict | list) and _can_be_pickled(value)


def _can_be_pickled(value: Any) -> bool:
    """An open file or a connection is the program's own."""
    try:
        dumps(value, lambda _: None)
    except Exception:  # An object's methods are the user's code.
        return False
    return True
