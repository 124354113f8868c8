"""Checkpoints at an fsspec URL.

Object stores have no rename. So ranks upload straight to the checkpoint's place, which no other
attempt shares, and it exists once its manifest does.
"""

import importlib.util
import itertools
import os
import posixpath
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path

import msgspec

from runward._core import shards
from runward._core.events import StoredState
from runward._core.group.messages import Commit, Committed
from runward._model.checkpoints import Manifest
from runward._model.errors import StorageError, StorageOutageError, UsageError
from runward._model.records import ROOT
from runward._store import files
from runward._store.checkpoints import marker, ranks, transfer
from runward._store.checkpoints.bucket import ONCE, Bucket, Listener
from runward._store.checkpoints.inventory import METADATA
from runward._store.checkpoints.transfer import KEY, PLACE, each, inventory_of, manifest_of
from runward._store.folder import outside
from runward._values.words import needs_extra

_ANY_KEY = re.compile(rf"{KEY}|outside_\d{{6,}}")


def check_url(url: str) -> str:
    """Nothing is sent: only the workers need to reach it."""
    if importlib.util.find_spec("fsspec") is None:
        raise UsageError(needs_extra("a URL as storage_path", "s3"))
    import fsspec

    protocol, _, rest = url.partition("://")
    if not rest.strip("/") or re.search(r"[?#*\s]|::|^[^/]*:[^/]*@", rest) or "::" in protocol:
        raise UsageError(
            "storage_path must be a plain URL, such as s3://bucket/runs. Its endpoint and keys "
            "come from the environment, as in AWS_ENDPOINT_URL"
        )
    if protocol == "memory":
        raise UsageError("memory:// can't hold checkpoints, as each process has its own")
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        advice = needs_extra("it", "s3") if protocol == "s3" else error
        raise UsageError(f"can't use {url}: {advice}") from None
    if protocol == "local":
        return f"local://{os.path.abspath(os.path.expanduser(rest))}"
    return f"{protocol}://{posixpath.normpath(rest)}"


def url_of(storage_url: str | None, run: str) -> str | None:
    return storage_url and (storage_url if run == ROOT else f"{storage_url}/{run}")


def place_for(url: str, report: int, tag: str) -> str:
    return f"{url}/checkpoints/report_{report:06d}_{tag}"


def is_place(url: str) -> bool:
    """Whether a run has put it there, and so may delete it."""
    return bool(PLACE.fullmatch(url))


def commit(url: str, order: Commit, workers: int, on_setback: Listener | None = None) -> Committed:
    bucket, name = Bucket(url, on_setback), order.name
    if any(shard.name for shard in order.shards):
        taken = {_name_in(bucket, key) for key in _committed(bucket)}
        names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(order.index)))
        name = next(name for name in names if name not in taken)
    location = outside(order.shards[0].path)
    manifest = Manifest(order.index, name, location, order.row, order.validation, inventoried=True)
    key = key_of(url, manifest)
    if location == f"{url}/checkpoints/{key}":
        transfer.join(bucket, key, order.shards, workers)
    else:
        bucket.write(inventory_of(key, 0), b"{}")
    bucket.write(manifest_of(key), msgspec.json.encode(manifest))
    return Committed(manifest)


def survey(url: str, on_setback: Listener | None = None) -> StoredState:
    bucket = Bucket(url, on_setback)
    manifests = _manifests(bucket).values()
    lost = gone(bucket, manifests, bucket.files())
    return StoredState(tuple(manifest for manifest in manifests if manifest.index not in lost))


def gone(bucket: Bucket, manifests: Iterable[Manifest], listed: Iterable[str]) -> set[int]:
    """The indexes of those whose manifest, or every file, is not among the bucket's files."""
    names = set(listed)
    filled = {name.split("/")[1] for name in names if name.startswith("checkpoints/")}

    def is_there(manifest: Manifest) -> bool:
        key = key_of(bucket.url, manifest)
        if manifest_of(key) not in names:
            return False
        is_ours = manifest.location == f"{bucket.url}/checkpoints/{key}"
        return not is_ours or key in filled or not transfer.had_files(bucket, key)

    return {manifest.index for manifest in manifests if not is_there(manifest)}


def probe(url: str) -> None:
    Bucket(url, backoff=ONCE).read(marker.NAME)


def delete(url: str, manifest: Manifest) -> None:
    """Files that the user put somewhere are only forgotten."""
    _remove(Bucket(url, backoff=ONCE), key_of(url, manifest), manifest)


def forget(url: str, manifest: Manifest) -> None:
    """For a checkpoint that is gone. Should its files come back, they are the user's."""
    bucket, key = Bucket(url, backoff=ONCE), key_of(url, manifest)
    _remove_inventory(bucket, key)
    bucket.remove(manifest_of(key))


def clear_debris(url: str, kept: Collection[int], next_index: int) -> None:
    """Remove what was dropped, or never committed. A commit that the journal missed stays."""
    bucket = Bucket(url, backoff=ONCE)
    started = set(filter(_ANY_KEY.fullmatch, bucket.names_in("inventory")))
    manifests = _manifests(bucket)
    for key in started - manifests.keys():
        _remove(bucket, key, None)
    for key, manifest in manifests.items():
        if manifest.index not in kept and manifest.index < next_index:
            _remove(bucket, key, manifest)


def key_of(url: str, manifest: Manifest) -> str:
    ours = PLACE.fullmatch(manifest.location)
    return ours[2] if ours and ours[1] == url else f"outside_{manifest.index:06d}"


def _committed(bucket: Bucket) -> list[str]:
    """The keys that have a manifest."""
    names = (Path(name) for name in bucket.names_in("manifests"))
    return [name.stem for name in names if name.suffix == ".json" and _ANY_KEY.fullmatch(name.stem)]


def _manifests(bucket: Bucket) -> dict[str, Manifest]:
    """By key, without copies under another key. Retention may be deleting some meanwhile."""
    keys = _committed(bucket)
    found = zip(keys, each(lambda key: _read_manifest(bucket, key), keys), strict=True)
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
    """Only what the ranks' inventories name. A copy that was put back later has none."""
    root = f"checkpoints/{key}"
    found = bucket.files(root)
    if manifest and not manifest.inventoried:
        bucket.write(inventory_of(key, 0), msgspec.json.encode(dict.fromkeys(found, "")))
    inventories = transfer.read_inventories(bucket, key)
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
        each(lambda name: bucket.remove(f"{root}/{name}"), doomed)
        bucket.remove_empty_folders(root, ours)
    _remove_inventory(bucket, key)


def _remove_inventory(bucket: Bucket, key: str) -> None:
    root = f"inventory/{key}"
    each(lambda name: bucket.remove(f"{root}/{name}"), bucket.files(root))
    bucket.remove_empty_folders(root, ())
