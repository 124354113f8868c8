"""The tracker runs that one rank's code has opened, in this attempt and in earlier ones."""

import atexit
import sys
import threading
from contextlib import suppress

from msgspec.structs import replace

from runward._core.trackers import to_continue
from runward._model.records import ROOT
from runward._model.states import State
from runward._model.trackers import OwnRun, TrackerRun
from runward._store import trackers
from runward._worker.session import Session


class OwnRuns:
    """Stores each opening and ending, for the next attempt and for the controller."""

    def __init__(self, session: Session) -> None:
        self._session, self._attempt = session, session.launch.attempt
        self._path = trackers.own_runs_file(session.folder, session.rank)
        self._runs = trackers.read_own_runs(self._path)
        self.earlier = dict(self._runs)
        self.name = session.folder.name
        self.sweep = None if session.folder.run == ROOT else session.folder.root.name
        self.opening = threading.RLock()
        """Held from the choice of a run until it is stored, so that no two threads get one."""
        self._is_exiting = False
        atexit.register(self._note_completion)

    @property
    def is_in_child(self) -> bool:
        """A forked child's runs can't be told from its siblings', and are left alone."""
        return self._session.disowned

    @property
    def has_failed(self) -> bool:
        return self._session.leaving

    def note_exit(self) -> None:
        self._is_exiting = True

    def is_open(self, run_id: str) -> bool:
        own = self._runs.get(run_id)
        return bool(own and own.attempt == self._attempt and own.run.status is State.RUNNING)

    def to_continue(self, scope: str, label: str) -> TrackerRun | None:
        launch = self._session.launch
        # A script may go on from files of its own.
        starts_over = not (launch.checkpoint or launch.spec.is_script)
        runs = list(self._runs.values())
        found = to_continue(runs, self._attempt, scope, label, starts_over=starts_over)
        return found.run if found else None

    def opened(self, run: TrackerRun, scope: str = "", label: str = "") -> None:
        """Code that goes on to another run has meant what it said of those before."""
        for own in list(self._runs.values()):
            is_ended = own.attempt == self._attempt and own.run.status is not State.RUNNING
            if is_ended and not own.verdict:
                self._store(replace(own, verdict=own.run.status))
        if not scope and (known := self._runs.get(run.id)):
            scope, label = known.scope, known.label
        self._store(OwnRun(run, self._attempt, scope, label))

    def forget(self, run_id: str) -> None:
        """The run has been deleted from its tracker."""
        self._store(OwnRun(replace(self._runs[run_id].run, place={}), self._attempt))

    def ended(self, run_id: str, status: State) -> None:
        if (own := self._runs.get(run_id)) and not self.is_in_child:
            run = replace(own.run, status=status, file="")
            verdict = status if self._is_meant(status) else None
            is_complete = self._is_exiting and not self.has_failed
            self._store(OwnRun(run, self._attempt, own.scope, own.label, verdict, is_complete))

    def _note_completion(self) -> None:
        if not (self.has_failed or self.is_in_child):
            for own in list(self._runs.values()):
                if own.attempt == self._attempt and own.verdict:
                    self._store(replace(own, is_complete=True))

    def _is_meant(self, status: State) -> bool:
        """A `finally` finishes a run that has failed, and a `with` fails one that is stopped."""
        warnings, error = self._session.warnings, sys.exception()
        if self._is_exiting or warnings.heard or warnings.news:
            return False
        return error is None or (isinstance(error, Exception) and status is State.ERRORED)

    def _store(self, own: OwnRun) -> None:
        self._runs[own.run.id] = own
        with suppress(OSError):  # The user's call has worked, and must not fail for our notes.
            trackers.append(self._path, own)
