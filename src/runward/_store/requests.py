"""Requests to a live controller. They are files, so they work from any host that sees the run."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from runward._core.data import Data
from runward._store import files
from runward._store.folder import Folder

Kind = Literal["abort", "pause", "resume", "stacks"]


class Request(Data, frozen=True):
    kind: Kind
    run: str
    segment: int
    """Which controller it is meant for. One that its holder never saw binds no later one."""


def send(folder: Folder, kind: Kind, segment: int) -> Path:
    """The file goes once the controller has taken the request."""
    path = files.make_folder(folder.requests) / f"{time.time_ns()}-{kind}.json"
    files.replace(path, msgspec.json.encode(Request(kind, folder.run, segment)))
    return path


def take(directory: Path, segment: int) -> Iterator[tuple[Path, Request]]:
    for name in files.names_in(directory):
        if name.endswith(".json"):
            with suppress(OSError, msgspec.DecodeError):
                request = msgspec.json.decode((directory / name).read_bytes(), type=Request)
                if request.segment <= segment:
                    (directory / name).unlink()
                if request.segment == segment:
                    yield directory / name, request


def reply_path(request: Path) -> Path:
    return request.with_suffix(".reply")
