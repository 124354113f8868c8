"""How far a callback has been told, kept on disk so that the next controller can tell the rest."""

from contextlib import suppress
from pathlib import Path

import msgspec

from runward._controller.callbacks.reports import Place
from runward._core.tree import RunTree
from runward._model.data import Data
from runward._model.records import Entry
from runward._store import files
from runward._store.journal.segments import read_segments

Position = tuple[int, int]
"""A segment's number, and a count of its entries."""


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
) -> tuple[RunTree, list[tuple[Position, Entry]]]:
    """The tree as it was `at` a position, and the entries from there to `segment`."""
    segments, _ = read_segments(journal, segment)  # Its header says where the one before it ends.
    lines = [
        ((number, count), each, line)
        for number, each in enumerate(segments[:-1], 1)
        for count, line in enumerate(each.lines, 1)
    ]
    later = [(place, each.decode(line)) for place, each, line in lines if place > at]
    tree = RunTree()
    for place, each, line in lines if later else ():
        if place <= at:
            tree.apply(each.decode(line))
    return tree, later
