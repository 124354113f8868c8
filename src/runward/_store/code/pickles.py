"""Pickles of the user's code and data. Workers and controllers load them; readers never do.

Large buffers, such as numpy arrays, are stored beside the pickle and mapped when it is loaded,
so any number of trials share one copy until they write to it.
"""

import copy
import json
import mmap
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from runward._model.data import Data
from runward._store import files
from runward._store.code.frozen.imports import quote_as
from runward._store.code.pickling import dumps, loads
from runward._store.folder import Folder

_ALIGNMENT = 64


class Call(Data, frozen=True):
    """The contents of a worker's code file: the user's function, and how to call it."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    """The config of a training function, or the keywords of a validation function."""
    sources: bytes
    """The text of code that is pickled whole, a script or a notebook's cells, packed."""
    takes_config: bool = False
    trial_key: str | None = None
    """The part of a trial's config that is meant for the function. By default it gets it all."""
    argv: tuple[str, ...] = ()
    process_state: dict[str, Any] = {}


class Code(Protocol):
    """A file that is yet to be saved in the run's `code` folder."""

    name: str

    def save(self, folder: Folder) -> None:
        """Write and flush the file. The caller makes the `code` folder, and flushes that."""


def save_all(code: Sequence[Code], folder: Folder) -> None:
    """From then on, the journal may name the files."""
    if code:
        files.make_folder(folder.code)
        for item in code:
            item.save(folder)
        files.sync(folder.code)


class Pickled:
    """An object that is pickled and named, and not yet saved."""

    def __init__(self, value: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self.data = dumps(value, buffers.append)
        self.name = new_name()
        self._buffers = [buffer.raw() for buffer in buffers]

    @property
    def has_bytecode(self) -> bool:
        return b"\x07marshal" in self.data

    def save(self, folder: Folder) -> None:
        files.write_new(folder.code / self.name, self.chunks(), mode=files.PRIVATE_MODE)

    def relocated(self, change: Callable[[bytes], bytes]) -> "Pickled":
        """A copy for another host. `change` rewrites the paths in a pickle."""
        moved = copy.copy(self)
        moved.data = change(self.data)
        return moved

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The file's bytes."""
        parts = [memoryview(self.data), *self._buffers]
        sizes = json.dumps([len(part) for part in parts]).encode() + b"\n"
        for part in (memoryview(sizes), *parts):
            yield part
            yield bytes(-len(part) % _ALIGNMENT)


def new_name() -> str:
    return f"{os.urandom(8).hex()}.pickle"


def python_version() -> str:
    """Functions are pickled as bytecode, which only this version can run."""
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def load(folder: Folder, name: str) -> Any:
    data, *buffers = load_buffers(folder, name)
    return loads(data, buffers)


def load_buffers(folder: Folder, name: str) -> list[memoryview]:
    """The pickle and then its buffers. Nothing is unpickled."""
    with (folder.code / name).open("rb") as file:
        sizes = file.readline()
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    parts, at = [], len(sizes)
    for size in json.loads(sizes):
        at += -at % _ALIGNMENT
        parts.append(whole[at : at + size])
        at += size
    return parts


def pack_sources(lines_by_file: dict[str, list[str]]) -> bytes:
    """The text is compressed, so that a comment can't be taken for the use of a library."""
    return zlib.compress(json.dumps(lines_by_file).encode())


def quote_sources(call: Call) -> None:
    for file, lines in json.loads(zlib.decompress(call.sources)).items():
        quote_as(file, lines)
