"""A run's reports, joined from its ranks' metrics files.

A row doesn't say whether its report carries a checkpoint, and the journal says so only once that
is committed. In between, the checkpoint shows in the run's folder: as staged files, then as a
draft, then as a manifest. A report that has such a trace is held back, with all that follow it.
"""

import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

import msgspec

from runward._controller.callbacks.tail import Tail
from runward._core.checkpoints import Manifest
from runward._core.history import History
from runward._core.metrics import Row
from runward._store.files import names_in
from runward._store.folder import Folder

Place = tuple[int, int]
"""An attempt's number and a report's. They only grow along a metrics file."""

LOOKAHEAD = 64
DRAFT_LAG_S = 0.2
"""Files that are left outside the run have no trace but the draft, which follows their row."""

_STAGED = re.compile(r"(\d+)-(\d+)")


def place_of(row: Row) -> Place:
    return row.attempt, row.report


class Reports:
    """Those after `start` that every rank has made. Each is a list of rows, by rank."""

    def __init__(self, folder: Folder, workers: int, start: Place) -> None:
        self._folder, self._joined_to = folder, start
        self._tails = [Tail(folder.metrics(rank), Row) for rank in range(workers)]
        self._ahead: deque[list[Row]] = deque()

    def through(self, last: Place) -> Iterator[list[Row]]:
        while (self._ahead or self._join()) and place_of(self._ahead[0][0]) <= last:
            yield self._ahead.popleft()

    def clear_to(self, history: History) -> Place | None:
        """How far they may be told, once the journal has been read to its end after this call."""
        while len(self._ahead) < LOOKAHEAD and self._join():
            pass
        if not self._ahead:
            return None
        now, attempt = time.time(), history.attempts[-1].number
        try:
            awaited = set(self._traces(history))
        except OSError:  # Most likely a draft has just become a manifest.
            return None

        def is_clear(rows: list[Row]) -> bool:
            is_fresh = any(abs(now - row.time) < DRAFT_LAG_S for row in rows)
            return rows[0].attempt == attempt and not is_fresh and place_of(rows[0]) not in awaited

        return max((place_of(rows[0]) for rows in takewhile(is_clear, self._ahead)), default=None)

    def _join(self) -> bool:
        """Read one more report, if there is one. Those that only some ranks made are skipped."""
        attempt, report = self._joined_to
        wanted, rank = (attempt, report + 1), 0
        while rank < len(self._tails):
            if (row := self._tails[rank].peek()) is None:
                return False
            if place_of(row) < wanted:
                self._tails[rank].pop()
            elif place_of(row) > wanted:
                wanted, rank = place_of(row), 0
            else:
                rank += 1
        self._ahead.append([tail.pop() for tail in self._tails])
        self._joined_to = wanted
        return True

    def _traces(self, history: History) -> Iterator[Place]:
        """In the order in which a checkpoint moves, so that none slips between two looks."""
        for name in names_in(self._folder.staging):
            if staged := _STAGED.match(name):
                yield int(staged[1]), int(staged[2])
        known = {f"{kept.manifest.name}.json" for kept in history.checkpoints.values()}
        for name in names_in(self._folder.manifests):
            if name.endswith((".draft", ".json")) and name not in known:
                data = (self._folder.manifests / name).read_bytes()
                with suppress(msgspec.DecodeError):  # A pin has a draft too.
                    yield place_of(msgspec.json.decode(data, type=Manifest).row)
