"""Pickling a task's value, so that it is read back as an instance of the reader's own class."""

import io
import pickle
import sys
from functools import cache
from typing import Any

from runward._store.code.pickling import Pickler, dumps
from runward._values.identity import PLAIN


def packed_value(value: object) -> bytes:
    """Plain `pickle.loads` reads it."""
    if type(value) in PLAIN:
        return pickle.dumps(value, 5)
    _ValuePickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def class_of_main(name: str, fields: list[str], pickled: bytes) -> Any:
    """The reader's class of this name if it has the same fields, or else the copy that is stored.

    Each start of a script makes its classes anew, and `==` tells those from the earlier ones.
    """
    own: Any = sys.modules["__main__"]
    for part in name.split("."):
        own = getattr(own, part, None)
    return own if isinstance(own, type) and _fields(own) == fields else pickle.loads(pickled)


class _ValuePickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            return class_of_main, (value.__qualname__, _fields(value), _pickled(value))
        return super().reducer_override(value)


@cache
def _pickled(cls: type) -> bytes:
    return dumps(cls)


def _fields(cls: type) -> list[str]:
    members = getattr(cls, "__members__", {})
    named = (getattr(cls, each, ()) for each in ("__annotations__", "_fields"))
    return [*(x for each in named for x in each), *(f"{k}={v.value!r}" for k, v in members.items())]
