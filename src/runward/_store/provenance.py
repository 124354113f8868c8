"""The run's `provenance` folder. Its files never change, and none is flushed.

ID.json       what git said at an invocation
ID.py         the notebook's cells that defined that invocation's code
DIGEST.diff   uncommitted changes
DIGEST.json   a node's software, which any number of attempts share
"""

import os
import zlib
from contextlib import suppress
from typing import TypeVar

import msgspec

from runward._store import caches, files
from runward._store.folder import Folder

T = TypeVar("T")


def name_for(data: bytes) -> str:
    """`hashlib` would slow each agent's start, and a run has few such files to tell apart."""
    return f"{zlib.crc32(data):08x}{len(data):x}"


def write(folder: Folder, name: str, data: bytes) -> None:
    """Only the owner can read what holds source code, as in the snapshot."""
    path = folder.provenance / name
    mode = files.FILE_MODE if name.endswith(".json") else files.PRIVATE_MODE
    with suppress(OSError):
        if path.stat().st_size == len(data):
            return
    with suppress(FileExistsError):
        os.mkdir(folder.provenance, files.FOLDER_MODE)  # A run that is gone is not made again.
    files.write_new(draft := files.draft_of(path), [data], durably=False, mode=mode)
    draft.replace(path)


def read(folder: Folder, name: str, kind: type[T]) -> T | None:
    """None if it was never written, or a crash took it. Relaying nodes each append the line."""
    caches.revalidate(path := folder.provenance / f"{name}.json")
    with suppress(OSError, ValueError, msgspec.DecodeError):
        if path.is_file() and not path.is_symlink():
            return msgspec.json.decode(path.read_bytes().partition(b"\n")[0], type=kind)
    return None
