"""Following a file that another process appends to.

The file is opened anew for every read, because that is when NFS shows changes, and so that
following thousands of files holds no descriptors.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Generic, Self, TypeVar

import msgspec

from runward._store import caches

T = TypeVar("T")

CHUNK_BYTES = 64 * 1024


class FileFollower:
    """A position in a growing file. A file that doesn't exist yet reads as empty."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset
        self.modified_at = 0.0
        """The file's time stamp at the last read, by the file server's clock."""

    @classmethod
    def near_end(cls, path: Path, size: int) -> Self:
        """Start `size` bytes before the end of a file that exists, which may be in mid-line."""
        return cls(path, max(0, path.stat().st_size - size))

    def read_chunks(self, size: int = 1 << 20) -> Iterator[bytes]:
        """Yield the bytes that are new, up to the file's present end."""
        with suppress(FileNotFoundError), self._open() as file:
            while chunk := file.read(size):
                self.offset += len(chunk)
                yield chunk

    def read_lines(self, size: int = -1, *, stop_at_zeros: bool = False) -> list[bytes]:
        """Return about `size` bytes of new lines. An unfinished line is left for a later call.

        NFS may show an appended block as zeros before its data has come. With `stop_at_zeros`,
        such a line counts as unfinished.
        """
        lines = []
        with suppress(FileNotFoundError), self._open() as file:
            for line in file.readlines(size):
                if not line.endswith(b"\n") or (stop_at_zeros and b"\0" in line):
                    break
                lines.append(line)
        self.offset += sum(map(len, lines))
        return lines

    def _open(self) -> BinaryIO:
        caches.revalidate(self.path)
        file = self.path.open("rb")
        self.modified_at = os.fstat(file.fileno()).st_mtime
        file.seek(self.offset)
        return file


class RecordFollower(Generic[T]):
    """A queue of the records in a growing file of JSON lines. It holds one chunk at a time."""

    def __init__(self, path: Path, of: type[T], offset: int = 0) -> None:
        self._file = FileFollower(path, offset)
        self._decode = msgspec.json.Decoder(of).decode
        self._records: deque[T] = deque()

    def peek(self) -> T | None:
        """Return the next record, or None if it is yet to be written."""
        with suppress(OSError):  # A file that is out of reach is tried again at the next call.
            while not self._records and (lines := self._file.read_lines(CHUNK_BYTES)):
                for line in lines:
                    with suppress(msgspec.DecodeError):  # A crash left the line torn.
                        self._records.append(self._decode(line))
        return self._records[0] if self._records else None

    def pop(self) -> T:
        return self._records.popleft()
