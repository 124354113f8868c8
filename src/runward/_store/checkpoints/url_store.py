"""Checkpoints at an fsspec URL.

Object stores have no rename. So ranks upload straight to the checkpoint's place, which no other
attempt shares, and the checkpoint exists once its manifest does.
"""

import asyncio
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import msgspec

from runward._core import shards
from runward._core.events import StoredState
from runward._core.group.messages import Commit, Committed, Shard, Survey
from runward._core.history import History
from runward._core.retry import STORAGE_BACKOFF
from runward._model.checkpoints import Manifest
from runward._model.errors import StorageError, StorageOutageError
from runward._model.records import CloneStarted
from runward._model.spec import TrainSpec
from runward._os.threads import in_thread
from runward._store import files
from runward._store.checkpoints import deleted, marker, presence, ranks, remote, transfer
from runward._store.checkpoints.bucket import ONCE, Bucket, Listener, in_parallel, try_within
from runward._store.checkpoints.folder_store import (
    FolderStore,
    clear_staging,
    commit_of_copy,
    free_name,
    new_manifest,
)
from runward._store.checkpoints.inventory import METADATA
from runward._store.checkpoints.remote import inventory_of, key_of, manifest_of
from runward._store.folder import Folder, outside

T = TypeVar("T")

CLEAR_WAIT_S = 30.0
"""A storage outage holds a run's end up no longer than this."""

_ANY_KEY = re.compile(rf"{remote.KEY}|outside_\d{{6,}}")


class UrlStore:
    """The `CheckpointStore` of a URL. What can't be deleted now is tried again at the run's end."""

    def __init__(self, folder: Folder, spec: TrainSpec, on_setback: Listener | None) -> None:
        assert spec.storage_url is not None
        self._folder, self._spec, self._local = folder, spec, FolderStore(folder)
        self._url = remote.url_of(spec.storage_url, folder.run) or ""
        self._patient, self._once = Bucket(self._url, on_setback), Bucket(self._url, backoff=ONCE)
        self._root = Bucket(spec.storage_url, on_setback, STORAGE_BACKOFF if on_setback else ONCE)

    def in_folder(self, *, is_live: bool) -> StoredState:
        return self._local.in_folder(is_live=is_live)

    async def survey(self, order: Survey) -> StoredState | None:
        if not (order.is_first or (order.latest and await self.gone([order.latest]))):
            return None
        await in_thread(marker.claim, self._root, self._folder, self._spec)
        return await in_thread(_survey, self._patient, self._folder)

    def draft(self, order: Commit) -> None:
        """Nothing can be prepared, since an object can't be renamed."""

    async def commit(
        self, order: Commit, workers: int, check_lease: Callable[[], None]
    ) -> Committed:
        check_lease()
        return await self._if_owned(_commit, self._patient, order, workers)

    async def copy(self, clone: CloneStarted, check_lease: Callable[[], None]) -> Manifest | None:
        check_lease()
        return await self._if_owned(_copy, Bucket(self._root.url), self._patient, clone)

    def end_attempt(self, attempt: int) -> None:
        with suppress(OSError):
            clear_staging(self._folder, attempt)

    async def gone(self, manifests: Collection[Manifest]) -> set[int]:
        def look() -> set[int]:
            # With no marker, this host may be looking at another server than the workers' own.
            listed = self._once.files()
            return presence.gone(self._once, manifests if remote.MARKER in listed else (), listed)

        return await in_thread(try_within, look, presence.WAIT_S) or set()

    async def delete(self, manifest: Manifest) -> None:
        with suppress(OSError):
            await self._if_owned(_remove, self._once, key_of(self._url, manifest), manifest)

    async def forget(self, manifest: Manifest) -> None:
        with suppress(OSError):
            await self._if_owned(_remove_inventory, self._once, key := key_of(self._url, manifest))
            await in_thread(self._once.remove, manifest_of(key))

    async def is_reachable(self) -> bool:
        with suppress(OSError):
            await in_thread(self._once.read, remote.MARKER)
            return True
        return False

    async def clear_debris(self, history: History) -> str | None:
        await self._local.clear_debris(history)
        try:
            if any(attempt.workers for attempt in history.attempts):
                async with asyncio.timeout(CLEAR_WAIT_S):
                    kept = set(history.checkpoints)
                    await self._if_owned(_clear_debris, self._once, kept, history.next_index)
        except OSError as error:
            return f"{self._url}: {str(error) or 'it did not answer'}"
        return None

    async def _if_owned(self, work: Callable[..., T], *arguments: object) -> T:
        """A run that has lost its URL commits and deletes nothing more there."""

        def checked() -> T:
            marker.check_owner(self._root, self._spec.token)
            return work(*arguments)

        return await in_thread(checked)


