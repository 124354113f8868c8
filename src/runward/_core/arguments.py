"""Checks that give a bad argument one clear error, before anything starts."""

import difflib
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar

from runward._core.errors import UsageError
from runward._core.spec import Resources

T = TypeVar("T")


def lacks(**alternatives: str) -> Callable[[type[T]], type[T]]:
    """Make a class refuse arguments that Ray has and we lack, saying what to do instead.

    Any other unknown argument gets the nearest spelling.
    """

    def decorate(cls: type[T]) -> type[T]:
        init = cls.__init__

        @functools.wraps(init)
        def checked(self: T, /, *args: Any, **kwargs: Any) -> None:
            known = list(inspect.signature(init).parameters)[1:]
            for name in kwargs.keys() - known:
                advice = alternatives.get(name) or nearest(name, known)
                raise UsageError(f"{cls.__name__} has no argument {name!r}: {advice}")
            init(self, *args, **kwargs)

        cls.__init__ = checked  # type: ignore[method-assign,assignment]
        return cls

    return decorate


def lacks_members(**alternatives: str) -> Callable[[type[T]], type[T]]:
    """Make a class say what to use in place of members that Ray's has."""

    def decorate(cls: type[T]) -> type[T]:
        for name, advice in alternatives.items():
            setattr(cls, name, _Lacking(f"{cls.__name__} has no {name}: {advice}"))
        return cls

    return decorate


class _Lacking:
    """Unlike `__getattr__`, a descriptor also speaks when it is asked for on the class."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(self._message)


def lacks_names(module: str, /, **alternatives: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, which says what to use in place of names that Ray's module has."""

    def refuse(name: str) -> NoReturn:
        if name in alternatives:  # `from module import name` would reword an AttributeError.
            raise ImportError(f"{module} has no {name}: {alternatives[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse


def closest(name: str, known: list[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, known, n=1)), None)


def nearest(name: str, known: list[str]) -> str:
    close = closest(name, known)
    return f"did you mean {close!r}?" if close else f"it takes {', '.join(known) or 'none'}"


def whole(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return operator.index(value)
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    raise UsageError(f"{name} must be a whole number {bounds}, not {value!r}")


def amount(name: str, value: object, *, allow_zero: bool = False) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if 0 < number < math.inf or (allow_zero and number == 0):
            return number
    bounds = "zero or more" if allow_zero else "above zero"
    raise UsageError(f"{name} must be a number, {bounds}, not {value!r}")


def instance(name: str, value: object, expected: type[T]) -> T:
    if not isinstance(value, expected):
        raise UsageError(f"{name} must be a {expected.__name__}, not {type(value).__name__}")
    return value


def one_of(name: str, value: T, *choices: object) -> T:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def cpus_and_gpus(name: str, resources: Mapping[str, float] | None) -> dict[str, float]:
    """A dict such as `{"CPU": 2, "gpu": 0.5, "memory": 4e9}`, with its keys in capitals."""
    checked = {}
    for key, value in instance(name, {} if resources is None else resources, dict).items():
        if str(key).upper() not in ("CPU", "GPU", "MEMORY"):
            raise UsageError(f"{name} can ask for 'CPU', 'GPU' and 'memory', not {key!r}")
        checked[key.upper()] = amount(f"{name}[{key!r}]", value, allow_zero=True)
    gpus = checked.get("GPU", 0.0)
    if gpus > 1 and not gpus.is_integer():
        raise UsageError(f"{name} can ask for whole GPUs or part of one, not {gpus:g}")
    if 0 < checked.get("MEMORY", 0) < 2**20:
        raise UsageError(f"{name}['memory'] is in bytes, so {checked['MEMORY']:g} is too little")
    return checked


def needs(workers: int, asked: Mapping[str, float]) -> Resources:
    """`asked` is what `cpus_and_gpus` gave."""
    memory_mb = math.ceil(asked.get("MEMORY", 0) / 2**20) or None
    return Resources(workers, asked.get("CPU"), asked.get("GPU", 0.0), memory_mb)


def text(name: str, value: object) -> str:
    """A string or a path, as it can be stored and passed to a program."""
    found = value.__fspath__() if hasattr(value, "__fspath__") else value
    if not isinstance(found, str):
        raise UsageError(f"{name} must be text, not {value!r}")
    if re.search("[\0\ud800-\udfff]", found):
        raise UsageError(f"{name} has a NUL or bytes that aren't UTF-8: {found!r}")
    return found


def filled(name: str, value: object) -> str:
    """Text that isn't blank, as it would be from a shell variable that was never set."""
    if not (found := text(name, value)).strip():
        raise UsageError(f"{name} is empty: give it a value, or leave it out")
    return found


def texts(name: str, value: object) -> tuple[str, ...]:
    """A list of those, or just one."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(text(name, item) for item in items)
