"""Committing and deleting checkpoints. The manifest, written last and deleted first, decides."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from runward._core.events import StoredState
from runward._core.group.messages import Commit, Committed
from runward._model.checkpoints import Manifest
from runward._model.errors import JournalError
from runward._store import files
from runward._store.checkpoints import inventory, merging
from runward._store.checkpoints.pins import being_read, manifest_path, remove_if_unused
from runward._store.folder import Folder, is_url, outside
from runward._store.metrics import last_row

_STAGED = re.compile(r"\d+-\d+(-own-\d+)?(-rank-\d+)?|copy-report_\d+_[0-9a-f]{8}-rank-\d+")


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
    for needed in (folder.manifests, folder.checkpoints, folder.inventory):
        files.make_folder(needed, durably=True)
    name, first = _free_name(folder, order), order.shards[0]
    location = outside(first.path) if first.external else f"{folder.checkpoints.name}/{name}"
    manifest = Manifest(order.index, name, location, order.row, order.validation, inventoried=True)
    place = manifest_path(folder, name)
    path = files.draft_of(place)
    files.write_new(path, [msgspec.json.encode(manifest)])
    return Drafted(order, manifest, path, place, folder.checkpoints / name)


def commit(folder: Folder, drafted: Drafted, plan: merging.Plan, workers: int) -> Committed:
    """Join shards that are already on disk."""
    shards = drafted.order.shards
    if os.path.lexists(drafted.target):  # A person took the name while the ranks copied.
        drafted.path.unlink()
        drafted = draft(folder, drafted.order)
    # In an inventory, "/" is the folder itself, which may be all that the ranks saved.
    names = [] if shards[0].external else plan.names or ["/"]
    inventory.write(folder, drafted.manifest.name, names)
    if not shards[0].external:
        merging.join(plan, drafted.target, workers)
        if len(plan.folders) > 1:
            merging.discard(shards, plan)
    os.rename(drafted.path, drafted.place)
    files.sync(folder.manifests)
    return Committed(drafted.manifest)


def _free_name(folder: Folder, order: Commit) -> str:
    """The name that was asked for, with a number if that is taken: nothing is overwritten."""
    asked = order.name
    names = itertools.chain([asked], (f"{asked}-{n}" for n in itertools.count(order.index)))
    return next(
        name
        for name in names
        if not os.path.lexists(f"{folder.checkpoints}/{name}")
        and not manifest_path(folder, name).exists()
    )


def delete(folder: Folder, manifest: Manifest) -> None:
    """Files outside the run are the user's, and so is a copy that was put back after a deletion."""
    name = manifest.name
    if not manifest.inventoried and manifest_path(folder, name).exists():
        files.make_folder(folder.inventory)
        is_inside = manifest.location == f"{folder.checkpoints.name}/{name}"
        found = files.names_below(f"{folder.checkpoints}/{name}") or ["/"]
        inventory.write(folder, name, found if is_inside else [])
    if inventory.has(folder, name):
        manifest_path(folder, name).unlink(missing_ok=True)
        remove_if_unused(folder, name)


def forget(folder: Folder, manifest: Manifest) -> None:
    """For a checkpoint that is gone. Should its files come back, they are the user's."""
    inventory.forget(folder, manifest.name)
    manifest_path(folder, manifest.name).unlink(missing_ok=True)


def is_there(folder: Folder, manifest: Manifest) -> bool:
    """False once a person has deleted its manifest, its folder or everything in the folder."""
    try:
        os.stat(f"{folder.manifests}/{manifest.name}.json")
        if is_url(manifest.location):
            return True
        with os.scandir(folder.locate(manifest.location)) as entries:
            return any(entries) or inventory.read(folder, manifest.name) in ([], ["/"])
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:  # Not being able to look is no sign of a deletion.
        return True


def clear_staging(folder: Folder) -> None:
    for name in files.names_in(folder.staging):
        if _STAGED.fullmatch(name) or files.is_draft(name):
            files.remove_tree(folder.staging / name)
    with suppress(OSError):
        folder.staging.rmdir()


def clear_debris(folder: Folder) -> None:
    """Remove what was half written or half deleted. None of the run's workers may be alive."""
    clear_staging(folder)
    entries = set(files.names_in(folder.manifests))
    for name in inventory.checkpoints(folder) - being_read(folder):
        if manifest_path(folder, name).name not in entries:
            remove_if_unused(folder, name)
    for name in filter(files.is_draft, entries):
        (folder.manifests / name).unlink(missing_ok=True)
    for rank in files.names_in(folder.views):
        for name in filter(files.is_draft, files.names_in(folder.views / rank)):
            files.remove_tree(folder.views / rank / name)


def survey(folder: Folder) -> StoredState:
    """See what a dead agent or controller left, and clear its debris."""
    clear_debris(folder)
    return look(folder)


def look(folder: Folder) -> StoredState:
    """This is safe while the run's workers live."""
    names = (name[:-5] for name in files.names_in(folder.manifests) if name.endswith(".json"))
    manifests = filter(None, (_read_manifest(folder, name) for name in names))
    present = tuple(manifest for manifest in manifests if is_there(folder, manifest))
    return StoredState(present, last_row(folder.metrics(0)))


def _read_manifest(folder: Folder, name: str) -> Manifest | None:
    """None for a person's file, such as a copy of a manifest under another name."""
    path = manifest_path(folder, name)
    try:
        manifest = msgspec.json.decode(path.read_bytes(), type=Manifest)
    except (msgspec.DecodeError, IsADirectoryError) as error:
        if not (inventory.has(folder, name) or re.fullmatch(r"checkpoint_\d{6}", name)):
            return None
        message = f"{path} is damaged ({error}). Delete it to go on without that checkpoint."
        raise JournalError(message) from None
    return manifest if manifest.name == name else None
