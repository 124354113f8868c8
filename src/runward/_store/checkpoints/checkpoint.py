"""The `Checkpoint` that users hold."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runward._model.errors import UsageError
from runward._store import files
from runward._store.checkpoints import transfer
from runward._store.checkpoints.bucket import Bucket
from runward._store.checkpoints.inventory import METADATA
from runward._store.checkpoints.pins import pinned
from runward._store.folder import StrPath, absolute, is_url
from runward._values.unsupported import unsupported_members

OPENED_EVENT = "runward.checkpoint.opened"
"""The audit event, with a checkpoint's path, by which a worker learns that it was read."""


@unsupported_members(filesystem="use fsspec.url_to_fs(checkpoint.path)")
class Checkpoint:
    """A folder of files, here or at a URL, that holds the state of training."""

    path: str
    _rank: int | None = None

    def __init__(self, path: StrPath, filesystem: None = None) -> None:
        if filesystem is not None:
            raise UsageError("Checkpoint has no argument 'filesystem': give a folder or a URL")
        if not os.fspath(path):
            raise UsageError("a checkpoint's path can't be empty")
        self.path = str(path).rstrip("/") if is_url(path) else absolute(path)

    @classmethod
    def from_directory(cls, path: StrPath) -> "Checkpoint":
        """Refer to a folder. Nothing is copied until the checkpoint is reported."""
        return cls(path)

    @contextmanager
    def as_directory(self) -> Iterator[str]:
        """The folder itself, to read from. Retention leaves it alone until the block ends.

        From a URL, it is a temporary copy.
        """
        if is_url(self._source):
            with tempfile.TemporaryDirectory(prefix="checkpoint-") as copy:
                yield self.to_directory(copy)
        else:
            sys.audit(OPENED_EVENT, self._source)
            with pinned(Path(self._source)):
                yield self.path

    def to_directory(self, path: StrPath | None = None) -> str:
        """Copy the files to `path`, or to a new temporary folder, and return where they are."""
        target = os.fspath(path) if path else tempfile.mkdtemp(prefix="checkpoint-")
        if is_url(self._source):
            self._download(Path(target))
        else:
            with self.as_directory() as source:
                shutil.copytree(source, target, ignore=_drafts, dirs_exist_ok=True)
        return target

    def get_metadata(self) -> dict[str, Any]:
        if is_url(self.path):
            return dict(json.loads(Bucket(self.path).read(METADATA) or "{}"))
        file = Path(self.path, METADATA)
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Store a dict as JSON in the folder."""
        data = json.dumps(metadata).encode()
        if is_url(self.path):
            Bucket(self.path).write(METADATA, data)
        else:
            files.replace(Path(self.path, METADATA), data)

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.set_metadata(self.get_metadata() | metadata)

    @property
    def _source(self) -> str:
        """Where the files are stored. For one rank's view of a checkpoint, that isn't `path`."""
        return self.path

    def _download(self, target: Path) -> None:
        sys.audit(OPENED_EVENT, self._source)
        transfer.download(self._source, target, self._rank)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r})"


def _drafts(_: str, names: list[str]) -> list[str]:
    return list(filter(files.is_draft, names))
