"""The task log: which worker was given which tasks, and where each result is.

A result is recorded once it is in here, and a task's first success stands. Each controller writes a
file of its own. The log is apart from the journal, so that `status` needn't read a line for each.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import msgspec
from msgspec.structs import replace

from runward._core.history import History
from runward._core.task_queue import TaskQueue, positions
from runward._model import tasks as t
from runward._model.spec import MapSpec
from runward._store import caches, files
from runward._store.folder import Folder
from runward._store.follower import FileFollower
from runward._store.tasks.items import KEY_BYTES, Items

_NAME = re.compile(r"index-\d{6}\.jsonl")
_LINE = msgspec.json.Decoder(t.LogHeader | t.LogLine)


class LogReader:
    """Reads the log, and goes on from there when it is asked again."""

    def __init__(self, folder: Folder, run: History) -> None:
        assert isinstance(run.spec, MapSpec)
        self._folder, self.header = folder, t.LogHeader(run.spec.tasks.digest, run.generation)
        self.items = Items(folder, run.spec.tasks.items)
        self._files: dict[str, FileFollower] = {}
        self._headers: dict[str, t.LogHeader] = {}

    def read(self) -> Iterator[tuple[t.LogHeader, t.LogLine]]:
        caches.revalidate(self._folder.results / "index")
        for name in sorted(filter(_NAME.fullmatch, files.names_in(self._folder.results))):
            file = self._files.setdefault(name, FileFollower(self._folder.results / name))
            while lines := file.read_lines(1 << 20, stop_at_zeros=True):
                for line in _decoded(lines):
                    if isinstance(line, t.LogHeader):
                        self._headers[name] = line
                    elif name in self._headers:
                        yield self._headers[name], line

    def positions_in(self, header: t.LogHeader, line: t.Recorded) -> Iterator[int | None]:
        """Where each of a chunk's items is among the map's present ones, if it is."""
        if header.digest == self.header.digest:
            return positions(line.chunk.ranges if line.chunk else ())
        return map(self._by_key.get, _split(line.keys))

    @cached_property
    def _by_key(self) -> dict[bytes, int]:
        keys = _split(self.items.keys(0, len(self.items)))
        return {key: position for position, key in enumerate(keys)}


class TaskLog:
    """A controller's hold on the log."""

    def __init__(self, folder: Folder, run: History, segment: int) -> None:
        self._folder, self._run = folder, run
        self._path = folder.results / f"index-{segment:06d}.jsonl"
        self._is_begun = False

    def load(self) -> TaskQueue:
        reader = LogReader(self._folder, self._run)
        self._items, self._header = reader.items, reader.header
        queue = TaskQueue(len(reader.items), reader.items.name_of)
        for header, line in reader.read():
            if header.digest == reader.header.digest:
                queue.apply(line, is_current=header == reader.header)
            elif isinstance(line, t.Recorded) and line.chunk:
                failed = {failure.position for failure in line.chunk.failures}
                both = positions(line.chunk.ranges), reader.positions_in(header, line)
                kept = [(then, now) for then, now in zip(*both, strict=True) if now is not None]
                queue.mark_done(now for then, now in kept if then not in failed)
                queue.mark_to_retry(now for then, now in kept if then in failed)
        return queue

    def append(self, lines: Sequence[t.LogLine]) -> None:
        """They are flushed when this returns."""
        whole = [*[self._header] * (not self._is_begun), *map(self._with_keys, lines)]
        files.make_folder(self._folder.results, durably=not self._is_begun)
        with open(files.open_to_append(self._path), "ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(whole))
            file.flush()
            os.fsync(file.fileno())
        if not self._is_begun:
            files.sync(self._folder.results)
        self._is_begun = True

    def _with_keys(self, line: t.LogLine) -> t.LogLine:
        if isinstance(line, t.Recorded) and line.chunk:
            return replace(
                line, keys=b"".join(self._items.keys(*each) for each in line.chunk.ranges)
            )
        return line


def _decoded(lines: list[bytes]) -> Iterator[t.LogHeader | t.LogLine]:
    for line in lines:
        with suppress(msgspec.DecodeError):  # A crash has torn it, and its tasks were done again.
            yield _LINE.decode(line)


def _split(keys: bytes) -> Iterator[bytes]:
    return (keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES))
