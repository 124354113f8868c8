"""How far a callback has been told, kept on disk so that the next controller can tell the rest."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from runward._controller.callbacks.reports import Place
from runward._core.history import Histories, fold
from runward._model.data import Data
from runward._model.records import Entry
from runward._store import files
from runward._store.journal.segments import read_segments

Position = tuple[int, int]
"""A segment's number, and a count of its entries."""

_ENTRY = msgspec.json.Decoder(Entry)


class Bookmark(Data, frozen=True):
    position: Position
    """The entries up to here have been told in full."""
    reports: dict[str, Place]
    """The last report that was told of each run that had not ended."""


def save(path: Path, bookmark: Bookmark) -> None:
    with suppress(OSError):  # The older bookmark stays, so some news would be told twice.
        files.replace(path, msgspec.json.encode(bookmark))


def load(path: Path) -> Bookmark | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Bookmark)
    except (OSError, msgspec.DecodeError):
        return None


def split(
    journal: Path, at: Position, segment: int
) -> tuple[Histories, list[tuple[Position, Entry]]]:
    """The histories as they were `at` a position, and the entries from there to `segment`."""
    lines = list(_lines(journal, segment))
    later = [(position, _ENTRY.decode(line)) for position, line in lines if position > at]
    histories: Histories = {}
    for position, line in lines if later else ():
        if position <= at:
            fold(histories, _ENTRY.decode(line))
    return histories, later


def _lines(journal: Path, before: int) -> Iterator[tuple[Position, bytes]]:
    segments, _ = read_segments(journal, before)  # Its header says where the one before it ends.
    for number, data in enumerate(segments[:-1], 1):
        for count, line in enumerate(data.split(b"\n")[1:-1], 1):
            yield (number, count), line
