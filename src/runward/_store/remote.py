"""Checkpoints at an fsspec URL. Each function waits an outage out, for as long as a backoff lasts.

Object stores have no rename. So ranks upload straight to the checkpoint's place, which no other
attempt shares, and it exists once its manifest does.
"""

import errno
import importlib.util
import os
import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import msgspec

from runward._core.checkpoints import Manifest
from runward._core.errors import StorageError, StorageOutageError, UsageError
from runward._core.events import Found
from runward._core.group.messages import Commit, Committed
from runward._core.records import ROOT
from runward._core.retry import STORAGE_BACKOFF, Backoff
from runward._core.words import one_line
from runward._store.folder import outside

T = TypeVar("T")

_PLACE = re.compile(r"(.*)/checkpoints/(report_\d+_[0-9a-f]{8})")
_ONCE = Backoff(0.0, 0.0, tries=1)
_FINAL = (PermissionError, FileNotFoundError, ImportError, ValueError, TypeError)


def check_url(url: str) -> str:
    """Nothing is sent: only the workers need to reach it."""
    extra = 'In your checkout of runward, run: pip install ".[s3]"'
    if importlib.util.find_spec("fsspec") is None:
        raise UsageError(f"a URL as storage_path needs fsspec. {extra}")
    import fsspec

    protocol, _, rest = url.partition("://")
    if not rest.strip("/") or re.search(r"[?#*\s]|::|^[^/]*:[^/]*@", rest):
        raise UsageError(
            "storage_path must be a plain URL, such as s3://bucket/runs. Its endpoint and keys "
            "come from the environment, as in AWS_ENDPOINT_URL"
        )
    if protocol == "memory":
        raise UsageError("memory:// can't hold checkpoints, as each process has its own")
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UsageError(
            f"can't use {url}: {error}. {extra * (protocol == 's3')}".strip()
        ) from None
    return url.rstrip("/")


def url_of(storage_url: str | None, run: str) -> str | None:
    return storage_url and (storage_url if run == ROOT else f"{storage_url}/{run}")


def place_for(url: str, report: int, tag: str) -> str:
    return f"{url}/checkpoints/report_{report:06d}_{tag}"


def upload(source: Path, place: str, on_setback: Callable[[str], None]) -> None:
    names = [
        os.path.relpath(os.path.join(folder, name), source)
        for folder, _, inside in os.walk(source, followlinks=True)
        for name in inside
    ]

    def send(fs: Any, path: str) -> None:
        for folder in {os.path.dirname(f"{path}/{name}") for name in names}:
            _make_folder(fs, folder)
        for name in names:  # `put` would take some names for patterns.
            fs.put_file(str(source / name), f"{path}/{name}")

    _persist(place, send, on_setback)


def download(url: str, target: Path) -> None:
    def fetch(fs: Any, path: str) -> bool:
        names = [name for name in fs.find(path) if not name.endswith("/")]
        with suppress(FileNotFoundError):
            for name in names:
                relative = Path(name).relative_to(path)
                if ".." not in relative.parts:
                    (target / relative).parent.mkdir(parents=True, exist_ok=True)
                    fs.get_file(name, str(target / relative))
            # Its manifest is deleted first, so if that is there now, no file was missed.
            ours = _PLACE.fullmatch(path)
            return bool(fs.cat_file(f"{ours[1]}/manifests/{ours[2]}.json") if ours else names)
        return False

    if not _persist(url, fetch):
        raise FileNotFoundError(f"there is no checkpoint at {url}; it may have been deleted")


def read(url: str) -> bytes | None:
    def fetch(fs: Any, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(fs.cat_file(path))
        return None

    return _persist(url, fetch)


def write(url: str, data: bytes) -> None:
    def send(fs: Any, path: str) -> None:
        _make_folder(fs, os.path.dirname(path))
        fs.pipe_file(path, data)

    _persist(url, send)


def commit(url: str, order: Commit) -> Committed:
    location = outside(order.shards[0].path)
    manifest = Manifest(order.index, order.name, location, order.row, order.validation)
    write(f"{url}/manifests/{_key(url, manifest)}.json", msgspec.json.encode(manifest))
    return Committed(manifest)


def survey(url: str) -> Found:
    """It writes too, so that a wrong bucket or key shows before any training is done."""

    def look(fs: Any, path: str) -> Found:
        found = [fs.cat_file(name) for name in _listing(fs, f"{path}/manifests")]
        return Found(tuple(msgspec.json.decode(data, type=Manifest) for data in found))

    write(f"{url}/.runward", b"")
    return _persist(url, look)


def delete(url: str, manifest: Manifest) -> None:
    """Files that the user put somewhere are only forgotten."""
    _persist(url, lambda fs, path: _remove(fs, path, _key(url, manifest)), backoff=_ONCE)


def clear_debris(url: str, kept: Collection[int], next_index: int) -> None:
    """Remove what was dropped, or never committed. A commit that the journal missed stays."""

    def clear(fs: Any, path: str) -> None:
        keys = {os.path.basename(name) for name in _listing(fs, f"{path}/checkpoints")}
        doomed = {key for key in keys if _PLACE.fullmatch(f"/checkpoints/{key}")}
        for name in _listing(fs, f"{path}/manifests"):
            manifest = msgspec.json.decode(fs.cat_file(name), type=Manifest)
            stays = manifest.index in kept or manifest.index >= next_index
            (doomed.discard if stays else doomed.add)(_key(url, manifest))
        for key in doomed:
            _remove(fs, path, key)

    _persist(url, clear, backoff=_ONCE)


def _key(url: str, manifest: Manifest) -> str:
    ours = _PLACE.fullmatch(manifest.location)
    return ours[2] if ours and ours[1] == url else f"outside_{manifest.index:06d}"


def _remove(fs: Any, path: str, key: str) -> None:
    with suppress(FileNotFoundError):
        fs.rm_file(f"{path}/manifests/{key}.json")
    with suppress(FileNotFoundError):
        fs.rm(f"{path}/checkpoints/{key}", recursive=True)


def _listing(fs: Any, path: str) -> list[str]:
    with suppress(FileNotFoundError):
        return [name.rstrip("/") for name in fs.ls(path, detail=False) if name.rstrip("/") != path]
    return []


def _make_folder(fs: Any, path: str) -> None:
    """Object stores have no folders, and would make a bucket for a mistyped name."""
    if not fs.async_impl:
        fs.makedirs(path, exist_ok=True)


def _persist(
    url: str,
    action: Callable[[Any, str], T],
    on_setback: Callable[[str], None] = lambda _: None,
    backoff: Backoff = STORAGE_BACKOFF,
) -> T:
    failures, where = 0, "/".join(url.split("/")[:3])
    while True:
        try:
            import fsspec

            return action(*fsspec.url_to_fs(url, use_listings_cache=False))
        except Exception as error:  # Each filesystem's client has exceptions of its own.
            said = one_line(str(error)) or type(error).__name__
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            if isinstance(error, _FINAL) or "Credentials" in type(error).__name__:
                raise StorageError(f"{where}: {said}") from None
            failures, problem = failures + 1, f"{where} is out of reach: {said}"
            if backoff.is_spent(failures):
                raise StorageOutageError(problem) from None
        on_setback(problem)
        time.sleep(backoff.delay_s(failures, Random()))
