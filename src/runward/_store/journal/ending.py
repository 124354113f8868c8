"""Reading how a run ended from the two ends of its journal.

With a full fold, `runward ls` takes five times as long: 6 s for 10,000 runs, and not 1.2 s.
"""

import msgspec

from runward._model.data import Data
from runward._model.exit_codes import Outcome
from runward._model.records import ROOT, AttemptEnded, Concluded, Entry, Moved, Opened
from runward._model.reports import Row
from runward._model.spec import Spec
from runward._model.states import TERMINAL, State
from runward._store.journal.segments import Stamp, read_segments

_ENTRY = msgspec.json.Decoder(Entry)
_LINES = msgspec.json.Decoder(msgspec.Raw)


class Ending(Data, frozen=True):
    """What the first and last few records say of a run that has ended."""

    spec: Spec
    """That of its last start."""
    created_at: float
    ended_at: float
    state: State
    outcome: Outcome
    last: Row | None


def read_ending(folder: str, as_of: Stamp) -> Ending | None:
    """The records in between are only checked to be JSON.

    None if the run goes on, or if a record is amiss. `read_journal` then says which.
    """
    segments, _ = read_segments(folder, count=as_of[-1][0])
    try:
        by_segment = [_LINES.decode_lines(each.data)[1:] for each in segments]
        lines = [line for each in by_segment for line in each]
        first, final = _ENTRY.decode(lines[0]), _ENTRY.decode(lines.pop())
        opened, moved = first.record, final.record
        if not (isinstance(opened, Opened) and isinstance(moved, Moved)):
            return None
        if final.run != ROOT or moved.state not in TERMINAL:
            return None
        outcome, last = _look_back(lines, for_report=opened.spec.kind == "train")
        later = (_ENTRY.decode(each[0]) for each in by_segment[:0:-1] if each)
        starts = (x.record for x in later if x.run == ROOT and isinstance(x.record, Opened))
        opened = next(starts, opened)
    except (msgspec.DecodeError, ValueError, LookupError):
        return None
    return (
        Ending(opened.spec, first.time, final.time, moved.state, outcome, last) if outcome else None
    )


def _look_back(lines: list[msgspec.Raw], *, for_report: bool) -> tuple[Outcome | None, Row | None]:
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
