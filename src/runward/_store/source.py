"""A snapshot of a project's source, so that edits made while a run queues change nothing.

It mirrors the project's folders under their full paths. Source files are copied. All else is
linked, so that code which finds its data beside its own file still does.
"""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from runward._core.errors import UsageError
from runward._core.spec import Origin
from runward._store import files
from runward._store.folder import Folder, is_run

MAX_BYTES = 100 * 1024 * 1024
MAX_FILES = 20_000
GLANCE = 2_000
"""A folder with no Python file among this many entries holds data."""

_COPIED = (".py", ".yaml", ".yml", ".toml", ".cfg", ".ini")
_MARKS_A_PROJECT = (".git", "pyproject.toml", "setup.py")
_MARKS_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_INSTALLED = {"site-packages", "dist-packages", "node_modules"}
_RUNWARD = Path(__file__).resolve().parents[1]


def project_paths(sys_path: Iterable[str]) -> list[str]:
    """The entries that are not Python's own, nor there for runward alone."""
    prefixes = [Path(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
    prefixes.append(Path(sys.prefix, "bin"))
    return [
        entry
        for entry in dict.fromkeys(map(os.path.realpath, sys_path))
        if not (_INSTALLED.intersection(Path(entry).parts) or Path(entry) == _RUNWARD.parent)
        and not any(Path(entry).is_relative_to(prefix.resolve()) for prefix in prefixes)
        and os.path.exists(entry)
    ]


class Source:
    """The files, listed and checked against the limits, and not yet saved."""

    def __init__(self, folders: Sequence[str], required: Iterable[str]) -> None:
        """`required` files are taken if they are in a project, whatever their folders look like."""
        self.name = f"{os.urandom(8).hex()}.source"
        starts = [Path(folder) for folder in folders if os.path.isdir(folder)]
        roots = set(map(_root_of, starts))
        self._roots = [r for r in roots if not roots.intersection(r.parents)]
        self._copies: dict[Path, int] = {}
        self._bytes = 0
        self._seen: set[Path] = set()
        for start in starts:
            self._walk(start, patience=2)
        for path in map(Path, required):
            is_inside = any(path.is_relative_to(root) for root in self._roots)
            if is_inside and project_paths([str(path)]) and not path.is_relative_to(_RUNWARD):
                self._add(path)

    def save(self, folder: Folder) -> None:
        mirror = folder.code / self.name
        folders = {up for path in self._copies for up in path.parents if self._is_inside(up)}
        for path in self._copies:
            copy = _mirrored(path, mirror)
            files.make_folder(copy.parent)
            shutil.copyfile(path, copy)
            copy.chmod(path.stat().st_mode & files.FOLDER_MODE | 0o600)
        for parent in folders:
            with os.scandir(parent) as entries:
                for entry in (Path(entry) for entry in islice(entries, MAX_FILES)):
                    is_left_out = entry.name == "__pycache__" or folder.root.is_relative_to(entry)
                    if not (is_left_out or entry in folders or entry in self._copies):
                        _mirrored(entry, mirror).symlink_to(entry)
        files.make_folder(mirror)

    def _is_inside(self, path: Path) -> bool:
        return any(path.is_relative_to(root) for root in self._roots)

    def _walk(self, folder: Path, patience: int) -> None:
        """`patience` is how many levels in a row may be looked into in vain."""
        if folder in self._seen:
            return
        self._seen.add(folder)
        with suppress(OSError), os.scandir(folder) as listing:
            entries = list(islice(listing, GLANCE))
            names = {entry.name for entry in entries}
            if names & _MARKS_AN_ENVIRONMENT or ("journal" in names and is_run(folder)):
                return
            has_code = any(name.endswith(".py") for name in names)
            entries += listing if has_code else ()
            for entry in entries:
                if entry.name.endswith(_COPIED) and entry.is_file():
                    self._add(Path(entry))
                elif entry.name.isidentifier() and entry.name not in _INSTALLED:
                    left = 2 if has_code else patience - 1
                    if left and entry.is_dir(follow_symlinks=False):
                        self._walk(Path(entry), left)

    def _add(self, path: Path) -> None:
        if path in self._copies or not os.access(path, os.R_OK):
            return
        self._copies[path] = path.stat().st_size
        self._bytes += self._copies[path]
        if self._bytes > MAX_BYTES or len(self._copies) > MAX_FILES:
            weights: Counter[Path] = Counter()
            for copy, size in self._copies.items():
                weights[copy.parent] += size if self._bytes > MAX_BYTES else 1
            raise UsageError(
                f"the project's source is over {MAX_BYTES // 2**20} MiB or {MAX_FILES:,} files, "
                f"with the most in {weights.most_common(1)[0][0]}. Give the project a folder of "
                "its own, or set snapshot=False on the backend to run the files as they then are"
            )


def _root_of(folder: Path) -> Path:
    """A home folder may be a repository of settings, and is no project."""
    above = (up for up in (folder, *folder.parents) if up != Path.home())
    marked = (up for up in above if any((up / mark).exists() for mark in _MARKS_A_PROJECT))
    return next(marked, folder)


def _mirrored(path: Path, mirror: Path) -> Path:
    return mirror / path.relative_to(path.anchor)


def as_it_was(path: str, origin: Origin, folder: Folder) -> str:
    """The snapshot's copy of a file or a folder, if it has one."""
    if origin.source:
        copy = _mirrored(Path(os.path.realpath(path)), folder.code / origin.source)
        if copy.exists():
            return str(copy)
    return os.path.normpath(path)


def search_path(origin: Origin, folder: Folder, own: Sequence[str]) -> list[str]:
    """A worker's `sys.path`. `own` is that of its Python."""
    if not origin.portable:
        return list(origin.sys_path)
    return [*(as_it_was(entry, origin, folder) for entry in origin.sys_path), *own]


def working_directory(origin: Origin, folder: Folder) -> str:
    """Where the run was started. On a Ray node that has no such folder, the nearest thing to it."""
    if not origin.portable or os.path.isdir(origin.cwd):
        return origin.cwd
    copy = as_it_was(origin.cwd, origin, folder)
    return copy if os.path.isdir(copy) else str(folder.root)
