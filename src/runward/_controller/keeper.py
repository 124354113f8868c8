"""What the controller itself does to checkpoints, in the run's folder and at its URL."""

import asyncio
from collections.abc import Callable
from functools import partial

from runward._core import events as e
from runward._model.checkpoints import Manifest
from runward._model.records import ROOT, CheckpointCommitted
from runward._model.spec import TrainSpec, TrialSpec, training_of
from runward._os.threads import in_thread
from runward._store.checkpoints import commits, marker, presence, remote
from runward._store.checkpoints.bucket import ONCE, Bucket
from runward._store.journal.lease import Lease

CLEAR_WAIT_S = 30.0
"""A storage outage holds a run's end up no longer than this."""


class Keeper:
    def __init__(self, lease: Lease, warn: Callable[[str], None]) -> None:
        self._folder, self._histories, self._warn = lease.folder, lease.histories, warn

    def delete(self, run: str, manifest: Manifest) -> None:
        """At a URL, what can't be deleted now is debris."""
        if url := self._url(run):
            self._if_owned(partial(remote.delete, url, manifest), lambda _: None)
        else:
            commits.delete(self._folder.of(run), manifest)

    def forget(self, run: str, manifest: Manifest) -> None:
        if url := self._url(run):
            self._if_owned(partial(remote.forget, url, manifest), lambda _: None)
        else:
            commits.forget(self._folder.of(run), manifest)

    def missed_before(self, run: str, event: e.Event) -> e.CheckpointsChecked | None:
        """What is gone from the run's folder, if this event can make retention delete."""
        is_commit = isinstance(event, e.FromGroup) and isinstance(event.news, CheckpointCommitted)
        if not (is_commit or isinstance(event, e.ValidationGone | e.GroupLost)) or self._url(run):
            return None
        if training_of(self._histories[ROOT].spec).retention.keep is None:
            return None
        gone = presence.gone(self._folder.of(run), None, self._manifests(run))
        return e.CheckpointsChecked(tuple(gone)) if gone else None

    def check(self, run: str, then: Callable[[e.CheckpointsChecked], None]) -> None:
        """Look for the checkpoints at the run's URL."""
        look = partial(presence.gone, self._folder.of(run), self._url(run), self._manifests(run))

        def tell(gone: set[int] | OSError) -> None:
            then(e.CheckpointsChecked(() if isinstance(gone, OSError) else tuple(gone)))

        in_thread(look, tell)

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
        self._if_owned(partial(remote.clear_debris, url, kept, history.next_index), finish)

    def _if_owned(self, work: Callable[[], None], then: Callable[[OSError | None], None]) -> None:
        spec = training_of(self._histories[ROOT].spec)
        assert spec.storage_url is not None
        root = Bucket(spec.storage_url, backoff=ONCE)
        in_thread(partial(marker.if_owned, root, spec.token, work), then)

    def _manifests(self, run: str) -> list[Manifest]:
        return [kept.manifest for kept in self._histories[run].checkpoints.values()]

    def _url(self, run: str) -> str | None:
        if not isinstance(self._histories[run].spec, TrainSpec | TrialSpec):
            return None
        return remote.url_of(training_of(self._histories[ROOT].spec).storage_url, run)
