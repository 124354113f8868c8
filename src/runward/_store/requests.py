"""Requests to a live controller. They are files, so they work from any host that sees the run.

A request is all in its file's name, so that one can be made even when the disk is full. It is
for one controller. A sender that sees another take over asks again, so no request outlasts both
its controller and its sender.

An abort's file also names its sender, for as long as that waits. A new controller can then obey it
before starting anything.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

import msgspec

from runward._core.tree import RunTree
from runward._model.data import Data
from runward._store import files
from runward._store.folder import Folder
from runward._store.holder import Holder


class Kind(StrEnum):
    ABORT = "abort"
    PAUSE = "pause"
    RESUME = "resume"
    RETRY = "retry"
    """A sweep's errored trials are to go on, or else the trial that it is sent to."""
    RESIZE = "resize"
    STACKS = "stacks"
    YIELD = "yield"
    """The sender wants to be the controller. Standbys hold back until it removes the request."""


class Request(Data, frozen=True):
    path: Path
    kind: Kind
    run: str
    size: int
    """For a resize."""


_NAME = re.compile(rf"\d+-(\d+)-({'|'.join(Kind)})(?:=(?P<size>\d+))?-(?P<run>.+)\.request")


def send(folder: Folder, kind: Kind, segment: int, size: int = 0) -> Path:
    """It is meant for the controller of that segment, which removes it once it is recorded.

    An abort is left for its sender to remove, in case the controller dies before the run ends.
    """
    name = f"{time.time_ns()}-{segment}-{kind}{f'={size}' if size else ''}-{folder.run}.request"
    path = files.make_folder(folder.requests) / name
    files.write_new(path, [], durably=False)
    return path


@contextmanager
def awaited_abort(folder: Folder, segment: int) -> Iterator[Path]:
    """Afterwards the request, unless it was removed, binds only that segment's controller."""
    path = send(folder, Kind.ABORT, segment)
    try:
        with suppress(OSError), path.open("r+b") as file:
            file.write(msgspec.json.encode(Holder.here()))
        yield path
    finally:
        with suppress(OSError):
            os.truncate(path, 0)


def standing_aborts(directory: Path, segment: int, tree: RunTree) -> list[str]:
    """The unended runs whose abort a process on this host awaits from that controller."""
    return [
        match["run"]
        for match in filter(None, map(_NAME.fullmatch, files.names_in(directory)))
        if (int(match[1]), match[2]) == (segment, Kind.ABORT)
        and (run := tree.get(match["run"]))
        and not run.is_terminal
        and _is_awaited(directory / match[0])
    ]


def _is_awaited(request: Path) -> bool:
    with suppress(OSError, msgspec.DecodeError):
        sender = msgspec.json.decode(request.read_bytes(), type=Holder)
        return sender.is_local and not sender.is_dead
    return False


def is_asked(folder: Folder, kind: Kind) -> bool:
    found = map(_NAME.fullmatch, files.names_in(folder.requests))
    return any(match and match[2] == kind for match in found)


def take(directory: Path, segment: int) -> Iterator[Request]:
    """The requests for this controller. One that an earlier controller never saw is dropped."""
    for match in filter(None, map(_NAME.fullmatch, files.names_in(directory))):
        if int(match[1]) == segment:
            yield Request(
                directory / match[0], Kind(match[2]), match["run"], int(match["size"] or 0)
            )
        elif int(match[1]) < segment:
            remove(directory / match[0])


def remove(request: Path) -> None:
    with suppress(OSError):
        request.unlink()


def reply_path(request: Path) -> Path:
    return request.with_suffix(".reply")
