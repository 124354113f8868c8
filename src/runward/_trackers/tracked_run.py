"""Keeps one tracker run in step with one run or trial, through all of its controllers."""

from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from runward._model.states import TERMINAL, State
from runward._model.trackers import Point, TrackerRun
from runward._store import trackers
from runward._trackers.base import Connection

BATCH = 1000


class TrackedRun:
    """Stores each point before it sends it, so that what a fault keeps back is sent later.

    Args:
        stem: The path of its two files, less their suffixes.
        connect: Opens the tracker run that was stored, or with None makes one.
    """

    def __init__(self, stem: Path, connect: Callable[[TrackerRun | None], Connection]) -> None:
        self._file, self._connect = stem.with_suffix(".json"), connect
        self._points = trackers.PointLog(stem.with_suffix(".points"))
        self.stored = trackers.load(self._file, TrackerRun)
        self.config: Mapping[str, Any] = {}
        self._connection: Connection | None = None
        self._configured = ""
        self._sent = 0
        self._is_paused = False

    def add(self, point: Point) -> None:
        if added := self._points.add(point):
            self._send(self._open(), added)
            if self._is_paused:  # Validations go on during a pause.
                self._close(State.PAUSED)

    def set_status(self, status: State) -> None:
        self._is_paused = status is State.PAUSED
        if status is State.RUNNING:
            self._send(self._open())
        elif (status in TERMINAL or (self._is_paused and self.stored)) and not self._shows(status):
            connection = self._open()
            try:
                self._send(connection)
            finally:
                self._close(status)

    def leave(self) -> None:
        if self._connection:
            self._close(State.RUNNING)

    def _shows(self, status: State) -> bool:
        run = self.stored
        return run is not None and run.status is status and run.sent >= self._points.count

    def _open(self) -> Connection:
        if self._connection is None:
            self._connection, self._configured = self._connect(self.stored), ""
            self._sent = self._connection.run.sent
            self._store(self._connection.run)
        return self._connection

    def _send(self, connection: Connection, newest: Point | None = None) -> None:
        if self._sent < self._points.count:
            is_next = newest and self._sent + 1 == self._points.count
            backlog = iter([newest]) if newest and is_next else self._points.since(self._sent)
            while points := list(islice(backlog, BATCH)):
                connection.log(points, self._sent)
                self._sent += len(points)
                self._store(connection.run)
        if self._configured != repr(self.config):
            connection.configure(self.config)
            self._configured = repr(self.config)

    def _close(self, status: State) -> None:
        connection, self._connection = self._open(), None
        connection.close(status, {name: float(x) for name, (_, x) in self._points.latest.items()})
        self._store(connection.run)

    def _store(self, run: TrackerRun) -> None:
        if run != self.stored:
            self.stored = run
            trackers.save(self._file, run)
