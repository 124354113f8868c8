"""Following a file of JSON lines that another process appends to."""

from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

CHUNK_BYTES = 64 * 1024


class Tail(Generic[T]):
    """Holds one chunk and no open file, however far behind it is."""

    def __init__(self, path: Path, of: type[T], offset: int = 0) -> None:
        self._path, self._offset = path, offset
        self._decode = msgspec.json.Decoder(of).decode
        self._items: deque[T] = deque()

    def peek(self) -> T | None:
        """The next item, or None if it is yet to be written."""
        while not self._items and (lines := self._read()):
            for line in lines:
                with suppress(msgspec.DecodeError):  # A crash left it torn.
                    self._items.append(self._decode(line))
        return self._items[0] if self._items else None

    def pop(self) -> T:
        return self._items.popleft()

    def _read(self) -> list[bytes]:
        """A file that is missing, or out of reach for now, is tried again at the next call."""
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.readlines(CHUNK_BYTES)
            if lines and not lines[-1].endswith(b"\n"):
                lines.pop()
            self._offset += sum(map(len, lines))
            return lines
        return []
