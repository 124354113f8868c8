"""cloudpickle, with tracebacks that still point at the user's files."""

import io
import marshal
import pickle
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import cloudpickle

from runward._store.format_1 import Unpickler
from runward._values import omega


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if type(value) is CodeType:  # cloudpickle 3.1.3 renames its file to "<dynamic-code>".
            return marshal.loads, (marshal.dumps(value),)
        if omega.is_config(value):
            return omega.reduced(value)
        return super().reducer_override(value)


def dumps(value: object, on_buffer: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=on_buffer).dump(value)
    return file.getvalue()


def loads(data: bytes | memoryview, buffers: Iterable[memoryview] = ()) -> Any:
    return Unpickler(io.BytesIO(data), buffers=buffers).load()
