"""Finding the settings that a function takes from outside: in globals, closures and objects."""

import dis
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from itertools import pairwise
from numbers import Integral, Real
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from runward._core.experiment import Experiment, Part
from runward._values.fingerprint import (
    MAX_DEPTH,
    MAX_FIELDS,
    bound_values,
    digest,
    fields,
    fingerprint,
    is_installed,
    is_users_module,
    settings,
)

_DATA_PACKAGES = ("numpy", "pandas", "polars", "pyarrow", "scipy", "sklearn", "torch", "xarray")


def of_captured(function: object, owner: object, config: Any, *, with_data: bool) -> Experiment:
    """The settings in a function, in the `owner` of a method, and in the config's functions."""
    search = _Search(with_data)
    for name, value in (_attributes(owner) or fields(owner) or {}).items():
        search.visit(name, value, Part.FIELD)
    if isinstance(function, FunctionType):
        if function.__name__ == "<lambda>":
            search.visit("in the lambda", function.__code__.co_consts, Part.VARIABLE)
        search.visit_function("", function, Part.FIELD)
    for name, value in settings(config):
        search.visit(name, value, Part.CONFIG)
    return search.found


class _Search:
    """Collects settings. A model or a dataset may be drawn afresh, so counts only `with_data`.

    Each visit is given the part that a plain value there belongs to. The config's own values are
    described elsewhere, so under `Part.CONFIG` only what its functions capture is collected.
    """

    def __init__(self, with_data: bool) -> None:
        self._with_data = with_data
        self.found: Experiment = {}
        self._seen: dict[int, object] = {}

    def visit(self, name: str, value: Any, part: Part) -> None:
        if part is not Part.CONFIG and _is_setting(value, MAX_DEPTH):
            self._add(name, value, part)
        if isinstance(value, int | float | str) or id(value) in self._seen:
            return
        if name.count("/") >= MAX_DEPTH:
            return
        indirect = part if part is Part.CONFIG else Part.VARIABLE
        if isinstance(value, FunctionType):
            self.visit_function(f"{name}/", value, indirect)
            return
        self._seen[id(value)] = value
        if self._with_data and _is_data(value):
            from runward._values.identity import identity  # Only a map waits for hashlib to load.

            if found := identity(value):
                self.found[Part.CLOSURE.key(name)] = f"#{found.hex()[:12]}"
                return
        inner = fields(value)
        if inner is None:
            inner, part = _attributes(value), indirect
        if isinstance(value, list | tuple) and len(value) <= MAX_FIELDS:
            inner = {at: item for at, item in enumerate(value) if callable(item)}
        for key, item in inner.items() if len(inner) <= MAX_FIELDS else ():
            self.visit(f"{name}/{key}", item, part)

    def visit_function(self, prefix: str, function: FunctionType, part: Part) -> None:
        if id(function) in self._seen or is_installed(function.__code__.co_filename):
            return
        self._seen[id(function)] = function
        bound, free = bound_values(function), set(function.__code__.co_freevars)
        known = function.__globals__ | bound
        defaults = [(name, None) for name in bound if name not in free]
        for name, key in dict.fromkeys([*defaults, *_reads(function.__code__, free)]):
            if name not in known or name.startswith("__"):
                continue
            value, own = known[name], part
            if part is Part.CONFIG:
                own = Part.CLOSURE if name in bound else Part.VARIABLE
            if key in (inner := fields(value) or {}):
                self.visit(f"{prefix}{name}/{key}", inner[key], own)
            elif key in (inner := _attributes(value, of_module=True)):
                self.visit(f"{prefix}{name}/{key}", inner[key], Part.VARIABLE)
            elif isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
                self._add(f"{prefix}{name}", value, own)
                self.visit_function(prefix, value, own)  # A helper's variables keep their names.
            else:
                self.visit(f"{prefix}{name}", value, own)

    def _add(self, name: str, value: Any, part: Part) -> None:
        is_typed = isinstance(value, Real) and not isinstance(value, Integral) and _is_short(value)
        if (part is Part.CLOSURE and not is_typed) or (part is Part.FIELD and "/" not in name):
            part = Part.VARIABLE
        text = fingerprint(value)
        is_public = isinstance(value, Real | None) or callable(value)
        self.found[part.key(name)] = text if is_public else digest(text)  # Text may be a password.


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        is_nest = isinstance(value, dict) or _is_setting(value, MAX_DEPTH)
        return len(value) > MAX_FIELDS or not is_nest
    modules = [cls.__module__ for cls in type(value).__mro__]
    is_known = any(module.partition(".")[0] in _DATA_PACKAGES for module in modules)
    is_random = modules[0].startswith("numpy.random")
    return isinstance(value, bytes | set | frozenset) or (is_known and not is_random)


def _is_short(number: Any) -> bool:
    """A float of few digits is what a person typed. Times and random numbers have more."""
    return len(str(number).partition("e")[0].replace(".", "").strip("-0")) <= 6


def _attributes(value: Any, *, of_module: bool = False) -> Mapping[Any, Any]:
    """The data in an object or a class of the user's own, and in a partial or a bound method."""
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, partial):
        return {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, ModuleType):
        return vars(value) if of_module and is_users_module(value) else {}
    lineage = value.__mro__ if isinstance(value, type) else type(value).__mro__
    classes = [cls for cls in lineage if is_users_module(sys.modules.get(cls.__module__))]
    if not classes or isinstance(value, Enum):
        return {}
    names = [name for cls in classes for name in vars(cls)] + list(getattr(value, "__dict__", ()))
    found = {name: inspect.getattr_static(value, name, None) for name in names if name[:2] != "__"}
    for name, item in found.items():
        if inspect.ismemberdescriptor(item):  # The class has `__slots__`.
            found[name] = getattr(value, name, None)
    return {name: item for name, item in found.items() if not hasattr(type(item), "__get__")}


def _reads(code: CodeType, free: set[str]) -> Iterator[tuple[str, str | None]]:
    """Each outer name that the code loads, with the field that it then takes, as in `args.lr`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, following in pairwise(steps):
        if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in free):
            takes_field = following.opname in ("LOAD_ATTR", "LOAD_CONST")
            yield step.argval, following.argval if takes_field else None
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _reads(inner, free & set(inner.co_freevars))


def _is_setting(value: Any, depth: int) -> bool:
    if isinstance(value, list | tuple):
        is_small = depth > 0 and len(value) <= MAX_FIELDS
        return is_small and all(_is_setting(item, depth // 2) for item in value)
    return isinstance(value, Real | str | None | Enum | os.PathLike | type | FunctionType)
