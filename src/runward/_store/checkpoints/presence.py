"""Which of the checkpoints in a journal a person has deleted since."""

import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from runward._model.checkpoints import KeptCheckpoint, Manifest
from runward._store.checkpoints import commits, marker, remote
from runward._store.checkpoints.bucket import ONCE, Bucket
from runward._store.folder import Folder

T = TypeVar("T")

WAIT_S = 5.0
"""How long a look at a URL may take. With no answer by then, nothing counts as deleted."""

_FRESH_S = 30.0


def gone(folder: Folder, url: str | None, manifests: Collection[Manifest]) -> set[int]:
    """Their indexes. `url` is that of this run or trial."""
    if url is None:
        return {each.index for each in manifests if not commits.is_there(folder, each)}
    bucket = Bucket(url, backoff=ONCE)

    def look() -> set[int]:
        """With no marker, this host may be looking at another server than the workers' own."""
        listed = bucket.files()
        return remote.gone(bucket, manifests, listed) if marker.NAME in listed else set()

    return briefly(look) or set()


def briefly(ask: Callable[[], T], wait_s: float = WAIT_S) -> T | None:
    """None if the storage refuses, or is out of reach or slow."""
    answers: list[T] = []

    def work() -> None:
        with suppress(OSError):
            answers.append(ask())

    thread = threading.Thread(target=work, name="runward-look", daemon=True)
    thread.start()
    thread.join(wait_s)
    return answers[0] if answers else None


class Stock:
    """A reader's view. One listing of a URL serves a sweep's trials too."""

    def __init__(self) -> None:
        self._listed_at = 0.0
        self._listed: dict[str, list[str]] | None = None

    def gone(
        self, folder: Folder, storage_url: str | None, kept: Collection[KeptCheckpoint]
    ) -> set[int]:
        url = remote.url_of(storage_url, folder.run)
        if not (url and storage_url):
            return gone(folder, None, [each.manifest for each in kept])
        if time.time() - self._listed_at > _FRESH_S:
            self._listed_at = time.time()
            may_ask = _may_ask(folder, storage_url)
            self._listed = briefly(lambda: _by_run(storage_url)) if may_ask else None
        if self._listed is None:
            return set()
        listed = self._listed.get(url, [])
        older = [each.manifest for each in kept if each.committed_at < self._listed_at]
        if marker.NAME not in listed:  # A URL of format 1 that can't be found is taken on trust.
            older = [manifest for manifest in older if manifest.inventoried]
        return briefly(lambda: remote.gone(Bucket(url, backoff=ONCE), older, listed)) or set()


def _may_ask(folder: Folder, url: str) -> bool:
    """A reader follows no other user's URL, and sends no client off to look for keys."""
    protocol = url.partition("://")[0]
    has_keys = bool(os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_PROFILE"))
    is_open = protocol == "local" or (protocol in ("s3", "s3a") and has_keys)
    return is_open and folder.root.stat().st_uid == os.getuid()


def _by_run(url: str) -> dict[str, list[str]] | None:
    """The files below the run's URL, and below each trial's. None if the bucket isn't there."""
    names = Bucket(url, backoff=ONCE).files()
    if not names and not Bucket("/".join(url.split("/")[:3]) + "/", backoff=ONCE).names_in(""):
        return None
    found = {url: names}
    for name in names:
        run, _, rest = name.partition("/")
        found.setdefault(f"{url}/{run}", []).append(rest)
    return found
