"""All the runs in a storage folder, a line's worth of each.

Most runs have ended. Those are listed from the two ends of their journals, and read again only if
the journal changes. The rest are read in full, and asked each time whether their controller lives.
"""

import threading
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from runward._batch.successor import with_successor
from runward._model.data import Data
from runward._model.errors import RunwardError
from runward._model.exit_codes import ExitCode
from runward._model.reports import Row
from runward._model.spec import tags_of
from runward._present.reasons import exit_code_of
from runward._present.views import view_of
from runward._store.files import names_in
from runward._store.folder import Folder
from runward._store.journal.ending import Ending, read_ending
from runward._store.journal.segments import Stamp, stamp
from runward._store.snapshot import Snapshot

UNREADABLE = "UNREADABLE"
"""What lists show for the status of a run whose journal is damaged, or too new."""

_ENDED_SNAPSHOTS = 64


class Listing(Data, frozen=True):
    """An unreadable run has only a name, and the cause in its `detail`."""

    name: str
    status: str
    detail: str
    kind: str = ""
    created_at: float = 0.0
    updated_at: float = 0.0
    attended: bool = False
    exit_code: ExitCode | None = None
    last: Row | None = None
    """Rank 0's last report."""
    tags: tuple[str, ...] = ()

    @property
    def is_readable(self) -> bool:
        return self.status != UNREADABLE


class _Seen(NamedTuple):
    listing: Listing
    stamp: Stamp = ()
    snapshot: Snapshot | None = None
    """Kept only for a run that hasn't ended."""


class Catalog:
    """Lists a folder of runs, and remembers them so that later looks cost little. Thread-safe."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._seen: dict[str, _Seen] = {}
        self._looking = threading.Lock()

    def folder(self, name: str) -> Folder:
        return Folder(self.home / name)

    def listings(self) -> list[Listing]:
        """The runs as they are now, oldest first."""
        with self._looking:
            self._seen = {name: seen for name in names_in(self.home) if (seen := self._look(name))}
            listings = [seen.listing for seen in self._seen.values()]
        return sorted(listings, key=lambda listing: listing.created_at)

    def snapshot(self, name: str) -> Snapshot:
        """The whole of a run, no older than its last listing. Raises as `Snapshot.read` does."""
        seen = self._seen.get(name)
        if seen is None or not seen.listing.is_readable:
            return Snapshot.read(self.folder(name))
        return seen.snapshot or _ended_snapshot(self.home / name, seen.stamp)

    def may_list(self, name: str) -> bool:
        """Asked before anything in that folder is read."""
        return True

    def _look(self, name: str) -> _Seen | None:
        journal, seen = f"{self.home}/{name}/journal", self._seen.get(name)
        try:
            # Stamped before it is read, so that a change in between is noticed the next time.
            if not (self.may_list(name) and (now := stamp(journal))):
                return None
            if seen and seen.stamp == now:
                if seen.snapshot is None:
                    return seen
                snapshot = seen.snapshot.refreshed()
            elif ending := read_ending(journal, now):
                return _Seen(_ended(name, ending), now)
            else:
                snapshot = Snapshot.read(self.folder(name))
            snapshot = with_successor(snapshot)
            return _Seen(listing_of(snapshot), now, snapshot)
        except (RunwardError, OSError) as error:
            return _Seen(Listing(name, UNREADABLE, str(error)))


def listing_of(snapshot: Snapshot) -> Listing:
    return Listing(
        snapshot.folder.name,
        snapshot.status,
        view_of(snapshot).detail(),
        snapshot.kind,
        snapshot.run.created_at,
        snapshot.run.updated_at,
        snapshot.attended,
        exit_code_of(snapshot.run.final_outcome),
        snapshot.last,
        snapshot.settings.tags,
    )


def _ended(name: str, ending: Ending) -> Listing:
    code, times = exit_code_of(ending.outcome), (ending.created_at, ending.ended_at)
    assert code is not None
    state, spec = ending.state.value, ending.spec
    return Listing(
        name, state, code.message, spec.kind, *times, False, code, ending.last, tags_of(spec)
    )


@lru_cache(_ENDED_SNAPSHOTS)
def _ended_snapshot(path: Path, _: Stamp) -> Snapshot:
    return Snapshot.read(Folder(path))
