"""Metrics files: one for each rank, a `Row` a line, appended to by every attempt."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from runward._model.reports import Row
from runward._store import caches, files
from runward._values.metrics import number

_ROW = msgspec.json.Decoder(Row)


class MetricsFile:
    """A rank's metrics file. It is opened at the first write, so a silent rank leaves none."""

    def __init__(self, path: Path, root: Path) -> None:
        self._path, self._root = path, root
        self._fd: int | None = None
        self._is_flushed = self._is_name_flushed = False

    def write(self, lines: bytes) -> None:
        if self._fd is None:
            self._fd = files.open_to_append(self._path)
            caches.fetch_attributes(self._path)  # A stale size would cut another host's rows off.
            if os.fstat(self._fd).st_size:  # An earlier writer may have died in mid-line.
                with mmap.mmap(self._fd, 0, access=mmap.ACCESS_READ) as data:
                    end = data.rfind(b"\n") + 1
                os.ftruncate(self._fd, end)
        self._is_flushed = False
        files.write_all(self._fd, lines)

    def flush(self) -> None:
        if self._fd is not None and not self._is_flushed:
            os.fsync(self._fd)
            if not self._is_name_flushed:
                files.sync_up_to(self._path.parent, self._root)
            self._is_flushed = self._is_name_flushed = True

    def close(self) -> None:
        try:
            self.flush()
        finally:
            if self._fd is not None:
                os.close(self._fd)
            self._fd = None


def read_rows(path: Path) -> Iterator[Row]:
    """Yield a file's rows, passing over a line that a crash left torn."""
    caches.revalidate(path)
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError):
                yield _ROW.decode(line)


def last_row(path: Path) -> Row | None:
    """Return a file's last whole row, at a cost that doesn't grow with the file."""
    caches.revalidate(path)
    with suppress(FileNotFoundError, msgspec.DecodeError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for window in (1 << 13, 1 << 22):  # The second is more than twice the largest row.
            file.seek(max(0, size - window))
            lines = file.read().split(b"\n")[0 if size <= window else 1 : -1]
            if lines:
                return _ROW.decode(lines[-1])
    return None


def last_row_with(path: Path, metric: str, last: Row, first_attempt: int) -> Row | None:
    """Search from the end for the last report up to `last` that has a number for this metric."""
    key = msgspec.json.encode(metric.rpartition("/")[2])[1:] + b":"
    with (
        suppress(FileNotFoundError, ValueError),  # An empty file can't be mapped.
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        start = data.rfind(b"\n") + 1
        while (at := data.rfind(key, 0, start)) >= 0:
            start = data.rfind(b"\n", 0, at) + 1
            with suppress(msgspec.DecodeError):
                row = _ROW.decode(data[start : data.find(b"\n", at)])
                if row.attempt < first_attempt:
                    break
                counts = row.attempt <= last.attempt and row.report <= last.report
                if counts and number(row.metrics, metric) is not None:
                    return row
    return None
