"""The files of a map's results. Each attempt of a worker appends chunks to one of its own."""

import os
import time
from array import array
from collections.abc import Sequence
from pathlib import Path

import msgspec

from runward._core.history import History
from runward._model import tasks as t
from runward._model.errors import RunwardError
from runward._store import caches, files
from runward._store.folder import Folder
from runward._store.tasks.log import LogReader

LAG_S = 60.0
"""How long another host's write may take to show."""

_CHUNK = msgspec.msgpack.Decoder(list[t.TaskResult])


class ResultsWriter:
    def __init__(self, folder: Folder, name: str) -> None:
        self._path, self._size = folder.results / f"{name}.msgpack", 0

    def write(self, results: Sequence[t.TaskResult | msgspec.Raw]) -> tuple[str, int, int]:
        """Returns the file's name and the chunk's offset and size, once that is flushed."""
        data, offset = msgspec.msgpack.encode(results), self._size
        files.make_folder(self._path.parent)  # The controller has made it, but a cache may lag.
        with open(files.open_to_append(self._path), "ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if not offset:
            files.sync(self._path.parent)
        self._size += len(data)
        return self._path.name, offset, len(data)


class Results:
    """The recorded results of a map's present items. It holds one chunk at a time."""

    def __init__(self, folder: Folder, run: History) -> None:
        self._folder, self._log = folder, LogReader(folder, run)
        self.items = self._log.items
        self._chunks: list[t.Chunk] = []
        self._chunk_of, self._places = (array("i", [-1]) * len(self.items) for _ in range(2))
        self.failed: dict[int, t.TaskFailure] = {}
        self.order = array("i")
        """The positions of the tasks that have ended, as they were recorded."""
        self._loaded: tuple[int, list[t.TaskResult]] = -1, []

    def update(self) -> None:
        for header, line in self._log.read():
            if isinstance(line, t.Recorded) and line.chunk:
                self._add(header, line, line.chunk)

    def has(self, position: int) -> bool:
        return self._chunk_of[position] >= 0

    def is_loaded(self, position: int) -> bool:
        return self._loaded[0] == self._chunk_of[position]

    def path_of(self, position: int) -> Path:
        return self._folder.results / self._chunks[self._chunk_of[position]].file

    def __getitem__(self, position: int) -> t.TaskResult:
        number = self._chunk_of[position]
        if not self._chunks[number].file:
            return t.TaskResult(item=self.failed[position].item, fault=self.failed[position].fault)
        if self._loaded[0] != number:
            self._loaded = number, _read(self.path_of(position), self._chunks[number])
        return self._loaded[1][self._places[position]]

    def _add(self, header: t.LogHeader, line: t.Recorded, chunk: t.Chunk) -> None:
        """An earlier generation's failure is no result, as its task is to be tried again."""
        failures, number = {each.position: each for each in chunk.failures}, len(self._chunks)
        self._chunks.append(chunk)
        then = (position for start, stop in chunk.ranges for position in range(start, stop))
        pairs = zip(then, self._log.positions_in(header, line), strict=True)
        for place, (old, position) in enumerate(pairs):
            failure = failures.get(old)
            if position is None or (failure and header != self._log.header):
                continue
            if not self.has(position) or (position in self.failed and not failure):
                self.order.append(position)
                self._chunk_of[position], self._places[position] = number, place
                self.failed.pop(position, None)
                self.failed |= {position: failure} if failure else {}


def _read(path: Path, chunk: t.Chunk) -> list[t.TaskResult]:
    until = time.monotonic() + LAG_S
    while True:
        caches.revalidate(path)
        try:
            with path.open("rb") as file:
                file.seek(chunk.offset)
                return _CHUNK.decode(file.read(chunk.size))
        except (FileNotFoundError, msgspec.DecodeError) as error:
            is_new = time.time() - path.parent.stat().st_mtime < LAG_S or _is_growing(path)
            if time.monotonic() > until or not is_new:
                raise RunwardError(f"{path} is damaged, or was deleted: {error}") from None
        time.sleep(0.5)


def _is_growing(path: Path) -> bool:
    return path.exists() and time.time() - path.stat().st_mtime < LAG_S
