"""Looking into the containers that a space is made of, and copying them with changes."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any


class Opaque:
    """Never a container, even if it is a dataclass."""


def join(name: str, key: object) -> str:
    """A nested value's name, such as "optimizer/lr"."""
    return f"{name}/{key}" if name else str(key)


def contents(value: Any) -> Mapping[Any, Any]:
    """What a container holds, by key, position or field. Empty for any other value."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Opaque):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return {}


def rebuild(container: Any, changes: Mapping[Any, Any]) -> Any:
    """A copy of a container, of the same type, with some of its contents replaced."""
    if isinstance(container, tuple):
        items = [changes.get(position, item) for position, item in enumerate(container)]
        return getattr(container, "_make", type(container))(items)
    if not isinstance(container, dict | list):
        return dataclasses.replace(container, **changes)
    rebuilt = copy.copy(container)
    for key, value in changes.items():
        rebuilt[key] = value
    return rebuilt
