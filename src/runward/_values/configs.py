"""Copying a config with changes, and looking through one, whichever kind of mapping it is."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

from runward._values import omega

_MAX_VALUES, _MAX_ITEMS = 1000, 200


def changed(config: Any, changes: Mapping[Any, Any]) -> Any:
    """Return a copy of a mapping or a list, of the same type, with some items replaced or added."""
    if omega.is_config(config):
        return omega.changed(config, changes)
    if not isinstance(config, MutableMapping | list):
        return type(config)({**config, **changes})
    # A shallow copy of any other mapping may share the dict that holds its items.
    result = copy.copy(config) if isinstance(config, dict | list) else copy.deepcopy(config)
    for key, value in changes.items():
        result[key] = value
    return result


def merged(base: Mapping[Any, Any], overrides: Mapping[Any, Any]) -> Any:
    """`overrides` laid over `base` at every depth. If either is OmegaConf's, so is the result."""
    if type(base) is dict and not base:
        return overrides
    if omega.is_config(overrides) and not omega.is_config(base):
        return _filled_in(overrides, base)
    changes, items = {}, _items(base)
    for key, value in _items(overrides).items():
        below = items.get(key)
        if isinstance(value, Mapping) and isinstance(below, Mapping):
            changes[key] = merged(below, value)
        elif omega.is_config(value) and omega.is_config(base):
            # Its interpolations would lead elsewhere from inside another config.
            changes[key] = omega.plain(value)
        elif not (omega.is_config(overrides) and _is_missing(value) and key in items):
            changes[key] = value
    return changed(base, changes)


def _filled_in(config: Any, defaults: Mapping[Any, Any]) -> Any:
    changes, items = {}, omega.resolved(config)
    for key, default in defaults.items():
        if key not in items or _is_missing(items[key]):
            changes[key] = default
        elif isinstance(default, Mapping) and isinstance(items[key], Mapping):
            changes[key] = merged(default, items[key])
    return omega.changed(config, changes)


def _items(config: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return omega.resolved(config) if omega.is_config(config) else config


def _is_missing(value: object) -> bool:
    return isinstance(value, str) and value == omega.MISSING


def texts_in(values: Iterable[object]) -> Iterator[str]:
    """Breadth first, and only so far: a config may hold a whole data set, or itself."""
    pending = list(islice(values, _MAX_VALUES))
    for value in pending:
        if isinstance(value, str | os.PathLike):
            yield os.fsdecode(value)
        elif isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            pending += islice(items, min(_MAX_ITEMS, _MAX_VALUES - len(pending)))
        elif type(value).__name__ == "Namespace" or is_dataclass(value):
            pending += [getattr(value, "__dict__", {})] * (len(pending) < _MAX_VALUES)
