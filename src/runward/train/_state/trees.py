"""Walking the nested dicts and lists that `state_dict()` gives."""

import copy
from collections.abc import Callable, Iterator
from typing import Any


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no dict, list or tuple, with a path such as "param_groups/0/lr"."""
    if _is_branch(tree):
        for key, value in _items(tree):
            yield from leaves(value, _join(path, key))
    else:
        yield path, tree


def mapped(tree: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """A copy with each leaf replaced by `change(path, leaf)`."""
    if not _is_branch(tree):
        return change(path, tree)
    changed = {key: mapped(value, change, _join(path, key)) for key, value in _items(tree)}
    if not isinstance(tree, dict):
        return type(tree)(changed.values())
    like = copy.copy(tree)  # A module's has `_metadata`, and a `defaultdict` its factory.
    for key, value in changed.items():
        like[key] = value
    return like


def _is_branch(tree: Any) -> bool:
    return isinstance(tree, dict) or type(tree) in (list, tuple)


def _items(tree: Any) -> Any:
    return tree.items() if isinstance(tree, dict) else enumerate(tree)


def _join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)
