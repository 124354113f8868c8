"""The `trackers` folder, which says what MLflow and W&B have of a run and of its trials.

Nothing here is flushed. The worst that a lost write can cost is a second tracker run, or a point
that is logged twice.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec

from runward._model.data import Data
from runward._model.trackers import OwnRun, Point, TrackerRun
from runward._store import caches, files
from runward._store.folder import Folder

T = TypeVar("T")


def own_runs_file(folder: Folder, rank: int) -> Path:
    return folder.trackers / f"rank-{rank}.jsonl"


def own_runs_files(folder: Folder) -> list[Path]:
    names = files.names_in(folder.trackers)
    return [folder.trackers / name for name in names if name.startswith("rank-")]


def callbacks_runs(folder: Folder) -> Iterator[tuple[Path, TrackerRun]]:
    for name in files.without_drafts(files.names_in(folder.trackers)):
        if name.endswith(".json") and (run := load(path := folder.trackers / name, TrackerRun)):
            yield path, run


def read_own_runs(path: Path) -> dict[str, OwnRun]:
    """By id, in the order of their first opening. A late word on an earlier attempt is ignored."""
    runs: dict[str, OwnRun] = {}
    for each in _read(path, OwnRun):
        if each.attempt >= runs.get(each.run.id, each).attempt:
            runs[each.run.id] = each
    return runs


def append(path: Path, record: Data) -> None:
    """The line starts with its newline, so that one which a kill has torn spoils no other."""
    files.append(path, b"\n" + msgspec.json.encode(record))


def save(path: Path, value: object) -> None:
    files.make_folder(path.parent)
    files.replace(path, msgspec.json.encode(value))


def load(path: Path, kind: type[T]) -> T | None:
    return next(_read(path, kind), None)


def _read(path: Path, kind: type[T]) -> Iterator[T]:
    caches.revalidate(path)
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError):
                yield msgspec.json.decode(line, type=kind)


class PointLog:
    """The points that a callback has for one tracker run, each once, in the order of sending."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.count = 0
        self.latest: dict[str, tuple[int, str]] = {}
        """By name, the highest step and its value."""
        self._last_report = 0
        self._repeatable: dict[int, dict[str, str]] = {}
        """By step, the values of the reports that a restart has gone back over."""
        self._validated: dict[int, dict[str, str]] = {}
        for point in self.since(0):
            self._note(point)
        self._last_report = max((step for step, _ in self.latest.values()), default=0)

    def since(self, index: int) -> Iterator[Point]:
        return islice(_read(self._path, Point), index, None)

    def add(self, point: Point) -> Point | None:
        """Store and return the values that the point's step doesn't have already, if any."""
        known = self._known_at(point)
        values = {name: value for name, value in point.values.items() if known.get(name) != value}
        if not values:
            return None
        point = msgspec.structs.replace(point, values=values)
        append(self._path, point)
        self._note(point)
        return point

    def _known_at(self, point: Point) -> dict[str, str]:
        if point.is_validation:
            return self._validated.get(point.step, {})
        if point.step <= self._last_report:
            self._repeatable = {}
            for each in self.since(0):
                if each.step >= point.step:
                    self._repeatable.setdefault(each.step, {}).update(each.values)
        self._last_report = point.step
        return self._repeatable.pop(point.step, {})

    def _note(self, point: Point) -> None:
        self.count += 1
        if point.is_validation:
            self._validated.setdefault(point.step, {}).update(point.values)
        for name, value in point.values.items():
            if point.step >= self.latest.get(name, (0, ""))[0]:
                self.latest[name] = point.step, value
