"""Committing and deleting checkpoints. The manifest, written last and deleted first, decides."""

import filecmp
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from runward._core.checkpoints import Manifest
from runward._core.errors import JournalError
from runward._core.events import Found
from runward._core.group.messages import Commit, Committed, Shard
from runward._store import files
from runward._store.folder import Folder, is_url, outside
from runward._store.metrics import last_row
from runward._store.pins import being_read, manifest_path, remove_if_unused


class Drafted(NamedTuple):
    """A manifest that is on disk, and not yet in its place.

    Ranks wait for `commit`, so what it needs is worked out here, while they still copy.
    """

    order: Commit
    manifest: Manifest
    path: Path
    place: Path
    target: Path
    """The checkpoint's folder."""


def draft(folder: Folder, order: Commit) -> Drafted:
    files.make_folder(folder.manifests, durably=True)
    files.make_folder(folder.checkpoints, durably=True)
    name, first = _free_name(folder, order), order.shards[0]
    location = outside(first.path) if first.external else f"{folder.checkpoints.name}/{name}"
    manifest = Manifest(order.index, name, location, order.row, order.validation)
    place = manifest_path(folder, name)
    path = files.draft_of(place)
    files.write_new(path, [msgspec.json.encode(manifest)])
    return Drafted(order, manifest, path, place, folder.checkpoints / name)


def commit(folder: Folder, drafted: Drafted) -> Committed:
    """Join shards that are already on disk. No file is copied."""
    shards, target = drafted.order.shards, drafted.target
    clashes: list[Path] = []
    if not shards[0].external:
        first, *others = _without_stale_copies(shards)
        os.rename(first, target)
        touched = [folder.checkpoints]
        for shard in others:
            _merge(shard, target, touched, clashes)
            _remove_emptied(shard)
        for directory in dict.fromkeys(touched):
            files.sync(directory)
    os.rename(drafted.path, drafted.place)
    files.sync(folder.manifests)
    told = sorted({str(clash.relative_to(target)) for clash in clashes})[:5]
    return Committed(drafted.manifest, tuple(told))


def _without_stale_copies(shards: Sequence[Shard]) -> list[str]:
    """Of ranks that copy one folder, only the last is sure to have seen everyone's files."""
    by_age = sorted(shards, key=lambda shard: shard.taken_at)
    newest = {shard.source: shard.path for shard in by_age}
    for shard in shards:
        if shard.path != newest[shard.source]:
            files.remove_tree(Path(shard.path))
    return list(dict.fromkeys(newest[shard.source] for shard in shards))


def _free_name(folder: Folder, order: Commit) -> str:
    """The name that was asked for, with a number if that is taken: nothing is overwritten."""
    asked = order.name
    names = itertools.chain([asked], (f"{asked}-{n}" for n in itertools.count(order.index)))
    return next(
        name
        for name in names
        if not os.path.exists(f"{folder.checkpoints}/{name}")
        and not manifest_path(folder, name).exists()
    )


def _merge(source: str, target: Path, touched: list[Path], clashes: list[Path]) -> None:
    touched.append(target)
    for name in os.listdir(source):
        # With thousands of shards, making `Path`s would cost as much as the system calls.
        here, there = f"{source}/{name}", f"{target}/{name}"
        if not os.path.exists(there):
            os.rename(here, there)
        elif os.path.isdir(here) and os.path.isdir(there):
            _merge(here, Path(there), touched, clashes)
        elif not _look_alike(Path(here), Path(there)):
            clashes.append(Path(there))


def _remove_emptied(shard: str) -> None:
    """It is most often empty, and then one call does what takes `remove_tree` many."""
    try:
        os.rmdir(shard)
    except OSError:
        files.remove_tree(Path(shard))


def _look_alike(one: Path, other: Path) -> bool:
    """Reading two copies of a large model would hold up every rank, so those go by size."""
    size = one.stat().st_size
    if size != other.stat().st_size:
        return False
    return size > 64 * 1024 * 1024 or filecmp.cmp(one, other, shallow=False)


def delete(folder: Folder, manifest: Manifest) -> None:
    """Files outside the run are the user's, and are only forgotten."""
    manifest_path(folder, manifest.name).unlink(missing_ok=True)
    remove_if_unused(folder, manifest.name)


def clear_debris(folder: Folder) -> None:
    """Remove what was half written or half deleted. None of the run's workers may be alive."""
    files.remove_tree(folder.staging)
    entries = set(files.names_in(folder.manifests))
    for name in set(files.names_in(folder.checkpoints)) - being_read(folder):
        if manifest_path(folder, name).name not in entries:
            remove_if_unused(folder, name)
    for name in entries:
        if name.endswith(".draft"):
            (folder.manifests / name).unlink(missing_ok=True)


def survey(folder: Folder) -> Found:
    """See what a dead agent or controller left, and clear its debris."""
    clear_debris(folder)
    return look(folder)


def look(folder: Folder) -> Found:
    """This is safe while the run's workers live."""
    manifests = [
        _read_manifest(folder.manifests / name)
        for name in files.names_in(folder.manifests)
        if name.endswith(".json")
    ]
    present = tuple(
        manifest
        for manifest in manifests
        if is_url(manifest.location) or os.path.isdir(folder.locate(manifest.location))
    )
    return Found(present, last_row(folder.metrics(0)))


def _read_manifest(path: Path) -> Manifest:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Manifest)
    except msgspec.DecodeError as error:
        message = f"{path} is damaged ({error}). Delete it to go on without that checkpoint."
        raise JournalError(message) from None
