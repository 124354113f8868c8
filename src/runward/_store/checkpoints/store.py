"""The one interface to a run's checkpoints, whether they are in its folder or at a URL.

An agent commits through it, and a controller deletes. Whatever may be slow is done on a thread.
"""

from collections.abc import Callable, Collection
from typing import Protocol

from runward._core.events import StoredState
from runward._core.group.messages import Commit, Committed, Survey
from runward._core.history import History
from runward._model.checkpoints import Manifest
from runward._model.records import CloneStarted
from runward._model.spec import TrainSpec
from runward._store.checkpoints.bucket import Listener
from runward._store.checkpoints.folder_store import FolderStore
from runward._store.folder import Folder


class CheckpointStore(Protocol):
    """The checkpoints of one run or trial. Methods raise `OSError` unless they say otherwise."""

    def in_folder(self, *, is_live: bool) -> StoredState:
        """Read the run's folder. Debris is cleared, unless the run's workers may be alive."""

    async def survey(self, order: Survey) -> StoredState | None:
        """Return what is stored, or None if the attempt can start from `order.latest`."""

    def draft(self, order: Commit) -> None:
        """Prepare a commit while its ranks still copy their files. This never raises."""

    async def commit(
        self, order: Commit, workers: int, check_lease: Callable[[], None]
    ) -> Committed:
        """Join the ranks' files and write the manifest. `check_lease` is called just before."""

    async def copy(self, clone: CloneStarted, check_lease: Callable[[], None]) -> Manifest | None:
        """Commit a copy of another trial's checkpoint. Returns None if a person has deleted it."""

    def end_attempt(self, attempt: int) -> None:
        """Remove the files that its workers, which are gone, had staged. This never raises."""

    async def gone(self, manifests: Collection[Manifest]) -> set[int]:
        """Return the indexes of the checkpoints that a person has certainly deleted."""

    async def delete(self, manifest: Manifest) -> None:
        """Remove the manifest, and then the files that the inventory names."""

    async def forget(self, manifest: Manifest) -> None:
        """Drop the record of a checkpoint that is gone. Files that come back are the user's."""

    async def is_reachable(self) -> bool: ...

    async def clear_debris(self, history: History) -> str | None:
        """Remove what was half written or half deleted. Returns why some may be left at a URL."""


def store_for(
    folder: Folder,
    spec: TrainSpec | None,
    on_setback: Listener | None = None,
    *,
    sees_outside: bool = True,
) -> CheckpointStore:
    """`on_setback` is called on a thread before each wait for a URL, and may raise to end it.

    `sees_outside` says that this host has the same disks as the workers.
    """
    if not (spec and spec.storage_url):
        return FolderStore(folder, sees_outside=sees_outside)
    from runward._store.checkpoints.url_store import UrlStore  # Most runs are spared the import.

    return UrlStore(folder, spec, on_setback)
