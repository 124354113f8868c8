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

from runward import __version__
from runward._core.history import Histories, fold
from runward._model.data import Data
from runward._model.errors import JournalError
from runward._model.exit_codes import ExitCode
from runward._model.records import ROOT, AttemptEnded, Concluded, Entry, Moved, Opened
from runward._model.reports import Row
from runward._model.spec import Spec, TrainSpec
from runward._model.states import TERMINAL, State
from runward._store.files import names_in
from runward._store.holder import Holder

FORMAT = 1
_SEGMENT = re.compile(r"\d{6}\.jsonl")
_ENTRY = msgspec.json.Decoder(Entry)
_LINES = msgspec.json.Decoder(msgspec.Raw)
_UNREADABLE = (msgspec.DecodeError, ValueError)  # In older msgspec, the one is not the other.

Stamp = tuple[tuple[int, int, int], ...]
"""Each segment's number, size and time."""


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


class Ending(Data, frozen=True):
    """What the first and last few records say of a run that has ended."""

    spec: Spec
    created_at: float
    ended_at: float
    state: State
    exit_code: ExitCode
    last: Row | None


def segment_path(folder: Path, number: int) -> Path:
    return Path(_segment_file(folder, number))


def _segment_file(folder: Path | str, number: int) -> str:
    """As text, since building `Path`s would be a third of the cost of listing a run."""
    return f"{folder}/{number:06d}.jsonl"


def summary_path(folder: Path) -> Path:
    return folder / "summary.json"


def read_journal(folder: Path) -> Journal:
    segments, holder = read_segments(folder, count=max(_numbers(folder), default=0))
    whole = memoryview(b"".join(segments))
    histories, skip = _read_summary(folder, whole)
    for _ in _folding(folder, segments, histories, skip):
        pass
    end = len(segments[-1]) if segments else 0
    return Journal(histories, len(segments), holder, end, len(whole), zlib.crc32(whole))


def read_on(folder: Path, earlier: Journal) -> tuple[Journal, Iterator[Entry]]:
    """The journal now, and the entries that `earlier` unsupported.

    The new journal takes over the earlier one's histories, which catch up as each entry is drawn.
    If it doesn't begin as the earlier one did, they start afresh.
    """
    segments, holder = read_segments(folder, count=max(_numbers(folder), default=1))
    whole = memoryview(b"".join(segments))
    if zlib.crc32(whole[: earlier.length]) != earlier.checksum:
        earlier = Journal({})
    histories, end = earlier.histories, len(segments[-1])
    journal = Journal(histories, len(segments), holder, end, len(whole), zlib.crc32(whole))
    return journal, _folding(folder, segments, histories, earlier.length)


def _folding(
    folder: Path, segments: list[bytes], histories: Histories, skip: int
) -> Iterator[Entry]:
    """Fold in each entry beyond the first `skip` bytes, and then yield it."""
    for number, data in enumerate(segments, 1):
        start = max(skip, data.index(b"\n") + 1)
        skip -= len(data)
        for offset, line in enumerate(data[start:].split(b"\n")[:-1], 1):
            try:
                fold(histories, entry := _ENTRY.decode(line))
            except (*_UNREADABLE, LookupError) as error:
                missing = isinstance(error, LookupError)
                why = "an earlier record is missing" if missing else str(error)
                at = data.count(b"\n", 0, start) + offset
                raise _damaged(segment_path(folder, number), at, why) from None
            yield entry
    if segments and ROOT not in histories:
        raise _damaged(segment_path(folder, 1), 2, "the run's first record is missing")


def stamp(folder: str) -> Stamp:
    """Differs whenever the journal does, and reads no file. Empty if there is none to be seen."""
    try:
        found = {number: os.stat(_segment_file(folder, number)) for number in _numbers(folder)}
    except OSError:
        return ()
    return tuple((number, file.st_size, file.st_mtime_ns) for number, file in found.items())


def read_ending(folder: str, as_of: Stamp) -> Ending | None:
    """A shortcut for lists of runs, which only checks that the records in between are JSON.

    None if the run goes on, or if a record is amiss. `read_journal` then says which.
    """
    segments, _ = read_segments(folder, count=as_of[-1][0])
    try:
        lines = [line for data in segments for line in _LINES.decode_lines(data)[1:]]
        first, final = _ENTRY.decode(lines[0]), _ENTRY.decode(lines.pop())
        opened, moved = first.record, final.record
        if not (isinstance(opened, Opened) and isinstance(moved, Moved)):
            return None
        if final.run != ROOT or moved.state not in TERMINAL:
            return None
        code, last = _look_back(lines, for_report=isinstance(opened.spec, TrainSpec))
    except (*_UNREADABLE, LookupError):
        return None
    return Ending(opened.spec, first.time, final.time, moved.state, code, last) if code else None


def _look_back(lines: list[msgspec.Raw], *, for_report: bool) -> tuple[ExitCode | None, Row | None]:
    """The run's outcome and last report, decoding no further back than they lie."""
    outcome, last = None, None
    for entry in map(_ENTRY.decode, reversed(lines)):
        record = entry.record if entry.run == ROOT else None
        if isinstance(record, Concluded):
            outcome = outcome or record.outcome
        elif isinstance(record, AttemptEnded) and for_report:
            last, for_report = record.last, record.last is None
        elif isinstance(record, Opened):
            outcome, for_report = outcome or record.outcome, for_report and not record.from_scratch
        if outcome and not for_report:
            break
    return outcome, last


def has_grown(folder: Path, journal: Journal) -> bool:
    """Whether a whole line or a segment has been added since it was read."""
    with segment_path(folder, journal.segments).open("rb") as file:
        file.seek(journal.end)
        return b"\n" in file.read() or segment_path(folder, journal.segments + 1).exists()


def _numbers(folder: Path | str) -> list[int]:
    return [int(name[:6]) for name in names_in(folder) if _SEGMENT.fullmatch(name)]


def read_segments(folder: Path | str, count: int) -> tuple[list[bytes], Holder | None]:
    """The lines that count of each segment, and who made the last."""
    segments: list[bytes] = []
    header = None
    for number in range(1, count + 1):
        path = _segment_file(folder, number)
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.read()
        except FileNotFoundError:
            raise _damaged(path, 1, "the file is missing") from None
        header = _read_header(path, data)
        if segments:
            before = segments[-1][: header.previous_end]
            if len(before) != header.previous_end or not before.endswith(b"\n"):
                line = before.count(b"\n") + 1
                raise _damaged(_segment_file(folder, number - 1), line, "its length has changed")
            segments[-1] = before
        segments.append(data[: data.rindex(b"\n") + 1])
    return segments, header.holder if header else None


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


def _read_summary(folder: Path, whole: memoryview) -> tuple[Histories, int]:
    with suppress(OSError, *_UNREADABLE):
        summary = msgspec.json.decode(summary_path(folder).read_bytes(), type=Summary)
        covered = whole[: summary.length]
        claimed = (summary.version, summary.length, summary.checksum)
        if claimed == (__version__, len(covered), zlib.crc32(covered)):
            return summary.histories, summary.length
    return {}, 0


def _damaged(path: Path | str, line: int, why: str) -> JournalError:
    return JournalError(f"{path}, line {line}, is damaged ({why}). It was left as it is.")
