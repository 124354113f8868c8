"""Turns the news of a run, or of a sweep and its trials, into their runs in one tracker."""

from functools import partial
from typing import Any

from runward._controller.callbacks import news as n
from runward._model.records import ROOT
from runward._model.reports import Metrics
from runward._model.spec import Spec, SweepSpec, tags_of
from runward._model.states import TERMINAL, State
from runward._model.trackers import Place, Point, Tracker, TrackerRun
from runward._present.summary import script_settings
from runward._store import trackers
from runward._store.folder import Folder
from runward._trackers.base import Connection, Title, hiding_credentials
from runward._trackers.mlflow import MLflowConnection
from runward._trackers.tracked_run import TrackedRun
from runward._trackers.wandb import WandbConnection
from runward._values.fingerprint import digest
from runward._values.keys import config_without_keys
from runward._values.metrics import flatten, number, thaw
from runward.train._listeners import run_id_of


class Tracking:
    """One callback's work under one controller.

    The place of the first tracker run is stored, since a later controller may have other variables.
    """

    def __init__(self, tracker: Tracker, given: Place, root: Folder) -> None:
        self._tracker, self._given = tracker, given
        self._name = f"{tracker}-{digest(repr(sorted(given.items())))[1:9]}"
        self._place_file = root.trackers / f"{self._name}.place"
        self._runs: dict[str, TrackedRun] = {}
        self._starts: dict[str, int] = {}
        """A run gets another tracker run each time that it starts over."""
        self._tags: tuple[str, ...] = ()

    @hiding_credentials()
    def hear(self, news: n.News) -> None:
        self._tags = tags_of(news.spec) or self._tags
        if isinstance(news.spec, SweepSpec) and self._tracker == "wandb":
            return  # A group has no run of its own.
        run = self._tracked(news)
        run.config = _config_of(news.spec)
        match news.what:
            case n.Reported(rows):
                run.add(_point(news, rows[0].metrics))
            case n.Validated(_, metrics, None):
                run.add(_point(news, {"validation": metrics}, is_validation=True))
            case n.StatusChanged(status):
                if status in TERMINAL and news.folder.run != ROOT:
                    del self._runs[news.folder.run]
                run.set_status(status)

    @hiding_credentials()
    def leave(self) -> None:
        for run in self._runs.values():
            run.leave()

    def _tracked(self, news: n.News) -> TrackedRun:
        name, start = news.folder.run, news.starts_over
        if name not in self._runs or self._starts[name] != start:
            earlier = self._runs.get(name)
            self._runs[name], self._starts[name] = self._of_start(news, start), start
            earlier = earlier or (self._of_start(news, start - 1) if start else None)
            if earlier and earlier.stored and earlier.stored.status not in TERMINAL:
                earlier.set_status(State.ABORTED)
        return self._runs[name]

    def _of_start(self, news: n.News, start: int) -> TrackedRun:
        suffix = f"-{start}" if start else ""
        connect = partial(self._connect, news.folder, run_id_of(news) + suffix)
        return TrackedRun(news.folder.trackers / (self._name + suffix), connect)

    def _connect(self, folder: Folder, run_id: str, stored: TrackerRun | None) -> Connection:
        title = Title(digest(run_id + self._name)[1:], folder.name, tags=self._tags)
        if folder.run != ROOT:
            sweep = self._runs.get(ROOT)
            if sweep and not sweep.stored:
                sweep.set_status(State.RUNNING)
            title = title._replace(sweep=folder.root.name, parent=sweep.stored if sweep else None)
        place = trackers.load(self._place_file, Place)
        run = stored or TrackerRun(self._tracker, place or self._given, id="")
        connection = (MLflowConnection if run.tracker == "mlflow" else WandbConnection)(run, title)
        if place is None:
            trackers.save(self._place_file, connection.run.place)
        return connection


def _config_of(spec: Spec) -> dict[str, Any]:
    if spec.command:
        return script_settings(spec.command[1:])
    return dict(thaw(config_without_keys(spec.config or {})))


def _point(news: n.News, metrics: Metrics, *, is_validation: bool = False) -> Point:
    assert news.report is not None
    flat = flatten(metrics)
    values = {name: repr(float(x)) for name in flat if (x := number(flat, name)) is not None}
    return Point(news.report, news.time, values, is_validation)
