"""Looking into the containers that a space is made of, and copying them with changes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from runward._values import configs, omega

TAG = "runward_domain"
"""A field that names each domain's class. It marks a domain that was turned into a mapping of its
fields, as OmegaConf and `dataclasses.asdict` do."""


class Leaf:
    """The base class of domains, which are never searched as containers, though dataclasses."""


def join(name: str, key: object) -> str:
    """A nested value's name, such as "optimizer/lr"."""
    return f"{name}/{key}" if name else str(key)


def is_domain(value: object) -> bool:
    return isinstance(value, Leaf) or (isinstance(value, Mapping) and TAG in value)


def is_section(value: object) -> bool:
    """Whether it is a mapping of parameters, and not a domain that looks like one."""
    return isinstance(value, Mapping) and TAG not in value


def items_of(value: Any) -> Mapping[Any, Any]:
    """The items of a mapping, list or tuple. An interpolation is not followed."""
    if omega.is_config(value):
        return omega.written(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def contents(value: Any) -> Mapping[Any, Any]:
    """What a container holds, by key, position or field. Empty for any other value."""
    if is_domain(value):
        return {}
    if _is_record(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return items_of(value)


def rebuild(container: Any, changes: Mapping[Any, Any]) -> Any:
    """Return a copy of a container, of the same type, with some of its contents replaced."""
    if isinstance(container, tuple):
        items = [changes.get(position, item) for position, item in enumerate(container)]
        return getattr(container, "_make", type(container))(items)
    if _is_record(container):
        return dataclasses.replace(container, **changes)
    return configs.changed(container, changes)


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | dict | list)
