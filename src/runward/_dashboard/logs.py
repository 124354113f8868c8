"""A run's logs: the end of one as a terminal would show it, or the whole of it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runward._dashboard.storage import Storage
from runward._store.folder import Folder
from runward._store.logs import logs_of, source_of

TAIL_BYTES = 64 * 1024
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Log(NamedTuple):
    source: str
    path: Path


class Tail(NamedTuple):
    text: str
    is_whole: bool


def logs_in(storage: Storage, folder: Folder) -> dict[str, Log]:
    """By their files' names, so that a request only ever picks from these."""
    paths = logs_of(folder) if storage.holds(folder.logs) else []
    logs = [Log(source_of(path), path) for path in paths]
    logs.append(Log("controller", folder.controller_log))
    return {log.path.name: log for log in logs if storage.has_file(log.path)}


def tail(log: Log) -> Tail:
    with log.path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        lines = _ESCAPE.sub("", file.read(TAIL_BYTES).decode(errors="replace")).split("\n")
    if start and any(lines[1:]):
        del lines[0]  # Only its end was read.
    # A progress bar redraws its line, and only the last drawing is left to see.
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return Tail("\n".join(shown).rstrip(), is_whole=not start)


def whole(log: Log) -> Iterator[bytes]:
    with log.path.open("rb") as file:
        while block := file.read(1 << 20):
            yield block
