"""Reading a journal: a chain of segments, one for each controller that has held the run.

A segment's first line says where the one before ends, so whatever a stalled controller appends
after losing the run is ignored. Readers never write, and never repair.
"""

import re
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from runward import __version__
from runward._core.data import Data
from runward._core.errors import JournalError
from runward._core.history import Histories, fold
from runward._core.records import ROOT, Entry
from runward._store.files import names_in
from runward._store.holder import Holder

FORMAT = 1
_SEGMENT = re.compile(r"\d{6}\.jsonl")
_ENTRY = msgspec.json.Decoder(Entry)


class Versioned(Data, frozen=True):
    format: int


class Header(Versioned, frozen=True):
    holder: Holder
    previous_end: int


class Summary(Data, frozen=True):
    """The fold of a journal's first `length` bytes. It only saves time, and can be deleted."""

    version: str
    length: int
    checksum: int
    histories: Histories


class Journal(Data, frozen=True):
    """A journal as it was when it was read."""

    histories: Histories
    segments: int = 0
    holder: Holder | None = None
    end: int = 0
    """Where the last whole line of the last segment ends."""
    length: int = 0
    checksum: int = 0


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.jsonl"


def summary_path(folder: Path) -> Path:
    return folder / "summary.json"


def read_journal(folder: Path) -> Journal:
    segments, holder = _read_segments(folder)
    whole = memoryview(b"".join(segments))
    histories, skip = _read_summary(folder, whole)
    for number, data in enumerate(segments, 1):
        start = max(skip, data.index(b"\n") + 1)
        skip -= len(data)
        for offset, line in enumerate(data[start:].split(b"\n")[:-1], 1):
            try:
                fold(histories, _ENTRY.decode(line))
            except (ValueError, LookupError) as error:
                why = (
                    str(error) if isinstance(error, ValueError) else "an earlier record is missing"
                )
                at = data.count(b"\n", 0, start) + offset
                raise _damaged(segment_path(folder, number), at, why) from None
    if segments and ROOT not in histories:
        raise _damaged(segment_path(folder, 1), 2, "the run's first record is missing")
    end = len(segments[-1]) if segments else 0
    return Journal(histories, len(segments), holder, end, len(whole), zlib.crc32(whole))


def has_grown(folder: Path, journal: Journal) -> bool:
    """Whether a whole line or a segment has been added since it was read."""
    with segment_path(folder, journal.segments).open("rb") as file:
        file.seek(journal.end)
        return b"\n" in file.read() or segment_path(folder, journal.segments + 1).exists()


def _read_segments(folder: Path) -> tuple[list[bytes], Holder | None]:
    """The lines that count of each segment, and who made the last."""
    numbers = [int(name[:6]) for name in names_in(folder) if _SEGMENT.fullmatch(name)]
    segments: list[bytes] = []
    header = None
    for number in range(1, max(numbers, default=0) + 1):
        path = segment_path(folder, number)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise _damaged(path, 1, "the file is missing") from None
        header = _read_header(path, data)
        if segments:
            before = segments[-1][: header.previous_end]
            if len(before) != header.previous_end or not before.endswith(b"\n"):
                line = before.count(b"\n") + 1
                raise _damaged(segment_path(folder, number - 1), line, "its length has changed")
            segments[-1] = before
        segments.append(data[: data.rindex(b"\n") + 1])
    return segments, header.holder if header else None


def _read_header(path: Path, data: bytes) -> Header:
    try:
        line = data[: data.index(b"\n")]
        version = msgspec.json.decode(line, type=Versioned).format
        if version > FORMAT:
            raise JournalError(
                f"{path} was written by a newer runward, in format {version}. "
                f"This one ({__version__}) reads up to format {FORMAT}: upgrade it."
            )
        return msgspec.json.decode(line, type=Header)
    except ValueError as error:
        raise _damaged(path, 1, f"the header can't be read: {error}") from None


def _read_summary(folder: Path, whole: memoryview) -> tuple[Histories, int]:
    with suppress(OSError, ValueError):
        summary = msgspec.json.decode(summary_path(folder).read_bytes(), type=Summary)
        covered = whole[: summary.length]
        stamp = (summary.version, summary.length, summary.checksum)
        if stamp == (__version__, len(covered), zlib.crc32(covered)):
            return summary.histories, summary.length
    return {}, 0


def _damaged(path: Path, line: int, why: str) -> JournalError:
    return JournalError(f"{path}, line {line}, is damaged ({why}). It was left as it is.")
