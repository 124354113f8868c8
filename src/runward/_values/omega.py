"""Reading and copying OmegaConf's configs, without importing OmegaConf.

A config is a tree of nodes. Its own ways of reading follow interpolations and raise at `???`, so
this module reads the nodes. No other module knows what they look like.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

MISSING = "???"

_CALL = re.compile(r"\$\{[^}]*:")
_RESOLVER = re.compile(r"\$\{\s*([\w.-]+)\s*:")
_UNLOCKED = {"readonly": False, "struct": False, "allow_objects": True}


def is_config(value: object) -> bool:
    """Whether it is a `DictConfig`, a `ListConfig` or a `TupleConfig`, and not one that is None."""
    return _is_node(value) and isinstance(vars(value).get("_content"), dict | list)


def written(config: Any) -> dict[Any, Any]:
    """The items by key or position, with interpolations and `???` as their text."""
    return {key: _unwrap(node) for key, node in _nodes(config).items()}


def resolved(config: Any) -> dict[Any, Any]:
    """The items by key or position. An item that can't be resolved stays as it is written."""
    items = written(config)
    for key in filter(lambda key: is_interpolation(items[key]), items):
        with suppress(Exception):  # A resolver is the user's code.
            items[key] = config[key]
    return items


def is_interpolation(item: object) -> bool:
    return isinstance(item, str) and "${" in item


def plain(config: Any) -> Any:
    """The config as dicts and lists, resolved as far as it can be."""
    return _plain(config, ())


def shown(config: Any) -> Any:
    """Like `plain`, but a resolver's call, such as `${oc.env:KEY}`, stays as it is written.

    What it gives may be a secret, and may differ from one process to the next.
    """
    config = _copy(config)
    for part in _parts(config._get_root()):
        for key, item in written(part).items():
            if is_interpolation(item) and _CALL.search(item):
                # Escaped, it resolves to its own text, also where another item refers to it.
                node = vars(_nodes(part)[key])
                node["_val" if "_val" in node else "_content"] = item.replace("${", "\\${")
    return plain(config)


def changed(config: Any, changes: Mapping[Any, Any]) -> Any:
    """A copy with some items replaced or added, whatever its flags forbid. It keeps the flags."""
    result = _copy(config)
    flags = [result._get_node_flag(name) for name in _UNLOCKED]
    result._set_flag(list(_UNLOCKED), list(_UNLOCKED.values()))
    for key, value in changes.items():
        if is_config(value):  # Assigning it would rebuild a typed node, without its flags.
            node = result._content[key] = copy.deepcopy(value)
            node._set_parent(result)
            node._set_key(key)
        elif hasattr(type(result), "_set_item_for_resolution"):  # A tuple takes no assignment.
            result._set_item_for_resolution(key, value)
        else:
            result[key] = value
    result._set_flag(list(_UNLOCKED), flags)
    return result


def reduced(config: Any) -> Any:
    """How to pickle a config with the resolvers that it calls, which only this process may have."""
    if config._get_parent() is not None:  # A part is pickled with the whole.
        return NotImplemented
    texts = (text for part in _parts(config) for text in written(part).values())
    names = {name for text in filter(is_interpolation, texts) for name in _RESOLVER.findall(text)}
    known = type(config)._resolvers
    own = {name: known[name] for name in sorted(names & known.keys()) if not name.startswith("oc.")}
    if not own:
        return NotImplemented
    make, arguments, state, *_ = config.__reduce_ex__(5)
    return make, arguments, (state, own), None, None, _restore


def _restore(config: Any, stored: tuple[Any, dict[str, Any]]) -> None:
    state, resolvers = stored
    config.__setstate__(state)
    for name, resolver in resolvers.items():
        type(config)._resolvers.setdefault(name, resolver)


def _copy(config: Any) -> Any:
    """A part of a config is copied with the whole, which its interpolations start from."""
    copies: dict[int, Any] = {}
    copy.deepcopy(config._get_root(), copies)
    return copy.deepcopy(config, copies)


def _nodes(config: Any) -> dict[Any, Any]:
    content = config._content
    return content if isinstance(content, dict) else dict(enumerate(content))


def _is_node(value: object) -> bool:
    return hasattr(type(value), "_dereference_node")


def _unwrap(node: Any) -> Any:
    while _is_node(node) and not is_config(node):  # The node of a union holds another.
        node = node._value()
    return node


def _parts(config: Any) -> Iterator[Any]:
    """The config and every config within it."""
    yield config
    for item in filter(is_config, written(config).values()):
        yield from _parts(item)


def _plain(config: Any, enclosing: tuple[int, ...]) -> Any:
    items, enclosing = resolved(config), (*enclosing, id(config))
    for key, item in items.items():
        if is_config(item):  # An interpolation may lead to a config that it is in.
            items[key] = written(config)[key] if id(item) in enclosing else _plain(item, enclosing)
    return items if isinstance(config, Mapping) else list(items.values())
