"""Metrics in their stored form: plain JSON, with NaN and the infinities spelled out.

JSON has no NaN, and a diverged loss must not come back as `null`, so it is stored as
`{"$float": "NaN"}`. Everything inside runward handles the stored form; `thaw` is for users.
"""

import dataclasses
import math
import reprlib
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from runward._model.reports import Metrics, Mode
from runward._values import omega
from runward._values.fingerprint import bound_values, is_installed

MAX_DEPTH = 32
MAX_ARRAY_ITEMS = 100_000
MAX_SECTION_KEYS = 2000
_MIN_INT, _MAX_INT = -(2**63), 2**64 - 1  # What MessagePack holds. A count of FLOPs can be more.
_REPR = reprlib.Repr()
_REPR.maxother = _REPR.maxstring = 200
_FLOAT = "$float"
_SPELLING = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def freeze(metrics: Mapping[Any, Any], other: Callable[[Any], str] | None = None) -> Metrics:
    """The stored form. Values that JSON can't hold go through `other`, or are refused."""
    frozen = {}
    is_omega = type(metrics) is not dict and omega.is_config(metrics)
    for key, value in (omega.shown(metrics) if is_omega else metrics).items():
        try:
            frozen[str(key)] = _freeze(value, other, MAX_DEPTH)
        except TypeError as error:
            raise TypeError(f"the metric {key!r} can't be stored: {error}") from None
    return frozen


def view(config: Mapping[Any, Any]) -> Metrics:
    """A config as readers see it. What is large, or not plain data, appears as short text."""
    frozen = freeze(config, _in_short)
    return {key: _abridged(value) for key, value in frozen.items()}


def _abridged(value: Any) -> Any:
    """A long section keeps its keys, unless it has so many that it must be data."""
    if len(repr(value)) <= 10_000:
        return value
    if isinstance(value, dict) and len(flatten(value)) <= MAX_SECTION_KEYS:
        return {key: _abridged(item) for key, item in value.items()}
    return _in_short(value)


def _in_short(value: Any) -> str:
    name = getattr(value, "__name__", None)
    if isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename):
        used = {key: value.__globals__.get(key) for key in value.__code__.co_names}
        captured = (used | bound_values(value)).items()
        numbers = [f"{key}={item}" for key, item in captured if type(item) in (int, float)]
        name = f"{name} (with {', '.join(numbers)})" if numbers else name
    return name if isinstance(name, str) else _REPR.repr(value)


def _freeze(value: Any, other: Callable[[Any], str] | None, depth: int) -> Any:
    if isinstance(value, float):
        value = float(value)
        return value if math.isfinite(value) else {_FLOAT: _SPELLING[repr(value)]}
    if value is None or type(value) is bool:
        return value
    if isinstance(value, str):  # A file's name may hold lone surrogates, which JSON can't.
        return value.encode(errors="backslashreplace").decode()
    if type(value) is int:
        if _MIN_INT <= value <= _MAX_INT:
            return value
        return other(value) if other else _freeze(_approximate(value), other, depth)
    if depth == 0:
        problem = f"it is nested more than {MAX_DEPTH} deep"
    elif omega.is_config(value):
        return _freeze(omega.shown(value), other, depth)
    elif isinstance(value, Mapping):
        return {str(key): _freeze(item, other, depth - 1) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return [_freeze(item, other, depth - 1) for item in value]
    elif isinstance(value, int):
        return _freeze(int(value), other, depth)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _freeze(fields, other, depth)
    elif isinstance(value, type) or not hasattr(value, "tolist"):
        problem = f"{type(value).__name__} is not a number, text, or a list or dict of those"
    elif math.prod(getattr(value, "shape", ())) > MAX_ARRAY_ITEMS:
        problem = f"it has more than {MAX_ARRAY_ITEMS:,} items; save it in a checkpoint"
    else:  # numpy and torch, without importing either
        return _freeze(value.tolist(), other, depth - 1)
    if other is None:
        raise TypeError(problem)
    return other(value)


def _approximate(value: int) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def thaw(value: Any, special: Callable[[str], Any] = float) -> Any:
    """Undo `freeze`. With `special=str`, NaN comes back as the text "NaN"."""
    if isinstance(value, dict):
        if len(value) == 1 and value.get(_FLOAT) in _SPELLING.values():
            return special(value[_FLOAT])
        return {key: thaw(item, special) for key, item in value.items()}
    if isinstance(value, list):
        return [thaw(item, special) for item in value]
    return value


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a/b": 1}`."""
    flat = {}
    for key, item in nested.items():
        value = omega.shown(item) if omega.is_config(item) else item
        if isinstance(value, dict) and value and _FLOAT not in value:
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def number(metrics: Metrics, name: str) -> float | None:
    """The value of a numeric metric, NaN included. "a/b" looks inside a nested dict."""
    value = thaw(metrics[name] if name in metrics else flatten(metrics).get(name))
    if isinstance(value, list) and len(value) == 1:  # A tensor of shape (1,).
        value = value[0]
    return value if isinstance(value, int | float) else None


def numeric_names(metrics: Metrics) -> tuple[str, ...]:
    flat = flatten(metrics)
    return tuple(name for name in flat if number(flat, name) is not None)


def without(metrics: Metrics, name: str) -> Metrics:
    """A copy that lacks this metric. "a/b" looks inside a nested dict."""
    return {
        key: without(value, name.removeprefix(f"{key}/"))
        if isinstance(value, dict) and name.startswith(f"{key}/")
        else value
        for key, value in metrics.items()
        if key != name
    }


def kinds(metrics: Metrics) -> str:
    """The metrics' names, with the type of each that is no number, as in 'acc (text), loss'."""
    flat = flatten(metrics)
    words = {str: " (text)", list: " (a list)", type(None): " (None)"}
    return ", ".join(
        name + ("" if number(flat, name) is not None else words.get(type(value), ""))
        for name, value in sorted(flat.items())
    )


def score(metrics: Metrics, name: str, mode: Mode) -> float | None:
    """A number that is greater for better metrics, or None if they can't be ranked, as NaN."""
    value = number(metrics, name)
    if value is None or math.isnan(value):
        return None
    return value if mode == "max" else -value


def brief(metrics: Metrics, limit: int = 6) -> str:
    """'loss=0.1234 epoch=3', for a line of progress."""
    shown = [f"{key}={brief_value(value)}" for key, value in flatten(metrics).items()]
    return " ".join(shown[:limit] + ["..."] * (len(shown) > limit))


def brief_value(value: Any) -> str:
    value = thaw(value)
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= 40 else text[:37] + "..."
