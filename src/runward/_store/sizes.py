"""How much room a run takes, in its folder and at its URL."""

import os
from contextlib import suppress
from pathlib import Path

from runward._model.data import Data
from runward._model.records import ROOT
from runward._store.checkpoints import remote
from runward._store.checkpoints.bucket import ONCE, Bucket, try_within
from runward._store.snapshot import Snapshot

URL_WAIT_S = 20.0


class Size(Data, frozen=True):
    """In bytes. A file counts once, however many links it has."""

    total: int
    checkpoints: int
    code: int
    """These two are parts of `total`. `at_url` is not, and is None if it is unknown."""
    url: str | None = None
    at_url: int | None = None


def size_of(snapshot: Snapshot) -> Size:
    """A sweep's includes its trials'. A trial's leaves out the code and journal that they share."""
    folder, training = snapshot.folder, snapshot.tree.root.spec.training
    url = remote.url_of(training.storage_url, folder.run) if training else None
    return Size(
        _below(folder.path),
        _below(*(part.folder.checkpoints for part in snapshot.with_trials())),
        _below(*folder.code.glob("*.source")) if folder.run == ROOT else 0,
        url,
        try_within(Bucket(url, backoff=ONCE).size, URL_WAIT_S) if url else None,
    )


def _below(*folders: Path) -> int:
    """A folder that this user can't enter counts as empty."""
    sizes = {}
    for parent, _, names in (each for folder in folders for each in os.walk(folder)):
        for name in names:
            with suppress(OSError):  # A live run's files come and go.
                status = os.lstat(f"{parent}/{name}")
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
