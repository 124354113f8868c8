"""The files below an fsspec URL. Each request waits an outage out, for as long as a backoff lasts.

So a long transfer goes on from the file that failed, and has a whole backoff for each outage.
"""

import errno
import os
import posixpath
import re
import time
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from runward._core.retry import STORAGE_BACKOFF
from runward._core.shards import folders_of
from runward._model.errors import StorageError, StorageOutageError
from runward._model.retry import Backoff
from runward._values.words import one_line

T = TypeVar("T")
U = TypeVar("U")
Listener = Callable[[str], None]

ONCE = Backoff(0.0, 0.0, tries=1)

_AT_ONCE = 16
_FINAL = (PermissionError, FileNotFoundError, NotADirectoryError, IsADirectoryError)
_FINAL_ERRNOS = (errno.ENAMETOOLONG, errno.EMSGSIZE, errno.EROFS, errno.ENOSYS)
_FINAL_CODES = ("InvalidBucketName", "AuthorizationHeaderMalformed", "InvalidToken")
_TRIES_FOR_KEYS = 3
_listeners: list[Listener] = []
_had_keys: set[str] = set()


def listen(listener: Listener) -> None:
    """Have `listener` told of the problem before each wait for storage in this process."""
    _listeners.append(listener)


def in_parallel(request: Callable[[T], U], items: Collection[T]) -> list[U]:
    """Make several requests at a time. After an error, those under way end before it is raised."""
    from runward._os.threads import DaemonThread

    if len(items) < 2:
        return [request(item) for item in items]
    with DaemonThread(count=min(_AT_ONCE, len(items))) as threads:
        futures = [threads.submit(request, item) for item in items]
    try:
        return [future.result() for future in futures]
    except Exception:
        for under_way in [future for future in futures if not future.cancel()]:
            under_way.exception()
        raise


def try_within(request: Callable[[], T], wait_s: float) -> T | None:
    """Return None if the storage refuses, is out of reach or slow, or holds a damaged file."""
    from runward._os.threads import DaemonThread

    with DaemonThread() as thread, suppress(OSError, ValueError):
        return thread.submit(request).result(wait_s)
    return None


