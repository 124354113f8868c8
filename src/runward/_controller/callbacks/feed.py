"""The news of a run and its trials, in order, for one reader.

The files are the queue. A feed is only a place in them, so a reader that falls behind loses
nothing, holds nobody up and piles nothing up in memory. The place is saved, for the next
controller to go on from.
"""

import sys
import time
import zlib
from collections.abc import Iterator

from runward._controller.callbacks import bookmark
from runward._controller.callbacks.bookmark import Bookmark, Position
from runward._controller.callbacks.news import (
    Failed,
    Happening,
    News,
    Reported,
    StatusChanged,
    Validated,
)
from runward._controller.callbacks.reports import Place, Reports, place_of
from runward._core.history import History
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus, Manifest
from runward._model.records import Role
from runward._model.spec import TrainSpec, TrialSpec
from runward._model.states import State
from runward._present.views import view_of
from runward._store.folder import Folder
from runward._store.follower import RecordFollower
from runward._store.journal.lease import Lease
from runward._store.journal.segments import segment_path
from runward._store.snapshot import Snapshot

SAVE_EVERY_S = 1.0
"""How often the bookmark moves between reports. It also moves after any other news."""


def feeds_for(lease: Lease, names: list[str]) -> list["Feed"]:
    """Make a feed for each callback. Later controllers find it by its name and its position."""
    return [Feed(lease, f"{name} {names[:at].count(name)}") for at, name in enumerate(names)]


class Feed:
    """One callback's place in the journal and the metrics files."""

    def __init__(self, lease: Lease, reader: str) -> None:
        """Must be made before the controller starts, as it goes on from the same histories."""
        self.wants_reports = True
        self._folder = lease.folder
        self._bookmark = lease.folder.journal / f"callback-{zlib.crc32(reader.encode()):08x}.json"
        self._save_at = 0.0
        tree = lease.tree.detached()
        segment = segment_path(lease.folder.journal, lease.segment)
        written = segment.read_bytes()
        self._journal = RecordFollower(segment, r.Entry, offset=len(written))
        self._runs = _TreeFeed(self, lease.folder, tree, (lease.segment, written.count(b"\n") - 1))
        self._openings = self._runs.follow_live({})
        self._has_begun = False

    def poll(self) -> Iterator[News]:
        """What is new. Nothing comes only when there is nothing to tell for now."""
        runs = self._runs
        if not self._has_begun:
            self._has_begun = True
            yield from self._missed()
            self._save(runs)
            yield from self._openings
        cleared = {
            run_feed: place
            for run_feed in runs.run_feeds.values()
            if self.wants_reports and (place := run_feed.clear_to())
        }
        while self._journal.peek():
            segment, count = runs.position
            yield from self._tell(runs, (segment, count + 1), self._journal.pop())
        for run_feed, place in cleared.items():
            yield from self._saving(runs, run_feed.reports_through(place))

    def _missed(self) -> Iterator[News]:
        """What earlier controllers recorded, and had not told this reader when they ended."""
        if (saved := bookmark.load(self._bookmark)) is None:
            return
        segment, _ = self._runs.position
        tree, entries = bookmark.split(self._folder.journal, saved.position, segment)
        runs = _TreeFeed(self, self._folder, tree, saved.position)
        runs.follow_live(saved.reports)
        for position, entry in entries:
            yield from self._tell(runs, position, entry)
        for run_feed in runs.run_feeds.values():
            yield from run_feed.release()

    def _tell(self, runs: "_TreeFeed", position: Position, entry: r.Entry) -> Iterator[News]:
        has_told = False
        for news in self._saving(runs, runs.digest(entry)):
            has_told = True
            yield news
        runs.position = position
        if has_told:
            self._save(runs)

    def _saving(self, runs: "_TreeFeed", news: Iterator[News]) -> Iterator[News]:
        for each in news:
            yield each  # The reader has heard it by the time that it asks for the next.
            if isinstance(each.what, Reported) and time.monotonic() >= self._save_at:
                self._save(runs)

    def _save(self, runs: "_TreeFeed") -> None:
        if not any(run_feed.is_holding for run_feed in runs.run_feeds.values()):
            reports = {run: run_feed.told_to for run, run_feed in runs.run_feeds.items()}
            bookmark.save(self._bookmark, Bookmark(runs.position, reports))
            self._save_at = time.monotonic() + SAVE_EVERY_S


