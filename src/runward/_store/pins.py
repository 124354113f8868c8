"""Keeping a checkpoint's files while some process reads them.

A reader makes its pin and then looks for the manifest. Retention deletes the manifest and then
looks for pins. So at least one sees the other, and whoever is last to leave removes the files.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from runward._store import files
from runward._store.folder import Folder, is_run
from runward._store.holder import Holder


def owner_of(path: Path) -> Folder | None:
    """The run in whose `checkpoints` folder this is, if any."""
    if path.parts[-2:-1] != ("checkpoints",):
        return None
    run = path.parent.parent
    return Folder(run) if is_run(run) or is_run(run.parent) else None


def manifest_path(folder: Folder, name: str) -> Path:
    return folder.manifests / f"{name}.json"


@contextmanager
def pinned(path: Path) -> Iterator[None]:
    folder, pin = owner_of(path), None
    if folder is not None:
        holder = Holder.here()
        pin = folder.manifests / f"{path.name}.{holder.token}.pin"
        with suppress(OSError):  # Another user's run can be read, but not pinned.
            files.replace(pin, msgspec.json.encode(holder))
    try:
        if not (manifest_path(folder, path.name) if folder else path).exists():
            raise FileNotFoundError(f"there is no checkpoint at {path}; it may have been deleted")
        yield
    finally:
        if folder is not None and pin is not None and pin.exists():
            pin.unlink()
            remove_if_unused(folder, path.name)


def being_read(folder: Folder) -> set[str]:
    """The names of the pinned checkpoints. The pins of readers that have died are removed."""
    names = set()
    for entry in files.names_in(folder.manifests):
        if entry.endswith(".pin"):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                pin = folder.manifests / entry
                if msgspec.json.decode(pin.read_bytes(), type=Holder).is_dead:
                    pin.unlink()
                else:
                    names.add(entry.rsplit(".", 2)[0])
    return names


def remove_if_unused(folder: Folder, name: str) -> None:
    """Remove a checkpoint's files, if it has neither a manifest nor a reader."""
    if not manifest_path(folder, name).exists() and name not in being_read(folder):
        files.remove_tree(folder.checkpoints / name)
