"""The controller's end of the requests that people leave in the run's folder."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runward._core import events as e
from runward._store import files, requests
from runward._store.journal.lease import BEAT_S, Lease

POLL_S = 0.1

_EVENTS: dict[requests.Kind, e.Event] = {
    requests.Kind.ABORT: e.AbortRequested("aborted on request"),
    requests.Kind.PAUSE: e.PauseRequested(),
    requests.Kind.RESUME: e.ResumeRequested(),
}


class Inbox:
    def __init__(
        self, lease: Lease, post: Callable[[str, e.Event], None], ask_stacks: Callable[[str], None]
    ) -> None:
        self._lease, self._post, self._ask_stacks = lease, post, ask_stacks
        self._directory = files.make_folder(lease.folder.requests)
        self._awaiting_stacks: dict[str, list[Path]] = {}
        self._aborts: set[Path] = set()
        """Those that have been posted. Their files stay."""
        self._checked_at = time.monotonic()

    def take_standing_aborts(self) -> None:
        for run in self._lease.standing_aborts:
            self._post(run, _EVENTS[requests.Kind.ABORT])

    def poll(self) -> None:
        if time.monotonic() - self._checked_at > BEAT_S:
            self._checked_at = time.monotonic()
            self._lease.check()
            self._lease.flush()
        for request in requests.take(self._directory, self._lease.segment):
            if request.path in self._aborts:
                continue
            if request.kind is requests.Kind.STACKS:
                self._awaiting_stacks.setdefault(request.run, []).append(request.path)
                self._ask_stacks(request.run)
            else:
                self._post(request.run, _EVENTS[request.kind])
            if request.kind is requests.Kind.ABORT:
                self._aborts.add(request.path)
            else:  # After the event has been handled, so that whoever asked reads of its effect.
                asyncio.get_running_loop().call_soon(requests.remove, request.path)

    def answer(self, run: str, stacks: str) -> None:
        for path in self._awaiting_stacks.pop(run, ()):
            with suppress(OSError):
                files.replace(requests.reply_path(path), stacks.encode())