def _survey(bucket: Bucket, folder: Folder) -> StoredState:
    manifests = _manifests(bucket).values()
    lost = presence.gone(bucket, manifests, bucket.files())
    present = tuple(manifest for manifest in manifests if manifest.index not in lost)
    return StoredState(present, cleaned=deleted.of(folder))


def _commit(bucket: Bucket, order: Commit, workers: int) -> Committed:
    is_named = any(shard.name for shard in order.shards)
    taken = {_name_in(bucket, key) for key in _committed(bucket)} if is_named else set()
    name = free_name(order, taken.__contains__)
    manifest = new_manifest(order, name, outside(order.shards[0].path))
    key = key_of(bucket.url, manifest)
    if manifest.location == f"{bucket.url}/checkpoints/{key}":
        transfer.join(bucket, key, order.shards, workers)
    else:
        bucket.write(inventory_of(key, 0), b"{}")
    bucket.write(manifest_of(key), msgspec.json.encode(manifest))
    return Committed(manifest)


def _copy(sweep: Bucket, bucket: Bucket, clone: CloneStarted) -> Manifest | None:
    """The copy's place is the same at every try, so one that was cut short leaves no debris."""
    source = clone.manifest.location
    if not source.startswith(f"{sweep.url}/{clone.donor}/checkpoints/"):  # It is the user's.
        return _commit(bucket, commit_of_copy(clone, Shard(source)), 1).manifest
    place = remote.place_for(bucket.url, clone.manifest.row.report, f"{clone.index:08x}")
    if not transfer.copy(sweep, source, place):
        return None
    order = commit_of_copy(clone, Shard(place))
    manifest = new_manifest(order, order.name, place)
    bucket.write(manifest_of(key_of(bucket.url, manifest)), msgspec.json.encode(manifest))
    return manifest


def _clear_debris(bucket: Bucket, kept: Collection[int], next_index: int) -> None:
    """Remove what was dropped, or never committed. A commit that the journal missed stays."""
    started = set(filter(_ANY_KEY.fullmatch, bucket.names_in("inventory")))
    manifests = _manifests(bucket)
    for key in started - manifests.keys():
        _remove(bucket, key, None)
    for key, manifest in manifests.items():
        if manifest.index not in kept and manifest.index < next_index:
            _remove(bucket, key, manifest)


def _committed(bucket: Bucket) -> list[str]:
    """Return the keys that have a manifest."""
    names = (Path(name) for name in bucket.names_in("manifests"))
    return [name.stem for name in names if name.suffix == ".json" and _ANY_KEY.fullmatch(name.stem)]


def _manifests(bucket: Bucket) -> dict[str, Manifest]:
    """Read the manifests by key, passing over copies and those that are being deleted."""
    keys = _committed(bucket)
    found = zip(keys, in_parallel(lambda key: _read_manifest(bucket, key), keys), strict=True)
    return {key: read for key, read in found if read and key_of(bucket.url, read) == key}


def _read_manifest(bucket: Bucket, key: str) -> Manifest | None:
    data = bucket.read(file := manifest_of(key))
    try:
        return None if data is None else msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise StorageError(
            f"{bucket.url}/{file} is damaged ({error}). Delete it to go on without that checkpoint"
        ) from None


@lru_cache(maxsize=100_000)
def _name_in(bucket: Bucket, key: str) -> str | None:
    manifest = _read_manifest(bucket, key)
    return manifest.name if manifest else None


def _remove(bucket: Bucket, key: str, manifest: Manifest | None) -> None:
    """Remove what the ranks' inventories name. A copy that a person put back has none."""
    root = f"checkpoints/{key}"
    found = bucket.files(root)
    if manifest and not manifest.inventoried:
        bucket.write(inventory_of(key, 0), msgspec.json.encode(dict.fromkeys(found, "")))
    inventories = remote.read_inventories(bucket, key)
    if inventories:
        bucket.remove(manifest_of(key))
        ours = {METADATA, ranks.INDEX}
        for rank, names in inventories.items():
            ours.update(names, (shards.aside(rank, name) for name in names))
        if manifest is None:
            try:
                bucket.abort_uploads(root, ours)
            except StorageOutageError:
                raise
            except StorageError:  # Keys that may write needn't be allowed to list uploads.
                pass
        doomed = [name for name in found if name in ours or files.is_draft(Path(name).name)]
        bucket.remove_all(root, doomed, ours)
    _remove_inventory(bucket, key)


def _remove_inventory(bucket: Bucket, key: str) -> None:
    bucket.remove_all(root := f"inventory/{key}", bucket.files(root))
