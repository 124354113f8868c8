"""`points_to_evaluate`: configs, or parts of them, that are to be tried first."""

from collections.abc import Iterable, Mapping
from typing import Any

from runward._model.errors import UsageError
from runward._values import omega
from runward.tune._space.containers import contents, is_section, join, rebuild


def as_points(points: Iterable[Mapping[str, Any]] | None) -> list[Mapping[str, Any]]:
    listed = [omega.plain(point) if omega.is_config(point) else point for point in points or ()]
    if not all(isinstance(point, Mapping) for point in listed):
        raise UsageError("points_to_evaluate must be a list of dicts, each a config or part of one")
    return listed


def pin(space: Any, point: Mapping[Any, Any], name: str = "") -> Any:
    """`space` with the values that `point` gives, in nested dicts or under names like "a/b"."""
    for key, value in point.items():
        items = contents(space)
        if key not in items and isinstance(key, str) and "/" in key:
            key, _, rest = key.partition("/")
            value = {rest: value}
        if key not in items and isinstance(key, str) and key.isdecimal():
            key = int(key)
        if key not in items:
            raise UsageError(
                f"points_to_evaluate sets {join(name, key)!r}, which is not in the search space"
            )
        if is_section(value) and contents(items[key]):
            value = pin(items[key], value, join(name, key))
        space = rebuild(space, {key: value})
    return space
