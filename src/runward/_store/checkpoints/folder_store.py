"""Checkpoints in the run's folder. One exists exactly while its manifest does."""

import itertools
import math
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from runward._core.events import StoredState
from runward._core.group.messages import Commit, Committed, Shard, Survey
from runward._core.history import History
from runward._model.checkpoints import Manifest
from runward._model.errors import JournalError
from runward._model.records import CloneStarted
from runward._os.threads import in_thread
from runward._store import caches, files
from runward._store.checkpoints import deleted, inventory, merging, presence, ranks
from runward._store.checkpoints.pins import being_read, manifest_path, pinned, remove_if_unused
from runward._store.folder import Folder, outside
from runward._store.metrics import last_row

_STAGED = re.compile(
    r"(?P<attempt>\d+)-\d+(-own-\d+|-state-\d+-\d+)?(-rank-\d+)?|copy-report_\d+_[0-9a-f]{8}-rank-\d+"
)


class _DraftManifest(NamedTuple):
    """A manifest that is written while the ranks copy, so that they wait only for its renaming."""

    order: Commit
    manifest: Manifest
    path: Path
    final_path: Path
    checkpoint_folder: Path


class FolderStore:
    """The `CheckpointStore` of a folder. A commit renames the ranks' staged files into place."""

    def __init__(self, folder: Folder, *, sees_outside: bool = True) -> None:
        self._folder = folder
        self._is_there = partial(presence.is_in_folder, folder, sees_outside=sees_outside)
        self._draft: _DraftManifest | None = None
        self._has_flushed_folders = False

    def in_folder(self, *, is_live: bool) -> StoredState:
        folder = self._folder
        if not is_live:
            self._clear_debris()
        names = (name[:-5] for name in files.names_in(folder.manifests) if name.endswith(".json"))
        manifests = filter(None, map(self._read_manifest, names))
        present = tuple(filter(self._is_there, manifests))
        return StoredState(present, last_row(folder.metrics(0)), deleted.of(folder))

    async def survey(self, order: Survey) -> StoredState | None:
        is_needed = order.after_loss or (order.latest and await self.gone([order.latest]))
        return self.in_folder(is_live=False) if is_needed else None

    def draft(self, order: Commit) -> None:
        with suppress(OSError):  # The commit will try again, and raise.
            self._draft = self._write_draft(order)

    async def commit(
        self, order: Commit, workers: int, check_lease: Callable[[], None]
    ) -> Committed:
        shards, draft = order.shards, self._draft
        # Comparing several ranks' files can take minutes.
        merge = await in_thread(merging.plan, shards) if len(shards) > 1 else merging.plan(shards)
        if draft is None or draft.order is not order:
            draft = self._write_draft(order)
        elif os.path.lexists(draft.checkpoint_folder):  # A person has taken the name meanwhile.
            draft.path.unlink()
            draft = self._write_draft(order)
        # A successor removes drafts before it lists manifests, so it can't miss the rename below.
        check_lease()
        inventory.write(self._folder, draft.manifest.name, merge.names if merge else [])
        if merge:
            merge.perform(draft.checkpoint_folder, workers)
        os.rename(draft.path, draft.final_path)
        files.sync(self._folder.manifests)
        return Committed(draft.manifest)

    async def copy(self, clone: CloneStarted, check_lease: Callable[[], None]) -> Manifest | None:
        source = self._folder.of(clone.donor).locate(clone.manifest.location)
        is_external = "://" in clone.manifest.location  # It is the user's, and is never deleted.
        staged = source if is_external else f"{self._folder.staging}/0-{clone.index}"
        try:
            if not is_external:
                await in_thread(_link_files, Path(source), Path(staged))
        except FileNotFoundError:
            return None
        order = commit_of_copy(clone, Shard(staged, external=is_external))
        return (await self.commit(order, 1, check_lease)).manifest

    def end_attempt(self, attempt: int) -> None:
        with suppress(OSError):
            clear_staging(self._folder, attempt)

    async def gone(self, manifests: Collection[Manifest]) -> set[int]:
        return {each.index for each in manifests if not self._is_there(each)}

    async def delete(self, manifest: Manifest) -> None:
        folder, name = self._folder, manifest.name
        if not manifest.inventoried and manifest_path(folder, name).exists():
            files.make_folder(folder.inventory)
            is_inside = manifest.location == f"{folder.checkpoints.name}/{name}"
            found = files.names_below(f"{folder.checkpoints}/{name}") or ["/"]
            inventory.write(folder, name, found if is_inside else [])
        if inventory.has(folder, name):  # A copy that a person put back has none, and is theirs.
            manifest_path(folder, name).unlink(missing_ok=True)
            remove_if_unused(folder, name)

    async def forget(self, manifest: Manifest) -> None:
        inventory.forget(self._folder, manifest.name)
        manifest_path(self._folder, manifest.name).unlink(missing_ok=True)

    async def is_reachable(self) -> bool:
        return False  # The outage was of a URL that the workers read from, which only they know.

    async def clear_debris(self, history: History) -> None:
        self._clear_debris()

    def _clear_debris(self) -> None:
        """None of the run's workers may be alive."""
        folder = self._folder
        for name in filter(files.is_draft, files.names_in(folder.manifests)):
            (folder.manifests / name).unlink(missing_ok=True)  # An earlier lead can't commit now.
        clear_staging(folder)
        entries = set(files.names_in(folder.manifests))
        for name in inventory.checkpoints(folder) - being_read(folder):
            if manifest_path(folder, name).name not in entries:
                remove_if_unused(folder, name)
        for rank in files.names_in(folder.views):
            for name in filter(files.is_draft, files.names_in(folder.views / rank)):
                files.remove_tree(folder.views / rank / name)

    def _write_draft(self, order: Commit) -> _DraftManifest:
        folder, first = self._folder, order.shards[0]
        for needed in (folder.manifests, folder.checkpoints, folder.inventory):
            files.make_folder(needed)
        if not self._has_flushed_folders:  # A rank may have made the trial's, and not flushed.
            files.sync_up_to(folder.path, folder.root)
            self._has_flushed_folders = True
        name = free_name(order, self._is_taken)
        location = outside(first.path) if first.external else f"{folder.checkpoints.name}/{name}"
        manifest, final_path = new_manifest(order, name, location), manifest_path(folder, name)
        files.write_new(path := files.draft_of(final_path), [msgspec.json.encode(manifest)])
        return _DraftManifest(order, manifest, path, final_path, folder.checkpoints / name)

    def _is_taken(self, name: str) -> bool:
        caches.revalidate(path := f"{self._folder.checkpoints}/{name}")
        return os.path.lexists(path) or caches.exists(manifest_path(self._folder, name))

    def _read_manifest(self, name: str) -> Manifest | None:
        """Return None for a person's file, such as a copy of a manifest under another name."""
        caches.revalidate(path := manifest_path(self._folder, name))
        try:
            manifest = msgspec.json.decode(path.read_bytes(), type=Manifest)
        except (msgspec.DecodeError, IsADirectoryError) as error:
            if not (inventory.has(self._folder, name) or re.fullmatch(r"checkpoint_\d{6}", name)):
                return None
            message = f"{path} is damaged ({error}). Delete it to go on without that checkpoint."
            raise JournalError(message) from None
        return manifest if manifest.name == name else None


