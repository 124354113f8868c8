"""Requests to a live controller. They are files, so they work from any host that sees the run.

A request is all in its file's name, so that one can be made even when the disk is full.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from runward._core.data import Data
from runward._store import files
from runward._store.folder import Folder


class Kind(StrEnum):
    ABORT = "abort"
    PAUSE = "pause"
    RESUME = "resume"
    STACKS = "stacks"


class Request(Data, frozen=True):
    path: Path
    kind: Kind
    run: str


_NAME = re.compile(rf"\d+-(\d+)-({'|'.join(Kind)})-(.+)\.request")


def send(folder: Folder, kind: Kind, segment: int) -> Path:
    """It is meant for the controller of that segment, which removes it once it is recorded."""
    name = f"{time.time_ns()}-{segment}-{kind}-{folder.run}.request"
    path = files.make_folder(folder.requests) / name
    files.write_new(path, [], durably=False)
    return path


def take(directory: Path, segment: int) -> Iterator[Request]:
    """The requests for this controller. One that an earlier controller never saw is dropped."""
    for match in filter(None, map(_NAME.fullmatch, files.names_in(directory))):
        if int(match[1]) == segment:
            yield Request(directory / match[0], Kind(match[2]), match[3])
        elif int(match[1]) < segment:
            with suppress(OSError):
                (directory / match[0]).unlink()


def reply_path(request: Path) -> Path:
    return request.with_suffix(".reply")
