"""Reading a journal: a chain of segments, one for each controller that has held the run.

A segment's first line says where the one before ends, so whatever a stalled controller appends
after losing the run is ignored. Readers never write, and never repair.
"""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runward import __version__
from runward._core.history import History
from runward._core.tree import RunTree
from runward._model.data import Data
from runward._model.errors import JournalError
from runward._model.records import ROOT, Entry
from runward._store import caches
from runward._store.files import names_in
from runward._store.format_1.journal import old_entry
from runward._store.holder import Holder

FORMAT = 2
_SEGMENT = re.compile(r"\d{6}\.jsonl")
_TIME = re.compile(rb'^\{"run":"[^"]*","time":(\d+)\.', re.MULTILINE)
_UNFLUSHED_S = 10.0
_ENTRY = msgspec.json.Decoder(Entry)
_UNREADABLE = (msgspec.DecodeError, ValueError)  # In older msgspec, the one is not the other.

Stamp = tuple[tuple[int, int, int], ...]
"""Each segment's number, size and time. It differs whenever the journal does."""


class Versioned(Data, frozen=True):
    format: int


class Header(Versioned, frozen=True):
    holder: Holder
    previous_end: int


class Segment(Data, frozen=True):
    """The bytes of one segment that count: its header, and whole lines."""

    format: int
    data: bytes

    @property
    def lines(self) -> list[bytes]:
        return self.data.split(b"\n")[1:-1]

    def decode(self, line: bytes) -> Entry:
        return _ENTRY.decode(line) if self.format == FORMAT else old_entry(line)


class Summary(Data, frozen=True):
    """The fold of a journal's first `length` bytes. It only saves time, and can be deleted."""

    version: str
    length: int
    checksum: int
    histories: dict[str, History]


class Journal(Data, frozen=True):
    """A journal as it was when it was read."""

    tree: RunTree
    segments: int = 0
    holder: Holder | None = None
    end: int = 0
    """Where the last whole line of the last segment ends."""
    length: int = 0
    checksum: int = 0


def segment_path(folder: Path, number: int) -> Path:
    return Path(_segment_file(folder, number))


def _segment_file(folder: Path | str, number: int) -> str:
    """As text, since building `Path`s would be a third of the cost of listing a run."""
    return f"{folder}/{number:06d}.jsonl"


def summary_path(folder: Path) -> Path:
    return folder / "summary.json"


def read_journal(folder: Path) -> Journal:
    segments, holder = read_segments(folder, count=max(_numbers(folder), default=0))
    whole = memoryview(b"".join(segment.data for segment in segments))
    tree, skip = _read_summary(folder, whole)
    for _ in _folding(folder, segments, tree, skip):
        pass
    end = len(segments[-1].data) if segments else 0
    return Journal(tree, len(segments), holder, end, len(whole), zlib.crc32(whole))


def read_on(folder: Path, earlier: Journal) -> tuple[Journal, Iterator[Entry]]:
    """The journal now, and the entries that `earlier` lacks.

    The new journal takes over the earlier one's histories, which catch up as each entry is drawn.
    If it doesn't begin as the earlier one did, they start afresh.
    """
    segments, holder = read_segments(folder, count=max(_numbers(folder), default=1))
    whole = memoryview(b"".join(segment.data for segment in segments))
    if zlib.crc32(whole[: earlier.length]) != earlier.checksum:
        earlier = Journal(RunTree())
    tree, end = earlier.tree, len(segments[-1].data)
    journal = Journal(tree, len(segments), holder, end, len(whole), zlib.crc32(whole))
    return journal, _folding(folder, segments, tree, earlier.length)


def _folding(folder: Path, segments: list[Segment], tree: RunTree, skip: int) -> Iterator[Entry]:
    """Fold in each entry beyond the first `skip` bytes, and then yield it."""
    for number, segment in enumerate(segments, 1):
        data = segment.data
        start = max(skip, data.index(b"\n") + 1)
        skip -= len(data)
        for offset, line in enumerate(data[start:].split(b"\n")[:-1], 1):
            try:
                tree.apply(entry := segment.decode(line))
            except (*_UNREADABLE, LookupError) as error:
                missing = isinstance(error, LookupError)
                why = "an earlier record is missing" if missing else str(error)
                at = data.count(b"\n", 0, start) + offset
                raise _damaged(segment_path(folder, number), at, why) from None
            yield entry
    if segments and ROOT not in tree:
        raise _damaged(segment_path(folder, 1), 2, "the run's first record is missing")


def stamp(folder: str) -> Stamp:
    """Differs whenever the journal does, and reads no file. Empty if there is none to be seen."""
    try:
        found = {number: os.stat(_segment_file(folder, number)) for number in _numbers(folder)}
    except OSError:
        return ()
    return tuple((number, file.st_size, file.st_mtime_ns) for number, file in found.items())