def _link_files(source: Path, target: Path) -> None:
    """Hard links are safe here, since nothing writes to a committed checkpoint's files."""
    with pinned(source):
        names = files.without_drafts(files.names_below(source))
        files.remove_tree(target)
        ranks.link(source, files.make_folder(target), {name: name for name in names})
    files.seal_tree(target)


def commit_of_copy(clone: CloneStarted, shard: Shard) -> Commit:
    row = replace(clone.manifest.row, attempt=clone.attempt - 1)
    return Commit(clone.index, (replace(shard, state=clone.manifest.state),), row, None)


def free_name(order: Commit, is_taken: Callable[[str], bool]) -> str:
    """Return the name that was asked for, with a number if it is taken: nothing is overwritten."""
    numbered = (f"{order.name}-{n}" for n in itertools.count(order.index))
    return next(itertools.filterfalse(is_taken, itertools.chain([order.name], numbered)))


def new_manifest(order: Commit, name: str, location: str) -> Manifest:
    return Manifest(order.index, name, location, order.row, order.validation, True, order.state)


def clear_staging(folder: Folder, up_to_attempt: float = math.inf) -> None:
    """Later attempts' files are spared, since an agent that was replaced may get this far."""
    for name in files.names_in(folder.staging):
        staged = _STAGED.fullmatch(name)
        if (staged and int(staged["attempt"] or 0) <= up_to_attempt) or files.is_draft(name):
            files.remove_tree(folder.staging / name)
    with suppress(OSError):
        folder.staging.rmdir()
