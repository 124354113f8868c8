"""cloudpickle, with runward's objects stored as data and the user's file names kept.

What is written here names no private module of runward, and plain `pickle.loads` reads it.
"""

import io
import marshal
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PosixPath, PurePosixPath
from types import CodeType, FunctionType, MethodType
from typing import IO, Any

import cloudpickle

import runward
from runward._store import pickle_names
from runward._store.format_1.pickles import Unpickler
from runward._values import omega

_HEADER = pickle.PROTO + b"\x05" + pickle.BININT1 + b"\x02" + pickle.POP
"""The format's number, 2, as opcodes that any unpickler passes over."""

OnBuffer = Callable[[pickle.PickleBuffer], None]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes one value, with runward's classes and functions under their stored `names`."""

    def __init__(self, file: IO[bytes], on_buffer: OnBuffer | None = None) -> None:
        file.write(_HEADER)
        super().__init__(file, protocol=5, buffer_callback=on_buffer)

    def reducer_override(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is CodeType:  # cloudpickle 3.1.3 renames its file to "<dynamic-code>".
            return marshal.loads, (marshal.dumps(value),)
        if cls in (PosixPath, PurePosixPath):  # As one text, which a launch on a host can change.
            return cls, (str(value),)
        if omega.is_config(value):
            return omega.reduced(value)
        if cls is MethodType and pickle_names.is_ours(
            value
        ):  # cloudpickle would copy the method's code.
            return getattr, (value.__self__, value.__name__)
        is_code = cls is FunctionType or issubclass(cls, type)
        if is_code and pickle_names.is_ours(value) and (name := pickle_names.name_of(value)):
            return runward._stored, (name,)
        if (
            pickle_names.is_ours(cls)
            and pickle_names.tag_of(cls)
            and (fields := pickle_names.stored_fields(cls))
        ):
            return partial(cls, **{field: getattr(value, field) for field in fields}), ()
        reduced = super().reducer_override(value)
        if cls is FunctionType and reduced is not NotImplemented:
            _drop_private_imports(reduced[2][1])
        return reduced


def _drop_private_imports(slots: dict[str, Any]) -> None:
    """cloudpickle takes a function's `self._config` for a use of `runward.train._config`."""
    slots["_cloudpickle_submodules"] = [
        module
        for module in slots["_cloudpickle_submodules"]
        if not (module.__name__.startswith("runward.") and "._" in module.__name__)
    ]


def dumps(value: object, on_buffer: OnBuffer | None = None) -> bytes:
    file = io.BytesIO()
    Pickler(file, on_buffer).dump(value)
    return file.getvalue()


def is_pickle(data: bytes | memoryview) -> bool:
    """Whether `dumps` has written this."""
    return data[: len(_HEADER)] == _HEADER


def loads(data: bytes | memoryview, buffers: Sequence[memoryview] = ()) -> Any:
    if is_pickle(data):
        return pickle.loads(data, buffers=buffers)
    return Unpickler(io.BytesIO(data), buffers=buffers).load()