def has_grown(folder: Path, journal: Journal) -> bool:
    """Whether a whole line or a segment has been added since it was read."""
    caches.revalidate(last := segment_path(folder, journal.segments))
    with last.open("rb") as file:
        file.seek(journal.end)
        return b"\n" in _before_hole(file.read(), journal.end) or caches.exists(
            segment_path(folder, journal.segments + 1)
        )


def is_replaced(folder: Path, journal: Journal) -> bool:
    """Whether another run has the name now, as after `fresh`."""
    try:
        with segment_path(folder, journal.segments).open("rb") as file:
            return bool(journal.holder and journal.holder.token.encode() not in file.readline())
    except FileNotFoundError:
        return True


def _before_hole(data: bytes, offset: int = 0) -> bytes:
    """An unflushed write may be lost, and read as zeros, though later ones are kept.

    Such a hole ends where a write or a sector does, and only the last moments' records follow it.
    Nothing that was acted on lies beyond it, since a flush would have filled it. Other zeros are
    damage, and stay to be reported. `offset` is where in its file `data` begins.
    """
    before, zero, rest = data.partition(b"\0")
    if not zero:
        return data
    after = rest.lstrip(b"\0")
    is_in_place = (
        b'{"run"'.startswith(after[:6].rstrip(b"\0"))
        or (offset + len(data) - len(after)) % 512 == 0
    )
    times = [float(time) for time in _TIME.findall(after)] or [0.0]
    return before if is_in_place and max(times) - min(times) < _UNFLUSHED_S else data


def _numbers(folder: Path | str) -> list[int]:
    return [int(name[:6]) for name in names_in(folder) if _SEGMENT.fullmatch(name)]


def read_segments(folder: Path | str, count: int) -> tuple[list[Segment], Holder | None]:
    """The lines that count of each segment, and who made the last."""
    segments: list[Segment] = []
    header = None
    for number in range(1, count + 1):
        caches.revalidate(path := _segment_file(folder, number))
        try:
            with open(path, "rb", buffering=0) as file:
                data = _before_hole(file.read())
        except FileNotFoundError:
            raise _damaged(path, 1, "the file is missing") from None
        header = _read_header(path, data)
        if segments:
            before = segments[-1].data[: header.previous_end]
            if len(before) != header.previous_end or not before.endswith(b"\n"):
                line = before.count(b"\n") + 1
                raise _damaged(_segment_file(folder, number - 1), line, "its length has changed")
            segments[-1] = replace(segments[-1], data=before)
        segments.append(Segment(header.format, data[: data.rindex(b"\n") + 1]))
    return segments, header.holder if header else None


def holders(folder: Path) -> Iterator[Holder]:
    """Those that have held the run, the last first."""
    caches.revalidate(segment_path(folder, 0))
    for number in reversed(_numbers(folder)):
        with open(path := _segment_file(folder, number), "rb") as file:
            yield _read_header(path, file.readline()).holder


def first_holder(folder: Path) -> Holder:
    with open(path := _segment_file(folder, 1), "rb") as file:
        return _read_header(path, file.readline()).holder


def last_holder(folder: Path) -> Holder | None:
    return next(holders(folder), None)


def journal_before(folder: Path, segment: int) -> Journal:
    """The journal as the controller of this segment found it."""
    segments, tree = read_segments(folder, segment)[0][:-1], RunTree()
    for _ in _folding(folder, segments, tree, 0):
        pass
    whole = b"".join(each.data for each in segments)
    return Journal(tree, len(segments), length=len(whole), checksum=zlib.crc32(whole))


def _read_header(path: str, data: bytes) -> Header:
    try:
        line = data[: data.index(b"\n")]
        version = msgspec.json.decode(line, type=Versioned).format
        if version > FORMAT:
            raise JournalError(
                f"{path} was written by a newer runward, in format {version}. "
                f"This one ({__version__}) reads up to format {FORMAT}: upgrade it."
            )
        return msgspec.json.decode(line, type=Header)
    except _UNREADABLE as error:
        raise _damaged(path, 1, f"the header can't be read: {error}") from None


def _read_summary(folder: Path, whole: memoryview) -> tuple[RunTree, int]:
    with suppress(OSError, *_UNREADABLE):
        summary = msgspec.json.decode(summary_path(folder).read_bytes(), type=Summary)
        covered = whole[: summary.length]
        claimed = (summary.version, summary.length, summary.checksum)
        if claimed == (__version__, len(covered), zlib.crc32(covered)):
            return RunTree(summary.histories), summary.length
    return RunTree(), 0


def _damaged(path: Path | str, line: int, why: str) -> JournalError:
    return JournalError(f"{path}, line {line}, is damaged ({why}). It was left as it is.")
