"""The one interface to a run's checkpoints, whether they are in its folder or at a URL.

An agent commits through it, and a controller deletes. Whatever may be slow is done on a thread.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

from runward._core.events import StoredState
from runward._core.group.messages import Commit, Committed, Survey
from runward._core.history import History
from runward._core.retry import STORAGE_BACKOFF
from runward._model.checkpoints import Manifest
from runward._model.spec import TrainSpec
from runward._os.threads import in_thread
from runward._store.checkpoints import commits, marker, merging, presence, remote
from runward._store.checkpoints.bucket import ONCE, Bucket, Listener
from runward._store.folder import Folder

T = TypeVar("T")

CLEAR_WAIT_S = 30.0
"""A storage outage holds a run's end up no longer than this."""


def store_for(
    folder: Folder, spec: TrainSpec | None, on_setback: Listener | None = None
) -> "CheckpointStore":
    """`on_setback` is called on a thread before each wait for a URL, and may raise to end it."""
    if spec and spec.storage_url:
        return UrlStore(folder, spec, on_setback)
    return FolderStore(folder)


class CheckpointStore(ABC):
    """The checkpoints of one run or trial. Methods raise `OSError` unless they say otherwise."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def in_folder(self, *, is_live: bool) -> StoredState:
        """What the run's folder holds. Debris is cleared, unless the run's workers may be alive."""
        return commits.look(self._folder) if is_live else commits.survey(self._folder)

    @abstractmethod
    async def survey(self, order: Survey) -> StoredState | None:
        """None if the attempt can start from the checkpoint that it was going to."""

    def draft(self, order: Commit) -> None:  # noqa: B027 - it only saves time.
        """Prepare a commit while its ranks still copy their files. It never raises."""

    @abstractmethod
    async def commit(
        self, order: Commit, workers: int, check_lease: Callable[[], None]
    ) -> Committed:
        """`check_lease` is called just before anything is written."""

    @abstractmethod
    async def gone(self, manifests: Collection[Manifest]) -> set[int]:
        """The indexes of the checkpoints that a person has deleted. In doubt, none is."""

    @abstractmethod
    async def delete(self, manifest: Manifest) -> None: ...

    @abstractmethod
    async def forget(self, manifest: Manifest) -> None:
        """Remove what runward kept about a checkpoint that is gone."""

    @abstractmethod
    async def is_reachable(self) -> bool: ...

    async def clear_debris(self, history: History) -> str | None:
        """Remove what was half written or half deleted. Returns why some may be left at a URL."""
        commits.clear_debris(self._folder)
        return None


class FolderStore(CheckpointStore):
    """Checkpoints in the run's folder. A commit renames the ranks' staged files into place."""

    _drafted: commits.Drafted | None = None

    async def survey(self, order: Survey) -> StoredState | None:
        is_needed = order.after_loss or (order.latest and await self.gone([order.latest]))
        return commits.survey(self._folder) if is_needed else None

    def draft(self, order: Commit) -> None:
        with suppress(OSError):  # The commit will try again, and raise.
            self._drafted = commits.draft(self._folder, order)

    async def commit(
        self, order: Commit, workers: int, check_lease: Callable[[], None]
    ) -> Committed:
        if len(order.shards) > 1:  # Comparing the ranks' files can take minutes.
            plan = await in_thread(merging.plan, order.shards)
        else:
            plan = merging.plan(order.shards)
        check_lease()
        if self._drafted is None or self._drafted.order is not order:
            self._drafted = commits.draft(self._folder, order)
        return commits.commit(self._folder, self._drafted, plan, workers)

    async def gone(self, manifests: Collection[Manifest]) -> set[int]:
        return presence.gone(self._folder, None, manifests)

    async def delete(self, manifest: Manifest) -> None:
        commits.delete(self._folder, manifest)

    async def forget(self, manifest: Manifest) -> None:
        commits.forget(self._folder, manifest)

    async def is_reachable(self) -> bool:
        return False  # The outage was of a URL that the workers read from, which only they know.


class UrlStore(CheckpointStore):
    """Checkpoints at an fsspec URL. What can't be deleted now is tried again at the run's end."""

    def __init__(self, folder: Folder, spec: TrainSpec, on_setback: Listener | None) -> None:
        super().__init__(folder)
        assert spec.storage_url is not None
        self._spec, self._on_setback = spec, on_setback
        self._url = remote.url_of(spec.storage_url, folder.run) or ""
        self._root = Bucket(spec.storage_url, on_setback, STORAGE_BACKOFF if on_setback else ONCE)

    async def survey(self, order: Survey) -> StoredState | None:
        if not (order.is_first or (order.latest and await self.gone([order.latest]))):
            return None
        await in_thread(marker.claim, self._root, self._folder, self._spec)
        return await in_thread(remote.survey, self._url, self._on_setback)

    async def commit(
        self, order: Commit, workers: int, check_lease: Callable[[], None]
    ) -> Committed:
        check_lease()
        return await self._if_owned(remote.commit, order, workers, self._on_setback)

    async def gone(self, manifests: Collection[Manifest]) -> set[int]:
        return await in_thread(presence.gone, self._folder, self._url, manifests)

    async def delete(self, manifest: Manifest) -> None:
        with suppress(OSError):
            await self._if_owned(remote.delete, manifest)

    async def forget(self, manifest: Manifest) -> None:
        with suppress(OSError):
            await self._if_owned(remote.forget, manifest)

    async def is_reachable(self) -> bool:
        with suppress(OSError):
            await in_thread(remote.probe, self._url)
            return True
        return False

    async def clear_debris(self, history: History) -> str | None:
        await super().clear_debris(history)
        try:
            if any(attempt.workers for attempt in history.attempts):
                async with asyncio.timeout(CLEAR_WAIT_S):
                    kept = set(history.checkpoints)
                    await self._if_owned(remote.clear_debris, kept, history.next_index)
        except OSError as error:
            return f"{self._url}: {str(error) or 'it did not answer'}"
        return None

    async def _if_owned(self, work: Callable[..., T], *arguments: object) -> T:
        call = partial(work, self._url, *arguments)
        return await in_thread(marker.if_owned, self._root, self._spec.token, call)
