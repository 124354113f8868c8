"""The news of a run and its trials, in order, for one reader.

The files are the queue. A feed is only a place in them, so a reader that falls behind loses
nothing, holds nobody up and piles nothing up in memory.
"""

import copy
import sys
from collections.abc import Iterator

from runward._controller.callbacks.news import (
    Failed,
    Happening,
    News,
    Reported,
    StatusChanged,
    Validated,
)
from runward._controller.callbacks.reports import Place, Reports, place_of
from runward._controller.callbacks.tail import Tail
from runward._core import describe
from runward._core import records as r
from runward._core.checkpoints import CheckpointStatus, Manifest
from runward._core.history import Histories, History, fold, holds_nodes, trials_of
from runward._core.records import ROOT
from runward._core.spec import TrainSpec, TrialSpec
from runward._core.states import State
from runward._store.folder import Folder
from runward._store.journal import segment_path
from runward._store.lease import Lease


class Feed:
    def __init__(self, lease: Lease) -> None:
        """Must be made before the controller starts, as it goes on from the same histories."""
        self.wants_reports = True
        self._folder = lease.folder
        self._histories: Histories = {
            run: history if history.is_terminal else copy.deepcopy(history)
            for run, history in lease.histories.items()
        }
        segment = segment_path(lease.folder.journal, lease.segment)
        self._journal = Tail(segment, r.Entry, offset=segment.stat().st_size)
        self._stories: dict[str, _Story] = {}
        self._openings = [
            self._follow(run)
            for run, history in self._histories.items()
            if not (history.is_terminal or holds_nodes(self._histories, run))
        ]

    def poll(self) -> Iterator[News]:
        """What is new. Nothing comes only when there is nothing to tell for now."""
        while self._openings:
            yield self._openings.pop(0)
        cleared = {
            story: place
            for story in self._stories.values()
            if self.wants_reports and (place := story.clear_to())
        }
        while self._journal.peek():
            yield from self._digest(self._journal.pop())
        for story, place in cleared.items():
            yield from story.reports_through(place)

    def _follow(self, run: str) -> News:
        history = self._histories[run]
        story = self._stories[run] = _Story(self, self._folder.of(run), history)
        return story.news(self._status(run), history.updated_at)

    def _digest(self, entry: r.Entry) -> Iterator[News]:
        if (story := self._stories.get(entry.run)) is None:
            fold(self._histories, entry)
            if not holds_nodes(self._histories, entry.run):
                yield self._follow(entry.run)
            return
        history = self._histories[entry.run]
        status = history.status
        fold(self._histories, entry)
        yield from story.digest(entry.record, entry.time)
        if history.status is not status:
            yield from story.in_turn(self._status(entry.run), entry.time)
        if history.is_terminal:
            del self._stories[entry.run]

    def _status(self, run: str) -> StatusChanged:
        history, trials = self._histories[run], trials_of(self._histories) if run == ROOT else {}
        return StatusChanged(history.status, describe.detail(history, trials))


class _Story:
    """The part of a feed that is about one run."""

    def __init__(self, feed: Feed, folder: Folder, history: History) -> None:
        self._feed, self._folder, self._history = feed, folder, history
        spec = history.spec
        workers = spec.resources.workers if isinstance(spec, TrainSpec | TrialSpec) else 0
        self._reports = Reports(folder, workers, _start(history, workers)) if workers else None
        self._held: list[tuple[Happening, float]] = []

    def clear_to(self) -> Place | None:
        is_reporting = self._history.status is State.RUNNING and self._history.open_attempt
        return self._reports.clear_to(self._history) if self._reports and is_reporting else None

    def digest(self, record: r.Record, time: float) -> Iterator[News]:
        match record:
            case r.CheckpointCommitted(manifest):
                yield from self.reports_through(place_of(manifest.row), manifest)
            case r.AttemptFailed(failure):
                yield from self.in_turn(Failed(failure), time)
            case r.AttemptEnded():
                yield from self.reports_through((self._history.attempts[-1].number, sys.maxsize))
                held, self._held = self._held, []
                yield from (self.news(what, at) for what, at in held)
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
            place = place_of(rows[0])
            yield self.news(
                Reported(rows, manifest if place == last else None), rows[0].time, place
            )

    def news(self, what: Happening, time: float, place: Place | None = None) -> News:
        history = self._history
        attempt, report = place or (history.next_attempt - 1, None)
        return News(what, self._folder, history.spec, history.created_at, attempt, report, time)


def _start(history: History, workers: int) -> Place:
    """An attempt that lost its controller is told from the last checkpoint which that one saw."""
    attempt = history.open_attempt
    if attempt is None or len(attempt.workers) not in (0, workers):
        return history.next_attempt, 0
    return max((attempt.number, 0), place_of(history.latest.row) if history.latest else (0, 0))
