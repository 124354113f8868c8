"""Copying a config with changes, whichever kind of mapping it is."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

from runward._core import omega


def changed(config: Mapping[Any, Any], changes: Mapping[Any, Any]) -> Any:
    """A copy of the same type, with some items replaced or added."""
    if omega.is_config(config):
        return omega.changed(config, changes)
    if not isinstance(config, MutableMapping):
        return type(config)({**config, **changes})  # type: ignore[call-arg]
    # A shallow copy of any other mapping may share the dict that holds its items.
    result = copy.copy(config) if isinstance(config, dict) else copy.deepcopy(config)
    for key, value in changes.items():
        result[key] = value
    return result


def merged(base: Mapping[Any, Any], overrides: Mapping[Any, Any]) -> Any:
    """`overrides` laid over `base` at every depth. The type is `base`'s, unless that is `{}`."""
    if type(base) is dict and not base:
        return overrides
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


def _items(config: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return omega.resolved(config) if omega.is_config(config) else config


def _is_missing(value: object) -> bool:
    return isinstance(value, str) and value == omega.MISSING
