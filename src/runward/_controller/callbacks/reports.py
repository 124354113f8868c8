"""A run's reports, joined from its ranks' metrics files.

A report that carries a checkpoint is held back, with all later ones, until the checkpoint is
committed.
"""

from collections import deque
from collections.abc import Iterator
from itertools import takewhile

from runward._core.history import History
from runward._model.reports import Row
from runward._store.folder import Folder
from runward._store.follower import RecordFollower

Place = tuple[int, int]
"""An attempt's number and a report's number. Places only grow along a metrics file."""

LOOKAHEAD = 64


def place_of(row: Row) -> Place:
    return row.attempt, row.report


class Reports:
    """A queue of the reports after `start` that every rank has made, as lists of rows by rank."""

    def __init__(self, folder: Folder, history: History, workers: int, start: Place) -> None:
        """`workers` is the most that there are, and an elastic group's attempts have fewer."""
        self._history, self._joined_to = history, start
        self._is_elastic = bool((spec := history.spec.training) and spec.resources.fewest)
        self._ranks = [RecordFollower(folder.metrics(rank), Row) for rank in range(workers)]
        self._ahead: deque[list[Row]] = deque()

    def through(self, last: Place) -> Iterator[list[Row]]:
        while (self._ahead or self._join()) and place_of(self._ahead[0][0]) <= last:
            yield self._ahead.popleft()

    def clear_to(self, history: History) -> Place | None:
        """Return the place of the last report that callbacks may be given.

        The caller must read the journal to its end after this call, before it passes them on.
        """
        while len(self._ahead) < LOOKAHEAD and self._join():
            pass
        if not self._ahead:
            return None
        attempt = history.attempts[-1].number
        committed = place_of(history.newest.row) if history.newest else (0, 0)

        def is_clear(rows: list[Row]) -> bool:
            is_held = any(row.has_checkpoint for row in rows) and place_of(rows[0]) > committed
            return rows[0].attempt == attempt and not is_held

        return max((place_of(rows[0]) for rows in takewhile(is_clear, self._ahead)), default=None)

    def _join(self) -> bool:
        """Read one more report, if there is one. A report that some rank lacks is skipped."""
        attempt, report = self._joined_to
        wanted, rank = (attempt, report + 1), 0
        while rank < (size := self._size_at(wanted[0])):
            if (row := self._ranks[rank].peek()) is None:
                if not (self._is_elastic and wanted[0] < self._history.next_attempt - 1):
                    return False
                wanted, rank = (wanted[0] + 1, 0), 0  # The rank may have no part in later attempts.
            elif place_of(row) < wanted:
                self._ranks[rank].pop()
            elif place_of(row) > wanted:
                wanted, rank = min(place_of(row), (wanted[0] + 1, 0)), 0
            else:
                rank += 1
        if self._is_elastic and wanted[0] >= self._history.next_attempt:
            return False  # Its size is not on record yet.
        self._ahead.append([rows.pop() for rows in self._ranks[:size]])
        self._joined_to = wanted
        return True

    def _size_at(self, attempt: int) -> int:
        known = reversed(self._history.attempts) if self._is_elastic else ()
        size = next((each.size or len(each.workers) for each in known if each.number == attempt), 0)
        return min(size, len(self._ranks)) or (1 if self._is_elastic else len(self._ranks))
