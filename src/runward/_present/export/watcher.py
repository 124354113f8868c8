"""A run's state lines, as they change.

The journal is replayed a record at a time, so a status is told even if it came and went between
two looks.
"""

from collections.abc import Generator, Iterator

from runward._batch.successor import with_successor
from runward._core.tree import RunTree
from runward._model.records import ROOT, AttemptEnded, Entry, JobChanged, Moved, Opened, Role
from runward._present.export.lines import Line, state_lines, subject
from runward._store.folder import Folder
from runward._store.journal.lease import is_held
from runward._store.journal.segments import Journal, Stamp, has_grown, read_journal, read_on, stamp
from runward._store.snapshot import Snapshot


class Watcher:
    """Watches a run, and a sweep's trials with it."""

    def __init__(self, folder: Folder, *, from_birth: bool = False) -> None:
        """By default, the first look tells only how things stand by then."""
        self.folder, self.goes_on = folder, False
        self._journal = Journal(RunTree()) if from_birth else None
        self._stamp: Stamp = ()
        self._is_astir = False
        """Its lines may change while its journal doesn't."""
        self._told: dict[tuple[object, ...], int] = {}

    def look(self) -> Iterator[Line]:
        """The lines that differ from those given before. A damaged journal raises only once."""
        before, self._stamp = self._stamp, stamp(str(self.folder.journal))
        if before == self._stamp and not self._is_astir:
            return
        # Should reading fail halfway, the next look starts afresh.
        earlier, self._journal = self._journal, None
        self.goes_on = self._is_astir = False
        if earlier is None:
            journal = read_journal(self.folder.journal)
        elif before == self._stamp:
            journal = earlier
        else:
            journal = yield from self._replay(earlier)
        # A controller that is gone now may have ended the run since the journal was read.
        held = is_held(self.folder, journal) or has_grown(self.folder.journal, journal)
        now = with_successor(Snapshot(self.folder, journal, held=held))
        yield from self._news(now)
        for name, trial in now.trials.items():
            if earlier is None or not trial.is_terminal:
                yield from self._news(now.of(name))
        self._journal, self.goes_on = journal, now.goes_on
        jobs = journal.tree.allocations.values()
        self._is_astir = now.goes_on or not all(job.is_terminal for job in jobs)

    def _replay(self, earlier: Journal) -> Generator[Line, None, Journal]:
        journal, entries = read_on(self.folder.journal, earlier)
        for entry in entries:
            for run in _changed_by(entry, journal.tree):
                is_owned = self.folder.run == ROOT and journal.tree[run].role in (None, Role.TRIAL)
                if is_owned or self.folder.run == run:
                    then = Snapshot(self.folder.of(run), journal, held=True)
                    # Between an attempt's end and the move that follows, the detail is nonsense.
                    yield from self._news(then, of_run=isinstance(entry.record, Opened | Moved))
        return journal

    def _news(self, snapshot: Snapshot, *, of_run: bool = True) -> Iterator[Line]:
        for line in state_lines(snapshot):
            if line["type"] == "run" and not of_run:
                continue
            about, digest = subject(line), _digest(line)
            if self._told.get(about) != digest:
                self._told[about] = digest
                yield line


def _changed_by(entry: Entry, tree: RunTree) -> Iterator[str]:
    """The runs whose lines can't wait for the end of the look. An attempt's line has its job."""
    if isinstance(entry.record, Opened | Moved | AttemptEnded):
        yield entry.run
    elif isinstance(entry.record, JobChanged) and tree[entry.run].role is Role.ALLOCATION:
        for name, run in tree.items():
            if any(attempt.allocation == entry.run for attempt in run.attempts):
                yield name


def _digest(line: Line) -> int:
    """The passing of time is no news. It moves the ledger, and a batch job's detail.

    Provenance is long, so it waits for the run's next change.
    """
    line = line | {"ledger": None, "provenance": None}
    return hash(repr(line | {"detail": ""} if line.get("polled_at") else line))
