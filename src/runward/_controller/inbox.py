"""The controller's end of the requests that people leave in the run's folder."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runward._core import events as e
from runward._store import files, requests
from runward._store.lease import BEAT_S, Lease

POLL_S = 0.1

_EVENTS: dict[requests.Kind, e.Event] = {
    "abort": e.AbortRequested("aborted on request"),
    "pause": e.PauseRequested(),
    "resume": e.ResumeRequested(),
}


class Inbox:
    def __init__(
        self, lease: Lease, post: Callable[[str, e.Event], None], ask_stacks: Callable[[str], None]
    ) -> None:
        self._lease, self._post, self._ask_stacks = lease, post, ask_stacks
        self._directory = lease.folder.requests
        self._awaiting_stacks: dict[str, list[Path]] = {}
        self._checked_at = time.monotonic()

    def poll(self) -> None:
        if time.monotonic() - self._checked_at > BEAT_S:
            self._checked_at = time.monotonic()
            self._lease.check()
            self._lease.flush()
        for path, request in requests.take(self._directory, self._lease.segment):
            if request.kind == "stacks":
                self._awaiting_stacks.setdefault(request.run, []).append(path)
                self._ask_stacks(request.run)
            else:
                self._post(request.run, _EVENTS[request.kind])

    def answer(self, run: str, stacks: str) -> None:
        for path in self._awaiting_stacks.pop(run, ()):
            with suppress(OSError):
                files.replace(requests.reply_path(path), stacks.encode())
