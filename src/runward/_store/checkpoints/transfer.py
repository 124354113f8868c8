"""Sending a rank's files to a checkpoint's URL, and fetching a checkpoint from there.

Rank 0 sends its files to their plain names, and each other rank to a folder of its own. The commit
then moves them, within the storage, to where `_core.shards` puts them.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from runward._core import shards
from runward._core.group.messages import Shard
from runward._model.errors import StorageError
from runward._store import files
from runward._store.checkpoints import ranks
from runward._store.checkpoints.bucket import Bucket, in_parallel
from runward._store.checkpoints.remote import (
    PLACE,
    had_files,
    inventory_of,
    manifest_of,
    read_inventories,
)

MAX_SENDINGS = 3
"""A file that changes while it is sent is sent this many times at most."""

RESERVED = (
    f"has {shards.RANKS} in it, with other ranks' files of an earlier checkpoint. Report a folder "
    "without that, such as a copy of get_checkpoint()"
)
_VANISHED = "vanished"
"""The version of a file that was gone before it could be sent."""


def _sent_to(rank: int, name: str) -> str:
    return shards.aside(rank, name) if rank else name


def upload(source: Path, place: str, rank: int, *, is_alone: bool = False) -> None:
    """Ranks may share `source`, so one may send a file that another is still writing.

    The files of a rank that `is_alone` are compared with none, and so aren't read for a digest.
    """
    url, _, key = place.rpartition("/checkpoints/")
    if (source / shards.RANKS).exists():
        raise StorageError(f"the reported checkpoint {RESERVED}")
    names, run, bucket = list(_names_in(source)), Bucket(url), Bucket(place)
    for name in names:
        for odd in ("?versionId=", "\\"):  # s3fs cuts the name short; some servers make it "/".
            if odd in name:
                raise StorageError(f"a file at a URL can't have '{odd}' in its name: {name}")
    versions = dict.fromkeys(names, "")
    run.write(inventory_of(key, rank), json.dumps(versions).encode())
    for name in names:
        if not name.endswith("/"):
            versions[name] = _send(source / name, bucket, _sent_to(rank, name), not is_alone)
    if not is_alone:
        run.write(inventory_of(key, rank), json.dumps(versions).encode())


def _send(file: Path, bucket: Bucket, name: str, digested: bool) -> str:
    for _ in range(MAX_SENDINGS):
        if (before := _stamp(file)) is None:
            return _VANISHED
        version = ""
        try:
            bucket.put(file, name)
            if digested:
                from hashlib import file_digest  # It loads OpenSSL, which few workers need.

                with file.open("rb") as opened:
                    version = file_digest(opened, "sha256").hexdigest()
        except (StorageError, FileNotFoundError):
            if _stamp(file) == before:
                raise
        if _stamp(file) == before:
            return version
    raise StorageError(f"{file} keeps changing, so it can't be part of a checkpoint")


def _names_in(folder: Path, prefix: str = "") -> Iterator[str]:
    """Like `files.names_below`, but links to folders are followed."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                inner = f"{prefix}{entry.name}/"
                yield from list(_names_in(Path(entry), inner)) or [inner]
            else:
                yield prefix + entry.name


def _stamp(file: Path) -> tuple[int, int] | None:
    """Return a file's size and time, or None if it is gone, as a temporary file may be."""
    try:
        with file.open("rb") as opened:
            status = os.fstat(opened.fileno())
    except FileNotFoundError:
        if os.path.lexists(file):
            raise
        return None
    return status.st_size, status.st_mtime_ns


def join(run: Bucket, key: str, sent: Sequence[Shard], workers: int) -> None:
    """Put the ranks' files in their places, and remove stale and identical copies."""
    inventories, root = read_inventories(run, key), f"checkpoints/{key}"
    if lost := [shard.rank for shard in sent if shard.rank not in inventories]:
        raise StorageError(f"{run.url}/{inventory_of(key, lost[0])} was deleted during an upload")
    carrier = {rank: shard.rank for rank, shard in shards.carriers(sent).items()}
    saved = {
        rank: {name: version for name, version in inventories[by].items() if version != _VANISHED}
        for rank, by in carrier.items()
    }
    stored, own = shards.arrange(saved)
    copies = {_sent_to(r, name): v for r in inventories for name, v in inventories[r].items()}
    moves, needed = {}, set()
    for place, (rank, name) in stored.items():
        source = place if copies.get(place) == saved[rank][name] else _sent_to(carrier[rank], name)
        needed.add(source)
        if source != place and not name.endswith("/"):
            moves[source] = place
    surplus = [name for name in copies.keys() - needed if not name.endswith("/")]
    run.remove_all(root, surplus)
    in_parallel(lambda source: run.move(f"{root}/{source}", f"{root}/{moves[source]}"), moves)
    run.remove_empty_folders(root, moves)
    if own:
        run.write(f"{root}/{ranks.INDEX}", ranks.Index(workers, own).encode())
    if empty := [place for place in stored if place.endswith("/")]:
        run.write(_empty_folders_of(key), json.dumps(empty).encode())


def copy(sweep: Bucket, source: str, target: str) -> bool:
    """Copy a checkpoint to another trial's place. Returns False if the original is gone."""
    (old, old_key), (new, key) = (
        place.removeprefix(f"{sweep.url}/").split("/checkpoints/") for place in (source, target)
    )
    names = files.without_drafts(sweep.files(f"{old}/checkpoints/{old_key}"))
    is_emptied = not names and had_files(Bucket(f"{sweep.url}/{old}"), old_key)
    if is_emptied or sweep.read(f"{old}/{manifest_of(old_key)}") is None:
        return False
    sweep.write(f"{new}/{inventory_of(key, 0)}", json.dumps(dict.fromkeys(names, "")).encode())
    places = {f"{old}/checkpoints/{old_key}/{n}": f"{new}/checkpoints/{key}/{n}" for n in names}
    in_parallel(lambda place: sweep.copy(place, places[place]), places)
    if folders := sweep.read(f"{old}/{_empty_folders_of(old_key)}"):
        sweep.write(f"{new}/{_empty_folders_of(key)}", folders)
    return True


def _empty_folders_of(key: str) -> str:
    """An object store has no folders, so the empty ones are listed."""
    return f"inventory/{key}/folders.json"


def download(url: str, target: Path, rank: int | None = None) -> None:
    """Fetch the whole checkpoint, or the files that a rank gets back."""
    bucket, ours = Bucket(url), PLACE.fullmatch(url)
    names = files.without_drafts(bucket.files())
    if ours:
        names += json.loads(Bucket(ours[1]).read(_empty_folders_of(ours[2])) or "[]")
    index = bucket.read(ranks.INDEX) if ranks.INDEX in names else None
    own = ranks.Index.decode(index).own if index else {}
    if rank is None:
        places = {name: name for name in names} | shards.twins(own)
    else:
        places = shards.view(names, own.get(rank, {}))
    places = {n: at for n, at in places.items() if ".." not in n.split("/") and n[0] != "/"}
    for folder in {"", *(folder for name in places for folder in shards.folders_of(name))}:
        (target / folder).mkdir(parents=True, exist_ok=True)
    is_whole = all(n.endswith("/") or bucket.get(at, target / n) for n, at in places.items())
    # Its manifest is deleted first, so if that is there now, no file was missed.
    is_there = Bucket(ours[1]).read(manifest_of(ours[2])) if ours else names
    if not (is_whole and is_there) or (ours and not names and had_files(Bucket(ours[1]), ours[2])):
        raise FileNotFoundError(f"there is no checkpoint at {url}; it may have been deleted")
