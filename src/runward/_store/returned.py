"""What a training function returned. Small plain data is in the journal, and the rest in a file."""

import os
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from runward._model.errors import RunwardError
from runward._store.code.pickling import dumps
from runward._values.metrics import MAX_DEPTH, freeze, thaw

MAX_INLINE_BYTES = 64 * 1024


class Packed(NamedTuple):
    """A return value as it is stored: in the journal, or as the bytes of a file."""

    inline: Any = None
    suffix: str = ""
    """The file's suffix, if the value needs one."""
    data: bytes = b""


def pack(value: object) -> Packed:
    """A value that can't be pickled leaves the reason, as the work is done all the same."""
    try:
        if not _is_plain(value, MAX_DEPTH):
            return Packed(suffix="pickle", data=dumps(value))
        frozen = freeze({"": value})[""]
    except Exception as error:
        reason = f"the {type(value).__name__} that the function returned can't be pickled: {error}"
        return Packed(suffix="txt", data=reason.encode(errors="backslashreplace"))
    data = msgspec.json.encode(frozen)
    return Packed(frozen) if len(data) <= MAX_INLINE_BYTES else Packed(suffix="json", data=data)


def _is_plain(value: Any, depth: int) -> bool:
    """Whether JSON gives it back, but for tuples, which become lists, and numpy's numbers."""
    kind = type(value)
    if value is None or kind in (bool, float):
        return True
    if kind is int:
        return bool(value.bit_length() < 64)
    if kind is str:
        return bool(value.isascii() or value.encode(errors="replace").decode() == value)
    if kind is dict and depth:
        keys = all(type(key) is str and key != "$float" and _is_plain(key, 0) for key in value)
        return keys and all(_is_plain(item, depth - 1) for item in value.values())
    if kind in (list, tuple) and depth:
        return all(_is_plain(item, depth - 1) for item in value)
    is_scalar = isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))
    return is_scalar and value.dtype.kind in "biuf" and value.itemsize <= 8


def load(file: Path) -> Any:
    if file.suffix == ".json":
        return thaw(msgspec.json.decode(file.read_bytes()))
    if file.suffix == ".txt":
        raise RunwardError(file.read_text())
    with file.open("rb") as opened:
        if os.fstat(opened.fileno()).st_uid != os.geteuid():
            raise RunwardError(
                f"{file} is another user's pickle, which could run any code. "
                "If you trust them, open it with pickle.load"
            )
        return pickle.load(opened)
