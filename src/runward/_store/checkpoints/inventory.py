"""Which files in `checkpoints/` are runward's. It deletes no others.

A checkpoint's inventory is written before its first file arrives, and removed after its last.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress

from runward._core.shards import RANKS, folders_of
from runward._store import caches, files
from runward._store.folder import Folder

METADATA = ".metadata.json"
"""`Checkpoint.set_metadata` can add this file at any time."""


def write(folder: Folder, checkpoint: str, names: Iterable[str]) -> None:
    """The file isn't flushed: if a power cut takes it, the checkpoint is merely never deleted."""
    path = f"{folder.inventory}/{checkpoint}.json"
    files.write_new(path, [json.dumps(list(names)).encode()], durably=False)


def read(folder: Folder, checkpoint: str) -> list[str]:
    caches.revalidate(path := folder.inventory / f"{checkpoint}.json")
    try:
        return list(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return []


def has(folder: Folder, checkpoint: str) -> bool:
    return caches.exists(f"{folder.inventory}/{checkpoint}.json")


def checkpoints(folder: Folder) -> set[str]:
    return {name[:-5] for name in files.names_in(folder.inventory) if name.endswith(".json")}


def remove_files(folder: Folder, checkpoint: str) -> None:
    """Files that can't be removed now stay in the inventory, and are tried again later."""
    with suppress(OSError):
        if names := read(folder, checkpoint):
            _remove(f"{folder.checkpoints}/{checkpoint}", names)
        forget(folder, checkpoint)


def forget(folder: Folder, checkpoint: str) -> None:
    """Give up the claim to the checkpoint's folder, and remove the ranks' views of it."""
    if views := files.names_in(folder.views):
        names = read(folder, checkpoint)
        own = [n.split("/", 2)[2] for n in names if n.startswith(RANKS) and n.count("/") > 1]
        for rank in views:
            _remove(f"{folder.views}/{rank}/{checkpoint}", [*names, *own])
    (folder.inventory / f"{checkpoint}.json").unlink(missing_ok=True)


def _remove(root: str, names: list[str]) -> None:
    """No link is followed. A folder that holds anything else stays."""
    if os.path.islink(root) or not os.path.isdir(root):
        return
    for name in {*names, METADATA}.intersection(files.names_below(root)):
        if not name.endswith("/"):
            with suppress(FileNotFoundError):
                os.unlink(f"{root}/{name}")
    inner = {folder for name in names for folder in folders_of(name)}
    for folder in (*sorted(inner, reverse=True), ""):
        if not any(os.path.islink(f"{root}/{outer}") for outer in folders_of(folder)):
            with suppress(OSError):
                os.rmdir(f"{root}/{folder}")
