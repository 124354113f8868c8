"""A checkpoint as one rank gets it back, if the ranks saved different files under one name."""

import os
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

from runward._core import shards
from runward._model.errors import UsageError
from runward._store import caches, files
from runward._store.checkpoints import ranks, remote
from runward._store.checkpoints.bucket import Bucket
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.checkpoints.inventory import METADATA
from runward._store.checkpoints.pins import pinned
from runward._store.folder import Folder, is_url
from runward._values.words import counted


def to_resume(
    folder: Folder, location: str, rank: int, workers: int, chosen: int | None = None
) -> Checkpoint:
    """Return the checkpoint that `rank` resumes from, or that of the user's `chosen` rank."""
    whole = folder.locate(location)
    if (index := _index(folder, location)) is None:
        return Checkpoint(whole)
    saved_by = f"{whole} was saved by {counted(index.workers, 'worker')}"
    if chosen is not None and chosen >= index.workers:
        raise UsageError(f"there is no rank {chosen}: {saved_by}")
    if chosen is None and index.workers != workers:
        name = min(name for own in index.own.values() for name in own)
        raise UsageError(
            f"{saved_by}, whose files differ under one name, such as {name!r}. The run has "
            f"{counted(workers, 'worker')} now, so those files don't fit its ranks. Go on with "
            f"{counted(index.workers, 'worker')}, or choose whose files to load with "
            "get_checkpoint(rank=0)"
        )
    return RankCheckpoint(folder, whole, rank if chosen is None else chosen, index)


def to_start(
    folder: Folder, code: str, rank: int, workers: int, chosen: int | None = None
) -> Checkpoint:
    """The same, of the run's copy of what it is to start from."""
    return to_resume(
        folder, os.path.relpath(folder.code / code, folder.path), rank, workers, chosen
    )


def to_list(folder: Folder, location: str, rank: int, workers: int) -> Checkpoint:
    """Return a rank's view of a checkpoint, or all of it if another number of workers saved it."""
    whole, index = folder.locate(location), _index(folder, location)
    if index is None or index.workers != workers:
        return Checkpoint(whole)
    return RankCheckpoint(folder, whole, rank, index)


def _index(folder: Folder, location: str) -> ranks.Index | None:
    if is_url(location):
        return _index_at(location) if remote.is_place(location) else None
    caches.revalidate(whole := folder.locate(location))
    try:
        return ranks.Index.decode(Path(whole, ranks.INDEX).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None


@lru_cache(maxsize=1024)
def _index_at(place: str) -> ranks.Index | None:
    data = Bucket(place).read(ranks.INDEX)
    return ranks.Index.decode(data) if data else None


class RankCheckpoint(Checkpoint):
    """One rank's view of a checkpoint. Its `path` is made on first use, by links or a download."""

    def __init__(self, folder: Folder, whole: str, rank: int, index: ranks.Index) -> None:
        self._whole, self._rank, self._own = whole, rank, index.own.get(rank, {})
        name = os.path.basename(whole)
        copy = folder.staging / f"copy-{name}-rank-{rank}"
        self._view = copy if is_url(whole) else folder.views / f"rank-{rank}" / name

    @property
    def path(self) -> str:  # type: ignore[override]
        if not self._view.exists():
            draft = files.make_folder(files.draft_of(self._view))
            try:
                self._make_view(draft)
            finally:
                files.remove_tree(draft)
        return str(self._view)

    @property
    def _source(self) -> str:
        return self._whole

    def _make_view(self, draft: Path) -> None:
        with ExitStack() as stack:
            if not is_url(self._whole):
                stack.enter_context(pinned(whole := Path(self._whole)))
                names = files.without_drafts(files.names_below(whole))
                ranks.link(whole, draft, shards.view(names, self._own))
                files.seal_tree(draft)  # The next attempt would trust a view that a power cut tore.
            else:
                self._download(draft)
            try:
                draft.rename(self._view)
            except OSError:
                if not self._view.exists():  # Or else another process has made the same view.
                    raise

    def get_metadata(self) -> dict[str, Any]:
        return self._with_metadata.get_metadata()

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        self._with_metadata.set_metadata(metadata)
        if self._view.exists():
            Checkpoint(self._view).set_metadata(metadata)

    @property
    def _with_metadata(self) -> Checkpoint:
        inner = os.path.dirname(self._own.get(METADATA, METADATA))
        return Checkpoint(f"{self._whole}/{inner}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RankCheckpoint) and other._view == self._view

    def __hash__(self) -> int:
        return hash(self._view)

    def __repr__(self) -> str:
        return f"Checkpoint({self._whole!r}, as rank {self._rank} saved it)"
