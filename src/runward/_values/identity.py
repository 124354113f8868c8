"""A digest of a value that is the same in every process, and differs for values that differ.

A `fingerprint` passes over edits of code. This passes over nothing, since a map would give one
item's value for another's. A pickle won't do: it differs with a set's order and what is shared.
"""

import pickle
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from runward._values.fingerprint import bound_values, fingerprint, is_installed

DIGEST_BYTES = 12
PLAIN = {type(None), bool, int, float, str, bytes}


def short_digest(data: bytes | bytearray) -> bytes:
    return blake2b(data, digest_size=DIGEST_BYTES).digest()


def identity(value: Any) -> bytes | None:
    """None for a value that holds itself, or that pickle can't take apart."""
    try:
        return _digest(value)
    except Exception:  # An object's methods are the user's code.
        return None


def _digest(value: Any) -> bytes:
    if (kind := type(value)) in PLAIN:
        return short_digest(pickle.dumps(value, 5))
    parts = list(map(_digest, _parts(value)))
    inside = b"".join(sorted(parts) if isinstance(value, set | frozenset) else parts)
    return short_digest(b"%b(%b)" % (kind.__qualname__.encode(), inside))


def _parts(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple) or isinstance(value, set | frozenset):
        return value
    if kind is dict:
        return value.items()
    if isinstance(value, PurePath):
        return [str(value)]
    if kind is CodeType:
        return value.co_code, value.co_names, value.co_consts
    if kind is FunctionType and not _is_librarys(value):
        code, known = value.__code__, value.__globals__
        read = [known[name] for name in code.co_names if type(known.get(name, ...)) in PLAIN]
        return value.__qualname__, code, bound_values(value), read
    owner = value.__self__ if kind is BuiltinFunctionType else None
    if isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType):
        return fingerprint(value), owner
    if kind.__module__.startswith("torch") and hasattr(value, "detach"):
        return [fingerprint(value)]  # Its pickle holds an address.
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _is_librarys(function: FunctionType) -> bool:
    return is_installed(function.__code__.co_filename) and "<locals>" not in function.__qualname__
