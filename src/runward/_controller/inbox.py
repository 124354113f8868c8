"""The controller's end of the requests that people leave in the run's folder."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runward._core import events as e
from runward._store import files, requests
from runward._store.lease import BEAT_S, Lease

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
        self._checked_at = time.monotonic()

    def poll(self) -> None:
        if time.monotonic() - self._checked_at > BEAT_S:
            self._checked_at = time.monotonic()
            self._lease.check()
            self._lease.flush()
        for request in requests.take(self._directory, self._lease.segment):
            if request.kind is requests.Kind.STACKS:
                self._awaiting_stacks.setdefault(request.run, []).append(request.path)
                self._ask_stacks(request.run)
            else:
                self._post(request.run, _EVENTS[request.kind])
            # After the event has been handled, so that whoever asked then reads of its effect.
            asyncio.get_running_loop().call_soon(_remove, request.path)

    def answer(self, run: str, stacks: str) -> None:
        for path in self._awaiting_stacks.pop(run, ()):
            with suppress(OSError):
                files.replace(requests.reply_path(path), stacks.encode())


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
