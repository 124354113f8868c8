"""Checkpoints at an fsspec URL.

Object stores have no rename. So ranks upload straight to the checkpoint's place, which no other
attempt shares, and it exists once its manifest does.
"""

import importlib.util
import itertools
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec

from runward._core.checkpoints import Manifest
from runward._core.errors import StorageError, UsageError
from runward._core.events import Found
from runward._core.group.messages import Commit, Committed
from runward._core.records import ROOT
from runward._core.words import needs_extra
from runward._store.bucket import ONCE, Bucket, Listener
from runward._store.folder import outside

MAX_SENDINGS = 3
"""Of a file that changes while it is sent."""

_KEY = r"report_\d+_[0-9a-f]{8}"
_MARK = ".runward"
_PLACE = re.compile(rf"(.*)/checkpoints/({_KEY})")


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
    return bool(_PLACE.fullmatch(url))


def upload(source: Path, place: str) -> None:
    """Ranks may share `source`, so one may send a file that another is still writing."""
    bucket = Bucket(place)
    for file in list(_files_in(source)):
        name = file.relative_to(source).as_posix()
        if "?versionId=" in name:  # s3fs would cut the name short.
            raise StorageError(f"a file at a URL can't have '?versionId=' in its name: {file}")
        for _ in range(MAX_SENDINGS):
            if (before := _stamp(file)) is None:
                break
            try:
                bucket.put(file, name)
            except StorageError:
                if _stamp(file) == before:
                    raise
            if _stamp(file) == before:
                break
        else:
            raise StorageError(f"{file} keeps changing, so it can't be part of a checkpoint")


def _files_in(folder: Path) -> Iterator[Path]:
    """Unlike `os.walk`, it doesn't pass over a folder that it can't read."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            yield from _files_in(Path(entry)) if entry.is_dir() else [Path(entry)]


def _stamp(file: Path) -> tuple[int, int] | None:
    """None if it is gone, as another rank's temporary file may be."""
    try:
        with file.open("rb") as opened:
            status = os.fstat(opened.fileno())
    except FileNotFoundError:
        if os.path.lexists(file):
            raise
        return None
    return status.st_size, status.st_mtime_ns


def download(url: str, target: Path) -> None:
    bucket, ours = Bucket(url), _PLACE.fullmatch(url)
    names = [name for name in bucket.files() if ".." not in name.split("/")]
    target.mkdir(parents=True, exist_ok=True)
    for folder in {(target / name).parent for name in names}:
        folder.mkdir(parents=True, exist_ok=True)
    is_whole = all(bucket.get(name, target / name) for name in names)
    # Its manifest is deleted first, so if that is there now, no file was missed.
    if not (is_whole and (Bucket(ours[1]).read(_manifest_of(ours[2])) if ours else names)):
        raise FileNotFoundError(f"there is no checkpoint at {url}; it may have been deleted")


def commit(url: str, order: Commit, on_setback: Listener | None = None) -> Committed:
    bucket, name = Bucket(url, on_setback), order.name
    if any(shard.name for shard in order.shards):
        taken = {_name_in(bucket, file) for file in _manifest_files(bucket)}
        names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(order.index)))
        name = next(name for name in names if name not in taken)
    location = outside(order.shards[0].path)
    manifest = Manifest(order.index, name, location, order.row, order.validation)
    bucket.write(_manifest_of(_key(url, manifest)), msgspec.json.encode(manifest))
    return Committed(manifest)


def survey(url: str, on_setback: Listener | None = None) -> Found:
    """It writes too, so that a wrong bucket or key shows before any training is done."""
    bucket = Bucket(url, on_setback)
    bucket.write(_MARK, b"")
    return Found(tuple(_manifests(bucket).values()))


def probe(url: str) -> None:
    Bucket(url, backoff=ONCE).write(_MARK, b"")


def delete(url: str, manifest: Manifest) -> None:
    """Files that the user put somewhere are only forgotten."""
    _remove(Bucket(url, backoff=ONCE), _key(url, manifest))


def clear_debris(url: str, kept: Collection[int], next_index: int) -> None:
    """Remove what was dropped, or never committed. A commit that the journal missed stays."""
    bucket = Bucket(url, backoff=ONCE)
    doomed = {key for key in bucket.names_in("checkpoints") if re.fullmatch(_KEY, key)}
    for key, manifest in _manifests(bucket).items():
        stays = manifest.index in kept or manifest.index >= next_index
        (doomed.discard if stays else doomed.add)(key)
    for key in doomed:
        _remove(bucket, key)


def _key(url: str, manifest: Manifest) -> str:
    ours = _PLACE.fullmatch(manifest.location)
    return ours[2] if ours and ours[1] == url else f"outside_{manifest.index:06d}"


def _manifest_of(key: str) -> str:
    return f"manifests/{key}.json"


def _manifest_files(bucket: Bucket) -> list[str]:
    return [f"manifests/{name}" for name in bucket.names_in("manifests") if name.endswith(".json")]


def _manifests(bucket: Bucket) -> dict[str, Manifest]:
    """By key. Retention may be deleting some meanwhile."""
    found = {Path(file).stem: _read_manifest(bucket, file) for file in _manifest_files(bucket)}
    return {key: manifest for key, manifest in found.items() if manifest}


def _read_manifest(bucket: Bucket, file: str) -> Manifest | None:
    data = bucket.read(file)
    try:
        return None if data is None else msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise StorageError(
            f"{bucket.url}/{file} is damaged ({error}). Delete it to go on without that checkpoint"
        ) from None


@lru_cache(maxsize=100_000)
def _name_in(bucket: Bucket, file: str) -> str | None:
    manifest = _read_manifest(bucket, file)
    return manifest.name if manifest else None


def _remove(bucket: Bucket, key: str) -> None:
    bucket.remove(_manifest_of(key))
    bucket.remove_tree(f"checkpoints/{key}")
