"""A run's logs: the end of one as a terminal would show it, or the whole of it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runward._dashboard.storage import Storage
from runward._os.terminal import screen_text
from runward._store.folder import Folder
from runward._store.follower import FileFollower
from runward._store.logs import logs_of, source_of

TAIL_BYTES = 64 * 1024


class Log(NamedTuple):
    source: str
    path: Path


class Tail(NamedTuple):
    """The end of a log as text, and whether that is all of the log."""

    text: str
    is_whole: bool


def logs_in(storage: Storage, folder: Folder) -> dict[str, Log]:
    """Return the run's logs by file name. A request can only pick one of these."""
    paths = logs_of(folder) if storage.holds(folder.logs) else []
    logs = [Log(source_of(path), path) for path in paths]
    logs.append(Log("controller", folder.controller_log))
    return {log.path.name: log for log in logs if storage.has_file(log.path)}


def tail(log: Log) -> Tail:
    file = FileFollower.near_end(log.path, TAIL_BYTES)
    is_whole = file.offset == 0
    data = next(file.read_chunks(TAIL_BYTES), b"")
    _, _, later_lines = data.partition(b"\n")
    if not is_whole and later_lines.strip():
        data = later_lines  # Only the end of the first line was read.
    return Tail(screen_text(data).rstrip(), is_whole)


def whole(log: Log) -> Iterator[bytes]:
    return FileFollower(log.path).read_chunks()