@dataclass(frozen=True)
class Bucket:
    """The files below one URL. Names are relative to it, and are never taken for patterns."""

    url: str
    on_setback: Listener | None = field(default=None, compare=False)
    backoff: Backoff = STORAGE_BACKOFF

    def read(self, name: str) -> bytes | None:
        return self._persist(name, lambda fs, path: bytes(fs.cat_file(path)), missing=None)

    def write(self, name: str, data: bytes) -> None:
        self._create(name, lambda fs, path: fs.pipe_file(path, data))

    def get(self, name: str, target: Path) -> bool:
        """Download a file, and return whether it exists."""
        return self._persist(name, lambda fs, path: fs.get_file(path, str(target)), False) is None

    def put(self, source: Path, name: str) -> None:
        self._create(name, lambda fs, path: fs.put_file(str(source), path))

    def names_in(self, folder: str) -> list[str]:
        def look(fs: Any, path: str) -> list[str]:
            found = {entry.rstrip("/") for entry in fs.ls(path, detail=False)}
            return sorted(map(posixpath.basename, found - {path}))

        return self._persist(folder, look, missing=[])

    def files(self, folder: str = "") -> list[str]:
        """List the files at any depth, relative to `folder`."""

        def look(fs: Any, path: str) -> list[str]:
            found = (name for name in fs.find(path) if not name.endswith("/") and name != path)
            return [posixpath.relpath(name, path) for name in found]

        return self._persist(folder, look, missing=[])

    def size(self) -> int:
        """Of all the files, in bytes."""

        def look(fs: Any, path: str) -> int:
            return sum(each["size"] for each in fs.find(path, detail=True).values())

        return self._persist("", look, missing=0)

    def has_files(self, folder: str) -> bool:
        """Unlike `files`, this raises if a folder can't be listed."""

        def look(fs: Any, path: str) -> bool:
            inside = (each for each in fs.ls(path, detail=True) if each["name"].rstrip("/") != path)
            return any(each["type"] != "directory" or look(fs, each["name"]) for each in inside)

        return self._persist(folder, look, missing=False)

    def remove(self, name: str) -> None:
        self._persist(name, lambda fs, path: fs.rm_file(path), missing=None)

    def remove_all(self, root: str, names: list[str], expected: Iterable[str] = ()) -> None:
        """Remove these files below `root`, and the emptied folders of these and of `expected`."""
        in_parallel(lambda name: self.remove(f"{root}/{name}"), names)
        self.remove_empty_folders(root, [*names, *expected])

    def move(self, name: str, new_name: str) -> None:
        """Move a file within the storage, so that its data does not pass through this host."""

        def copy(fs: Any, path: str) -> None:
            target = path.removesuffix(name) + new_name
            if _has_folders(fs):
                fs.makedirs(posixpath.dirname(target), exist_ok=True)
                fs.mv(path, target)
            else:
                fs.cp_file(path, target)

        self._persist(name, copy)
        self.remove(name)

    def copy(self, name: str, new_name: str) -> None:
        """Copy a file within the storage."""
        self._create(new_name, lambda fs, path: fs.cp_file(self._path_of(fs, name), path))

    def remove_empty_folders(self, root: str, names: Iterable[str]) -> None:
        """Remove `root`, and its folders that these names were in, where they hold nothing."""
        inner = sorted({folder for name in names for folder in folders_of(name)}, reverse=True)

        def remove(fs: Any, path: str) -> None:
            for folder in (*inner, "") if _has_folders(fs) else ():
                with suppress(OSError):
                    fs.rmdir(f"{path}/{folder}")

        self._persist(root, remove)

    def abort_uploads(self, folder: str, names: Container[str]) -> None:
        """S3 keeps, and bills for, the parts of a large file whose upload was cut short."""

        def abort(fs: Any, path: str) -> None:
            bucket, _, prefix = f"{path}/".partition("/")
            listed = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            for upload in listed.get("Uploads", ()):
                if upload["Key"].removeprefix(prefix) in names:
                    which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                    fs.call_s3("abort_multipart_upload", Bucket=bucket, **which)

        if self.url.startswith(("s3://", "s3a://")):
            self._persist(folder, abort, missing=None)

    def _create(self, name: str, fill: Callable[[Any, str], None]) -> None:
        """An object appears whole. A file has to be renamed to do so."""

        def create(fs: Any, path: str) -> None:
            if not _has_folders(fs):  # `makedirs` would make a bucket for a mistyped name.
                fill(fs, path)
                return
            folder = posixpath.dirname(path)
            draft = f"{folder}/.{os.urandom(8).hex()}.draft"
            fs.makedirs(folder, exist_ok=True)
            try:
                fill(fs, draft)
                fs.mv(draft, path)
            except Exception:
                with suppress(Exception):
                    fs.rm_file(draft)
                raise

        self._persist(name, create)

    def _path_of(self, fs: Any, name: str) -> str:
        return posixpath.join(str(fs._strip_protocol(self.url)), name).rstrip("/")

    def _persist(self, name: str, request: Callable[[Any, str], T], missing: Any = ...) -> T:
        """`missing` is the answer if there is no such file. Without it, that is an error."""
        failures, origin = 0, "/".join(self.url.split("/")[:3])
        where = self.url if origin.endswith("://") else origin
        while True:
            try:
                fs = _filesystem(origin)
                answer = request(fs, self._path_of(fs, name))
                _had_keys.add(origin)
                return answer
            except Exception as error:  # Each filesystem's client has exceptions of its own.
                if isinstance(error, FileNotFoundError) and missing is not ...:
                    return missing  # type: ignore[no-any-return]
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                failures, problem = failures + 1, f"{where} is out of reach: {_words(error)}"
                if "Credential" in type(error).__name__:
                    self._look_for_keys_again(origin, where, failures)
                elif refusal := _refusal(error):
                    raise StorageError(f"{where}: {refusal}") from None
                if self.backoff.is_spent(failures):
                    raise StorageOutageError(problem) from None
            for listener in [self.on_setback] if self.on_setback else _listeners:
                listener(problem)
            time.sleep(self.backoff.delay_s(failures, Random()))

    def _look_for_keys_again(self, origin: str, where: str, failures: int) -> None:
        """The service that hands keys out may be busy. Raises if there never seem to be any.

        A worker, which has listeners, is started only after its agent has used the keys.
        """
        is_spent = failures >= _TRIES_FOR_KEYS or self.backoff.is_spent(failures)
        if is_spent and not (_listeners or origin in _had_keys):
            advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            raise StorageError(f"{where}: there are no keys for it. {advice}") from None
        _filesystem(origin).clear_instance_cache()  # A client looks for keys only once.


def _filesystem(origin: str) -> Any:
    """Left alone, the S3 client tries a request 5 times, or 25, before each of our own waits."""
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    protocol = origin.partition("://")[0]
    if protocol not in ("s3", "s3a"):
        return fsspec.url_to_fs(origin, **options)[0]
    if "AWS_MAX_ATTEMPTS" not in os.environ:
        stated = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"total_max_attempts": 2}, **stated}
    fs = fsspec.filesystem(protocol, **options)
    fs.retries = 2
    return fs


def _has_folders(fs: Any) -> bool:
    """The clients of object stores are the asynchronous ones."""
    return not fs.async_impl


def _refusal(error: Exception) -> str | None:
    """Return the cause if asking again would get the same answer, and otherwise None."""
    if isinstance(error, ImportError):
        return f"{os.uname().nodename} lacks its client: {_words(error)}"
    is_final = (
        isinstance(error, (*_FINAL, ValueError, TypeError))
        or getattr(error, "errno", None) in _FINAL_ERRNOS
        or type(error).__name__ == "ParamValidationError"
        or any(f"({code})" in str(error.__cause__) for code in _FINAL_CODES)
    )
    return _words(error) if is_final else None


def _words(error: Exception) -> str:
    """Word an error without the file's name, so that one outage always reads the same."""
    said = re.sub(r'"(https?://[^/"]+)[^"]*"', r"\1", " ".join(str(error).split()))
    return one_line(said, 200).rstrip(".") or type(error).__name__