class _TreeFeed:
    """Applies journal entries to a tree of its own, and turns them into news."""

    def __init__(self, feed: Feed, folder: Folder, tree: RunTree, at: Position) -> None:
        self._feed, self._folder, self._tree = feed, folder, tree
        self.position = at
        self.run_feeds: dict[str, _RunFeed] = {}

    def follow_live(self, told_to: dict[str, Place]) -> list[News]:
        """Returns the status of each."""
        return [
            self._follow(run, told_to.get(run))
            for run, history in self._tree.items()
            if not (history.is_terminal or history.role is Role.ALLOCATION)
        ]

    def _follow(self, run: str, told_to: Place | None = None) -> News:
        history = self._tree[run]
        run_feed = self.run_feeds[run] = _RunFeed(
            self._feed, self._folder.of(run), history, told_to
        )
        return run_feed.news(self._status(run), history.updated_at)

    def digest(self, entry: r.Entry) -> Iterator[News]:
        if (run_feed := self.run_feeds.get(entry.run)) is None:
            self._tree.apply(entry)
            if self._tree[entry.run].role is not Role.ALLOCATION:
                yield self._follow(entry.run)
            return
        history = self._tree[entry.run]
        status = history.status
        self._tree.apply(entry)
        yield from run_feed.digest(entry.record, entry.time)
        if history.status is not status:
            yield from run_feed.in_turn(self._status(entry.run), entry.time)
        if history.is_terminal:
            del self.run_feeds[entry.run]

    def _status(self, run: str) -> StatusChanged:
        snapshot = Snapshot.of_tree(self._folder.of(run), self._tree)
        return StatusChanged(snapshot.run.status, view_of(snapshot).detail())


class _RunFeed:
    """Merges one run's reports with its records, so that a failure follows its last reports."""

    def __init__(self, feed: Feed, folder: Folder, history: History, told_to: Place | None) -> None:
        self._feed, self._folder, self._history = feed, folder, history
        spec = history.spec
        workers = spec.resources.workers if isinstance(spec, TrainSpec | TrialSpec) else 0
        self.told_to = told_to or (_start(history, workers) if workers else (0, 0))
        self._reports = Reports(folder, history, workers, self.told_to) if workers else None
        self._held: list[tuple[Happening, float]] = []

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def release(self) -> Iterator[News]:
        held, self._held = self._held, []
        yield from (self.news(what, at) for what, at in held)

    def clear_to(self) -> Place | None:
        is_reporting = self._history.status is State.RUNNING and self._history.open_attempt
        return self._reports.clear_to(self._history) if self._reports and is_reporting else None

    def digest(self, record: r.Record, time: float) -> Iterator[News]:
        match record:
            case r.CheckpointCommitted(manifest) if not manifest.is_automatic:
                yield from self.reports_through(place_of(manifest.row), manifest)
            case r.AttemptFailed(failure):
                yield from self.in_turn(Failed(failure, self._history.attempts[-1].size), time)
            case r.AttemptEnded():
                yield from self.reports_through((self._history.attempts[-1].number, sys.maxsize))
                yield from self.release()
            case r.ValidationEnded(index, status, metrics, fault):
                if status is not CheckpointStatus.PENDING_VALIDATION:
                    manifest = self._history.checkpoints[index].manifest
                    yield self.news(
                        Validated(manifest, metrics, fault), time, place_of(manifest.row)
                    )

    def in_turn(self, what: Happening, time: float) -> Iterator[News]:
        """A failure, and what comes of it, waits for the last reports of its attempt."""
        if (attempt := self._history.open_attempt) and attempt.failure:
            self._held.append((what, time))
        else:
            yield self.news(what, time)

    def reports_through(self, last: Place, manifest: Manifest | None = None) -> Iterator[News]:
        for rows in self._reports.through(last) if self._reports else ():
            if not self._feed.wants_reports:
                return
            place = self.told_to = place_of(rows[0])
            yield self.news(
                Reported(rows, manifest if place == last else None), rows[0].time, place
            )

    def news(self, what: Happening, time: float, place: Place | None = None) -> News:
        history = self._history
        attempt, report = place or (history.next_attempt - 1, None)
        run = self._folder, history.spec, history.created_at
        return News(what, *run, attempt, report, time, history.starts_over)


def _start(history: History, workers: int) -> Place:
    """The report to start at without a bookmark: that of the last controller's last checkpoint."""
    attempt = history.open_attempt
    if attempt is None or not (attempt.size or len(attempt.workers) in (0, workers)):
        return history.next_attempt, 0
    return max((attempt.number, 0), place_of(history.newest.row) if history.newest else (0, 0))
