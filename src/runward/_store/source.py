"""A snapshot of a project's source, so that edits made while a run queues change nothing.

It mirrors the project's folders under their full paths. Source files are copied. All else is
linked, so that code which finds its data beside its own file still does.
"""

import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NoReturn

from runward._core.errors import UsageError
from runward._core.spec import Origin
from runward._store import files
from runward._store.folder import Folder, is_run

MAX_BYTES = 100 * 1024 * 1024
MAX_FILES = 20_000
GLANCE = 2_000
"""A folder with no Python file among this many entries holds data."""
PATIENCE = 200
"""How many folders are looked into in vain, below one that has no Python file."""

_COPIED = (".py", ".yaml", ".yml", ".toml", ".cfg", ".ini")
_MARKS_A_PROJECT = (".git", "pyproject.toml", "setup.py")
_MARKS_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_INSTALLED = {"site-packages", "dist-packages", "node_modules"}
_EDITABLE = "editable.json"
_RUNWARD = Path(__file__).resolve().parents[1]


def project_paths(sys_path: Iterable[str]) -> list[str]:
    """The entries that are not Python's own, nor there for runward alone."""
    homes = (sys.prefix, sys.base_prefix)
    prefixes = [Path(home, lib) for home in homes for lib in ("lib", sys.platlibdir)]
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
        packages = _editable_packages()
        self._editable = [str(package.parent) for package in packages]
        roots = {*map(_root_of, starts), *(_root_of(package.parent) for package in packages)}
        self._roots = [r for r in roots if not roots.intersection(r.parents)]
        self._copies: dict[Path, int] = {}
        self._bytes = 0
        self._seen: set[Path] = set()
        # A script in a subfolder may put the rest of its project on `sys.path` only once it runs.
        for start in (*starts, *packages, *map(_root_of, starts[:1])):
            self._walk(start, PATIENCE)
        modules = (str(package.with_suffix(".py")) for package in packages)
        for file in (*required, *modules):
            path = Path(os.path.realpath(os.path.dirname(file)), os.path.basename(file))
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
                for entry in map(Path, entries):
                    is_left_out = entry.name == "__pycache__" or entry == folder.root
                    if not (is_left_out or entry in folders or entry in self._copies):
                        _mirrored(entry, mirror).symlink_to(entry)
        files.make_folder(mirror)
        if self._editable:
            (mirror / _EDITABLE).write_text(json.dumps(self._editable))

    def _is_inside(self, path: Path) -> bool:
        return any(path.is_relative_to(root) for root in self._roots)

    def _walk(self, folder: Path, patience: int) -> None:
        if folder in self._seen:
            return
        self._seen.add(folder)
        with suppress(OSError), os.scandir(folder) as listing:
            entries = list(islice(listing, GLANCE))
            names = {entry.name for entry in entries}
            if names & _MARKS_AN_ENVIRONMENT or ("journal" in names and is_run(folder)):
                return
            has_code = any(name.endswith(".py") for name in names)
            if len(entries) == GLANCE and not has_code:
                return
            entries += islice(listing, MAX_FILES)
            if len(entries) > MAX_FILES:  # Each would need a link.
                _refuse(folder)
            for entry in entries:
                if entry.name.endswith(_COPIED) and entry.is_file():
                    self._add(Path(entry))
            below = [Path(entry) for entry in entries if _may_hold_code(entry)]
            if folder == _home():
                below = [path for path in below if not _is_another_project(path)]
            share = PATIENCE if has_code else (patience - 1) // max(1, len(below))
            for path in below if share else ():
                self._walk(path, share)

    def _add(self, path: Path) -> None:
        if path in self._copies or not os.access(path, os.R_OK):
            return
        self._copies[path] = path.stat().st_size
        self._bytes += self._copies[path]
        if self._bytes > MAX_BYTES or len(self._copies) > MAX_FILES:
            weights: Counter[Path] = Counter()
            for copy, size in self._copies.items():
                weights[copy.parent] += size if self._bytes > MAX_BYTES else 1
            _refuse(weights.most_common(1)[0][0])


def _refuse(heaviest: Path) -> NoReturn:
    raise UsageError(
        f"the project's source is over {MAX_BYTES // 2**20} MiB or {MAX_FILES:,} files, with the "
        f"most in {heaviest}. Give the project a folder of its own, or set snapshot=False on the "
        "backend to run the files as they then are"
    )


def _editable_packages() -> list[Path]:
    """setuptools finds some editable installs by a table, and not by `sys.path`."""
    finders = [
        module for name, module in list(sys.modules.items()) if name.startswith("__editable__")
    ]
    return [
        Path(path)
        for finder in finders
        for name, place in getattr(finder, "MAPPING", {}).items()
        for path in [os.path.realpath(place)]
        if os.path.basename(path) == name and project_paths([os.path.dirname(path)])
    ]


def _may_hold_code(entry: os.DirEntry[str]) -> bool:
    """A link is followed only to a package, and never round in a circle."""
    if not entry.name.isidentifier() or entry.name in (*_INSTALLED, "__pycache__"):
        return False
    if not entry.is_symlink():
        return entry.is_dir()
    real = os.path.realpath(entry)
    is_circle = any(os.path.realpath(up) == real for up in Path(entry).parents)
    return os.path.isfile(f"{real}/__init__.py") and not is_circle


def _home() -> Path:
    return Path.home().resolve()


def _is_marked(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in _MARKS_A_PROJECT)


def _is_another_project(folder: Path) -> bool:
    return _is_marked(folder) and not os.path.exists(folder / "__init__.py")


def _root_of(folder: Path) -> Path:
    """A home folder may be a repository of settings, and is no project. Nor is what is above it."""
    home, cwd = _home(), Path.cwd()
    above = [up for up in (folder, *folder.parents) if not home.is_relative_to(up)]
    return next(filter(_is_marked, above), cwd if cwd in above else folder)


def _mirrored(path: Path, mirror: Path) -> Path:
    return mirror / path.relative_to(path.anchor)


def as_it_was(path: str, origin: Origin, folder: Folder) -> str:
    """The snapshot's copy of a file or a folder, if it has one."""
    if origin.source:
        copy = _mirrored(Path(os.path.realpath(path)), folder.code / origin.source)
        if copy.exists():
            return str(copy)
    return os.path.normpath(path)


def as_written(text: str, origin: Origin, folder: Folder) -> str:
    """With the paths of the user's own files in place of their copies'."""
    return text.replace(str(folder.code / origin.source), "") if origin.source else text


def search_path(origin: Origin, folder: Folder, own: Sequence[str]) -> list[str]:
    """A worker's `sys.path`. `own` is that of its Python."""
    if not origin.portable:
        return list(origin.sys_path)
    editable = []
    if origin.source and (table := folder.code / origin.source / _EDITABLE).exists():
        editable = json.loads(table.read_text())
    first, last = (
        [as_it_was(entry, origin, folder) for entry in entries]
        for entries in (origin.sys_path, editable)
    )
    return [*first, *own, *last]


def working_directory(origin: Origin, folder: Folder) -> str:
    """Where the run was started. On a Ray node that has no such folder, the nearest thing to it."""
    if not origin.portable or os.path.isdir(origin.cwd):
        return origin.cwd
    copy = as_it_was(origin.cwd, origin, folder)
    return copy if os.path.isdir(copy) else str(folder.root)
