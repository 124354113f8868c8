"""A run's logs: which there are, and the whole of one."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runward._dashboard.storage import Storage
from runward._store.folder import Folder
from runward._store.follower import FileFollower
from runward._store.logs import logs_of, source_of


class Log(NamedTuple):
    source: str
    path: Path


def logs_in(storage: Storage, folder: Folder) -> dict[str, Log]:
    """Return the run's logs by file name. A request can only pick one of these."""
    paths = logs_of(folder) if storage.holds(folder.logs) else []
    logs = [Log(source_of(path), path) for path in paths]
    logs.append(Log("controller", folder.controller_log))
    return {log.path.name: log for log in logs if storage.has_file(log.path)}


def whole(log: Log) -> Iterator[bytes]:
    return FileFollower(log.path).read_chunks()
