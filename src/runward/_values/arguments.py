"""Checks that give a bad argument one clear error, before anything starts."""

import difflib
import math
import operator
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from runward._model.errors import UsageError
from runward._model.spec import Resources

T = TypeVar("T")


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


def mapping(name: str, value: object) -> Any:
    """Check for a dict or any other mapping, such as OmegaConf's `DictConfig`."""
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a dict, not {type(value).__name__}")
    return value


def one_of(name: str, value: T, *choices: object) -> T:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def cpus_and_gpus(name: str, resources: Mapping[str, float] | None) -> dict[str, float]:
    """Check a dict such as `{"CPU": 2, "gpu": 0.5}`, and return it with its keys in capitals."""
    checked = {}
    for key, value in mapping(name, {} if resources is None else resources).items():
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
    """Return the resources of workers that each ask for a result of `cpus_and_gpus`."""
    memory_mb = math.ceil(asked.get("MEMORY", 0) / 2**20) or None
    return Resources(workers, asked.get("CPU"), asked.get("GPU", 0.0), memory_mb)


def text(name: str, value: object) -> str:
    """Check for a string or a path that can be stored and passed to a program."""
    found = value.__fspath__() if hasattr(value, "__fspath__") else value
    if not isinstance(found, str):
        raise UsageError(f"{name} must be text, not {value!r}")
    if re.search("[\0\ud800-\udfff]", found):
        raise UsageError(f"{name} has a NUL or bytes that aren't UTF-8: {found!r}")
    return found


def filled(name: str, value: object) -> str:
    """Check for text that isn't blank, as an unset shell variable would leave it."""
    if not (found := text(name, value)).strip():
        raise UsageError(f"{name} is empty: give it a value, or leave it out")
    return found


def texts(name: str, value: object) -> tuple[str, ...]:
    """Check for a string or a path, or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(text(name, item) for item in items)


def optional(check: Callable[..., T], name: str, value: object, *rest: object) -> T | None:
    """Apply one of these checks to an argument that may also be None."""
    return None if value is None else check(name, value, *rest)


def provided(name: str, value: object, ours: type[T], base: type) -> T:
    """Check for a searcher or a scheduler of runward's. Users derive theirs from `base`."""
    package, kind = base.__module__.partition("._")[0], type(value).__name__
    if isinstance(value, type):
        raise UsageError(f"give an instance, not the class: {value.__name__}()")
    if not isinstance(value, ours):
        raise UsageError(
            f"{name} must be one of those in {package}, or derive from its {base.__name__}"
        )
    hooks = (key for key, member in vars(base).items() if callable(member) and key[0] != "_")
    if unheard := next((hook for hook in hooks if hasattr(value, hook)), None):
        raise UsageError(f"{kind}.{unheard} would never be called: derive from {base.__name__}")
    return value


def tag_list(tags: Any) -> tuple[str, ...]:
    found = tuple(dict.fromkeys(texts("a tag", tags)))
    for tag in found:
        if not (0 < len(tag) <= 100 and tag.isprintable() and tag == tag.strip()):
            raise UsageError(f"a tag is 1 to 100 printable characters, not {tag!r:.120}")
    return found
