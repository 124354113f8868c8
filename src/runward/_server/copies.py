"""The copy of a project on a cluster. Jobs work in it, so it may hold files that are theirs."""

import filecmp
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from runward._protocol import remote as p
from runward._remote.pieces import inside
from runward._store import files
from runward._store.code.frozen.kinds import SOURCE_SUFFIXES

Manifest = dict[str, tuple[str, int, int]]
"""For each file that was sent, its digest, and the size and the time that it then had here."""


class ProjectCopy:
    """Only a file that was sent, and is still as it was then, is ever replaced or removed."""

    def __init__(self, projects: Path, key: str) -> None:
        self.path, self._record = inside(projects, key), inside(projects, f".{key}.json")

    def manifest(self) -> Manifest:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self._record.read_bytes(), type=Manifest)
        return {}

    def digests(self, manifest: Manifest) -> dict[str, str]:
        """Code that has changed here is to be sent again. Another file may be a job's output."""
        found = {}
        for name, (digest, *stamp) in manifest.items():
            if now := self._stamp(name):
                is_stale = name.endswith((*SOURCE_SUFFIXES, ".sh")) and list(now) != stamp
                found[name] = "" if is_stale else digest
        return found

    def update(self, changes: p.Changes, uploaded: Callable[[int], Path]) -> Iterator[str]:
        """Yields a warning for each file that had changed here, and was set aside."""
        manifest = self.manifest()
        self.path.mkdir(0o700, exist_ok=True)
        try:
            for name in changes.removed:
                if name in manifest and manifest.pop(name)[1:] == self._stamp(name):
                    inside(self.path, name).unlink()
                    self._prune(inside(self.path, name).parent)
            for name, sent in changes.written.items():
                path, new = inside(self.path, name), uploaded(sent.number)
                is_ours = name in manifest and manifest[name][1:] == self._stamp(name)
                is_same = not is_ours and path.is_file() and filecmp.cmp(path, new, shallow=False)
                if os.path.lexists(path) and not (is_ours or is_same):
                    yield f"{name} had changed on the cluster. It is kept as {_set_aside(path)}"
                new.chmod(0o755 if sent.is_executable else 0o644)
                new.rename(files.make_folder(path.parent) / path.name)
                manifest[name] = (sent.digest, *(self._stamp(name) or (0, 0)))
        finally:
            files.replace(self._record, msgspec.json.encode(manifest))

    def _stamp(self, name: str) -> tuple[int, int] | None:
        with suppress(OSError):
            status = os.lstat(f"{self.path}/{name}")
            return status.st_size, status.st_mtime_ns
        return None

    def _prune(self, folder: Path) -> None:
        """An empty folder would still be imported, as a package with nothing in it."""
        with suppress(OSError):
            while folder != self.path:
                if files.names_in(folder) == ["__pycache__"]:
                    files.remove_tree(folder / "__pycache__")
                folder.rmdir()
                folder = folder.parent


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))
