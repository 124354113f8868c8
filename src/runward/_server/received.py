"""The files that have ever been sent to a cluster, by digest, so that none is sent twice."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import msgspec

from runward._model.errors import ChangedMeanwhileError
from runward._protocol import remote as p
from runward._remote.pieces import inside


class Received:
    """Any of them may be deleted at any time."""

    def __init__(self, path: Path) -> None:
        path.mkdir(0o700, exist_ok=True)
        self._path = path

    def has(self, digest: str) -> bool:
        """One that a crash has cut short, or that a job has made writable, doesn't count."""
        with suppress(OSError):
            status = inside(self._path, digest).stat()
            return digest.endswith(f"-{status.st_size}") and not status.st_mode & stat.S_IWUSR
        return False

    def listing(self, digest: str) -> p.Listing | None:
        """None unless all its files are here too."""
        if not self.has(digest):
            return None
        found = msgspec.msgpack.decode(inside(self._path, digest).read_bytes(), type=p.Listing)
        return found if all(self.has(each.digest) for each in found.values()) else None

    def keep(self, upload: Path, digest: str) -> None:
        upload.chmod(0o444)
        upload.rename(inside(self._path, digest))

    def put(self, sent: p.Sent, target: Path) -> None:
        """A shared file stays read-only, since a write to it would reach every run that has it."""
        if not self.has(sent.digest):
            raise ChangedMeanwhileError(f"{target.name} has changed while it was being sent")
        source = inside(self._path, sent.digest)
        if sent.is_shared and not sent.is_executable and os.geteuid() != 0:
            with suppress(OSError):  # Some filesystems have no links, and all limit their number.
                return target.hardlink_to(source)
        shutil.copyfile(source, target)
        target.chmod(0o755 if sent.is_executable else 0o644)
        return None
