"""A journal's entries as they were written, for readers that need more than their fold."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from runward._model.records import Entry
from runward._store.journal.segments import read_segments
from runward._store.snapshot import Snapshot


def entries_of(snapshot: Snapshot, *, all_attempts: bool = False) -> Iterator[Entry]:
    """The run's own entries up to the snapshot, and each controller's last, whosever it is.

    With `all_attempts`, also those of any run about the start, failure or end of an attempt.
    """
    journal, run = snapshot.journal, snapshot.folder.run
    segments, _ = read_segments(snapshot.folder.journal, journal.segments)
    segments[-1] = replace(segments[-1], data=segments[-1].data[: journal.end])
    name = msgspec.json.encode(run)  # Looking for it saves decoding the rest of a large sweep.
    for segment in segments:
        lines = segment.lines
        for line in lines[:-1]:
            if all_attempts and b'"Attempt' in line:
                yield segment.decode(line)
            elif name in line and (entry := segment.decode(line)).run == run:
                yield entry
        yield from map(segment.decode, lines[-1:])
