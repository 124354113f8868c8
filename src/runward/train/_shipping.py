"""Pickling the user's code for workers, and saying what is at fault when it can't be."""

import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from runward._model.errors import UsageError
from runward._store.code.pickles import Pickled, pack_sources

_MAX_DEPTH = 12

_HEAVY = {"numpy": ("numpy", "numpy.random"), "torch": ("torch", "torch._dynamo")}
"""The modules to import before workers fork. An optimizer's first step imports `torch._dynamo`."""


def ship(value: object, parts: Mapping[str, object]) -> Pickled:
    """Pickle `value`. `parts` are the user's arguments in it, by name."""
    try:
        return Pickled(value)
    except Exception as error:
        name, culprit = _find_unpicklable(iter(parts.items()), set(), _MAX_DEPTH) or (
            "the code",
            value,
        )
        raise UsageError(
            f"{name} is a {type(culprit).__name__}, which can't be pickled for the workers "
            f"({error}). Create it inside the function that uses it."
        ) from None


def _find_unpicklable(
    parts: Iterator[tuple[str, object]], seen: set[int], depth: int
) -> tuple[str, object] | None:
    """The innermost part that can't be pickled."""
    for name, value in parts:
        if id(value) in seen:
            continue
        seen.add(id(value))
        try:
            Pickled(value)
        except Exception:
            inner = _find_unpicklable(_parts(name, value), seen, depth - 1) if depth else None
            return inner or (name, value)
    return None


def _parts(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if inspect.isfunction(value):
        closure = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        used = {key: value.__globals__[key] for key in _names(value) if key in value.__globals__}
        for key, cell in closure:
            with suppress(ValueError):  # The variable has no value yet.
                used[key] = cell.cell_contents
        used |= {p.name: p.default for p in inspect.signature(value).parameters.values()}
        user = getattr(value, "__name__", name)
        yield from ((f"`{key}`, used by {user}(),", item) for key, item in used.items())
    elif inspect.ismethod(value):
        yield from (("self", value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield name, value.func
        yield from ((f"argument {key!r} of {name}", v) for key, v in value.keywords.items())
        yield from ((f"argument {at} of {name}", v) for at, v in enumerate(value.args))
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((_extend(name, f"[{key!r}]"), item) for key, item in items)
    else:
        attributes = getattr(value, "__dict__", {})
        yield from ((_extend(name, f".{key}"), item) for key, item in attributes.items())


def _extend(name: str, step: str) -> str:
    """'`model`, used by fit(),' becomes '`model.lock`, used by fit(),'."""
    variable, quote, rest = name.rpartition("`")
    return f"{variable}{step}{quote}{rest}" if quote else name + step


def _names(function: Any) -> list[str]:
    """The globals and modules that a function mentions, and the functions inside it."""
    while isinstance(function, functools.partial):
        function = function.func
    codes = [function.__code__] if inspect.isfunction(function) else []
    names: list[str] = []
    for code in codes:
        names += code.co_names
        codes += filter(inspect.iscode, code.co_consts)
    return names


def main_sources() -> bytes:
    """The text for tracebacks: a notebook's cells, which only this process has, or the script.

    Their functions are pickled whole, so a later edit changes the file and not what runs.
    """
    sources = {
        file: entry[2]
        for file, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None and not os.path.exists(file)
    }
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script and (lines := linecache.getlines(script)):
        sources[script] = lines
    return pack_sources(sources)


def preloads(function: Callable[..., Any], pickled: Pickled, *, torch: bool) -> tuple[str, ...]:
    """The libraries that this process has loaded, or that the function will."""
    mentioned = {name.partition(".")[0] for name in _names(function)}
    used = {
        library
        for library in _HEAVY
        if library in sys.modules or library in mentioned or library.encode() in pickled.data
    }
    ours = [name for name in ("runward.train", "runward.tune") if name in sys.modules]
    return (*heavy_modules(used | ({"torch"} if torch else set())), *ours)


def heavy_modules(libraries: set[str]) -> list[str]:
    wanted = libraries | ({"numpy"} if "torch" in libraries else set())
    return [module for library in _HEAVY if library in wanted for module in _HEAVY[library]]
