"""Pins: files that stop a checkpoint from being removed while a process reads it.

A reader makes its pin and then looks for the manifest. Retention deletes the manifest and then
looks for pins. So at least one sees the other, and whoever is last to leave removes the files.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from runward._store import caches, files
from runward._store.checkpoints import inventory
from runward._store.folder import Folder, is_run
from runward._store.holder import Holder


def owner_of(path: Path) -> tuple[Folder, str] | None:
    """Return the run and the name of the checkpoint that a path, or a rank's view, is part of."""
    parts = path.parts
    for at, part in enumerate(parts):
        depth = {"checkpoints": 1, "views": 2}.get(part)
        if depth and at + depth < len(parts):
            run = Path(*parts[:at])
            if is_run(run) or is_run(run.parent):
                return Folder(run), parts[at + depth]
    return None


def manifest_path(folder: Folder, name: str) -> Path:
    return folder.manifests / f"{name}.json"


@contextmanager
def pinned(path: Path) -> Iterator[None]:
    """Keep retention from removing the checkpoint at `path` until the block ends."""
    owner, pin = owner_of(path), None
    if owner is not None:
        holder = Holder.here()
        pin = owner[0].manifests / f"{owner[1]}.{holder.token}.pin"
        with suppress(OSError):  # Another user's run can be read, but not pinned.
            files.replace(pin, msgspec.json.encode(holder))
    try:
        # With neither a manifest nor an inventory, it is a person's own folder.
        is_deleted = owner and not caches.exists(manifest_path(*owner)) and inventory.has(*owner)
        if is_deleted or not caches.exists(path):
            raise FileNotFoundError(f"there is no checkpoint at {path}; it may have been deleted")
        yield
    finally:
        if owner is not None and pin is not None and pin.exists():
            pin.unlink()
            remove_if_unused(*owner)


def being_read(folder: Folder) -> set[str]:
    """Return the names of the pinned checkpoints, and remove the pins of dead readers."""
    names = set()
    for entry in files.names_in(folder.manifests):
        if entry.endswith(".pin"):
            with suppress(FileNotFoundError, IsADirectoryError, msgspec.DecodeError):
                pin = folder.manifests / entry
                if msgspec.json.decode(pin.read_bytes(), type=Holder).is_dead:
                    pin.unlink()
                else:
                    names.add(entry.rsplit(".", 2)[0])
    return names


def remove_if_unused(folder: Folder, name: str) -> None:
    """Remove a checkpoint's files, if it has neither a manifest nor a reader."""
    if not caches.exists(manifest_path(folder, name)) and name not in being_read(folder):
        inventory.remove_files(folder, name)
