"""Committing and deleting checkpoints. The manifest, written last and deleted first, decides."""

import filecmp
import itertools
from collections.abc import Sequence
from pathlib import Path

import msgspec

from runward._core.checkpoints import Manifest
from runward._core.errors import JournalError
from runward._core.events import Found
from runward._core.group.messages import Commit, Committed, Shard
from runward._store import files
from runward._store.folder import Folder
from runward._store.metrics import last_row
from runward._store.pins import manifest_path, remove_if_unused


def commit(folder: Folder, order: Commit) -> Committed:
    """Join shards that are already on disk. No file is copied."""
    files.make_folder(folder.manifests, durably=True)
    files.make_folder(folder.checkpoints, durably=True)
    name = _free_name(folder, order)
    first, *others = _without_stale_copies(order.shards)
    clashes: list[Path] = []
    touched = [folder.checkpoints]
    target = folder.checkpoints / name
    if order.shards[0].external:
        location = f"file://{first}"
    else:
        location = f"{folder.checkpoints.name}/{name}"
        first.rename(target)
        for shard in others:
            _merge(shard, target, touched, clashes)
            files.remove_tree(shard)
    manifest = Manifest(order.index, name, location, order.row, order.validation)
    path = manifest_path(folder, name)
    draft = files.draft_of(target)  # Flushing it there does most of the work of flushing the move.
    files.write_new(draft, [msgspec.json.encode(manifest)])
    for directory in dict.fromkeys(touched):
        files.sync(directory)
    draft.rename(path)
    files.sync(folder.manifests)
    return Committed(manifest, tuple(sorted({str(c.relative_to(target)) for c in clashes})[:5]))


def _without_stale_copies(shards: Sequence[Shard]) -> list[Path]:
    """Of ranks that copy one folder, only the last is sure to have seen everyone's files."""
    by_age = sorted(shards, key=lambda shard: shard.taken_at)
    newest = {shard.source: shard.path for shard in by_age}
    for shard in shards:
        if shard.path != newest[shard.source]:
            files.remove_tree(Path(shard.path))
    return list(dict.fromkeys(Path(newest[shard.source]) for shard in shards))


def _free_name(folder: Folder, order: Commit) -> str:
    """The name that was asked for, with a number if that is taken: nothing is overwritten."""
    asked = next(filter(None, (s.name for s in order.shards)), f"checkpoint_{order.index:06d}")
    names = itertools.chain([asked], (f"{asked}-{n}" for n in itertools.count(order.index)))
    return next(
        name
        for name in names
        if not (folder.checkpoints / name).exists() and not manifest_path(folder, name).exists()
    )


def _merge(source: Path, target: Path, touched: list[Path], clashes: list[Path]) -> None:
    touched.append(target)
    for entry in list(source.iterdir()):
        there = target / entry.name
        if not there.exists():
            entry.rename(there)
        elif entry.is_dir() and there.is_dir():
            _merge(entry, there, touched, clashes)
        elif not _look_alike(entry, there):
            clashes.append(there)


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
    for name in files.names_in(folder.checkpoints):
        if manifest_path(folder, name).name not in entries:
            remove_if_unused(folder, name)
    for directory in (folder.checkpoints, folder.manifests):
        for draft in filter(Path.is_file, directory.glob(".*.draft")):
            draft.unlink(missing_ok=True)


def survey(folder: Folder) -> Found:
    """See what a dead agent or controller left, and clear its debris."""
    clear_debris(folder)
    manifests = [
        _read_manifest(folder.manifests / name)
        for name in files.names_in(folder.manifests)
        if name.endswith(".json")
    ]
    present = tuple(m for m in manifests if folder.locate(m.location).is_dir())
    return Found(present, last_row(folder.metrics(0)))


def _read_manifest(path: Path) -> Manifest:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Manifest)
    except msgspec.DecodeError as error:
        message = f"{path} is damaged ({error}). Delete it to go on without that checkpoint."
        raise JournalError(message) from None
