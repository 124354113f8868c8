"""What the controller itself does to checkpoints, in the run's folder and at its URL."""

import asyncio
from collections.abc import Callable
from functools import partial

from runward._agent.chores import in_thread
from runward._core.checkpoints import Manifest
from runward._core.records import ROOT
from runward._core.spec import TrainSpec, TrialSpec, training_of
from runward._store import commits, remote
from runward._store.lease import Lease

CLEAR_WAIT_S = 30.0
"""A storage outage holds a run's end up no longer than this."""


class Keeper:
    def __init__(self, lease: Lease, warn: Callable[[str], None]) -> None:
        self._folder, self._histories, self._warn = lease.folder, lease.histories, warn

    def delete(self, run: str, manifest: Manifest) -> None:
        """At a URL, what can't be deleted now is debris."""
        if url := self._url(run):
            in_thread(partial(remote.delete, url, manifest), lambda _: None)
        else:
            commits.delete(self._folder.of(run), manifest)

    def probe(self, run: str, then: Callable[[bool], None]) -> None:
        """A run with no URL of its own was reading from one, which only its workers know."""
        if url := self._url(run):
            in_thread(partial(remote.probe, url), lambda problem: then(problem is None))
        else:
            then(False)

    def tidy(self, run: str, then: Callable[[], None]) -> None:
        commits.clear_debris(self._folder.of(run))
        history, url = self._histories[run], self._url(run)
        if not url or not any(attempt.workers for attempt in history.attempts):
            then()
            return

        def finish(problem: object) -> None:
            if not overdue.cancelled():
                overdue.cancel()
                if problem:
                    self._warn(f"files that are no longer needed may be left at {url}: {problem}")
                then()

        overdue = asyncio.get_running_loop().call_later(CLEAR_WAIT_S, finish, "it did not answer")
        kept = set(history.checkpoints)
        in_thread(partial(remote.clear_debris, url, kept, history.next_index), finish)

    def _url(self, run: str) -> str | None:
        if not isinstance(self._histories[run].spec, TrainSpec | TrialSpec):
            return None
        return remote.url_of(training_of(self._histories[ROOT].spec).storage_url, run)
