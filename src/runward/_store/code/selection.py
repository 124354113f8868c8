"""Choosing the files of a snapshot, in a time that doesn't grow with the data around them.

First comes what the program is seen to need: its modules, what they import, and the configs that
they or the arguments name. Then comes the rest of the project, nearest first.
"""

import os
import re
import stat
import sys
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from runward._model.errors import UsageError
from runward._store.code.frozen import kinds
from runward._store.code.frozen.copies import read, spellings
from runward._store.folder import is_run


class Budget(NamedTuple):
    """How much more a selection may copy and look at."""

    files: int
    size: int
    entries: int
    """How many of folders' entries are looked at. A folder itself counts as `_FOLDER_COST`."""
    refuses: bool = False
    """Whether to raise when it is spent, and not leave the rest out."""


WHOLE = Budget(20_000, 100 * 2**20, 500_000, refuses=True)
"""The budget for a cluster, whose nodes may have nothing but the snapshot."""
NEEDED = Budget(5_000, 50 * 2**20, 50_000)
NEARBY = Budget(500, 10 * 2**20, 10_000)
ENTRIES_TO_SAMPLE = 2_000
"""A folder with no Python file among this many entries holds data."""
MAX_BARE_FOLDERS = 200
"""How many folders are looked into in vain, below one that has no Python file."""
MAX_JSON = 100
"""A folder with more JSON files than this holds data."""
MAX_SCANNED_BYTES = 1024 * 1024

_FOLDER_COST = 20
_CROWD = 100
_MARKS_A_PROJECT = (".git", "pyproject.toml", "setup.py")
_MARKS_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_INSTALLED = {"site-packages", "dist-packages", "node_modules"}
_OUTPUTS = {"outputs", "multirun", "lightning_logs", "wandb", "mlruns", "checkpoints"}
_RUNWARD = str(Path(__file__).resolve().parents[2])
_THE_KERNELS = re.compile(r"/(proc|sys|dev(?!/shm/))/")
_IMPORT = re.compile(r"\n[ \t]*(?:from +(\w+)|import +([\w., ]+))")
_SUFFIX = re.compile(rf"\.(?:{'|'.join(s[1:] for s in kinds.CONFIG_SUFFIXES)}|json)(?![\w(.])")
_PATH_BACKWARDS = re.compile(r"[\w./~+-]*")


def project_paths(sys_path: Iterable[str]) -> list[str]:
    """The entries that are not Python's own, nor there for runward alone."""
    return [
        entry
        for entry in dict.fromkeys(map(os.path.realpath, sys_path))
        if not _is_installed(entry) and entry != os.path.dirname(_RUNWARD) and os.path.exists(entry)
    ]


def root_of(folder: str, cwd: str) -> str:
    """A home folder may be a repository of settings, and is no project. Nor is one above it."""
    ups, home = (Path(folder), *Path(folder).parents), Path(os.path.realpath(Path.home()))
    above = [str(up) for up in ups if not home.is_relative_to(up)]
    return next(filter(_is_marked, above), cwd if cwd in above else folder)


def is_not_source(folder: str, names: Collection[str]) -> bool:
    """Whether a folder with these names in it is an environment, a cache or a tool's outputs."""
    own, has_code = os.path.basename(folder), any(name.endswith(".py") for name in names)
    is_installed = own in (*_INSTALLED, "__pycache__") or not _MARKS_AN_ENVIRONMENT.isdisjoint(
        names
    )
    return is_installed or (own in _OUTPUTS and not has_code)


def _is_installed(path: str) -> bool:
    return bool(_INSTALLED.intersection(path.split(os.sep))) or f"{path}/".startswith(
        _pythons_own(sys.prefix, sys.base_prefix, sys.platlibdir)
    )


@cache
def _pythons_own(prefix: str, base: str, platlibdir: str) -> tuple[str, ...]:
    folders = [f"{home}/{lib}" for home in (prefix, base) for lib in ("lib", platlibdir)]
    return tuple(f"{os.path.realpath(folder)}/" for folder in (*folders, f"{prefix}/bin", _RUNWARD))


class Selection:
    """Walks a project, and lists in `files` the code and configs to copy, with their sizes."""

    def __init__(
        self,
        cwd: str,
        folders: Sequence[str],
        required: Iterable[str],
        arguments: Iterable[str],
        *,
        whole: bool,
    ) -> None:
        """`required` files are taken if they are in a project, whatever their folders look like."""
        self._cwd, self._home = cwd, os.path.realpath(Path.home())
        starts = [folder for folder in folders if os.path.isdir(folder)]
        packages = editable_packages()
        self.editable = [os.path.dirname(package) for package in packages]
        self.roots = sorted({root_of(folder, cwd) for folder in (*starts, *self.editable)})
        self.files: dict[str, int] = {}
        self.named: list[str] = []
        self._unlisted: list[str] = []
        self._seen: set[str] = set()
        self._queue: deque[tuple[str, int]] = deque()
        self._optional: list[tuple[str, int]] = []
        """JSON files, and folders whose names can't be imported."""
        self._imported: set[str] = set()
        self._unscanned = MAX_SCANNED_BYTES
        # A script in a subfolder may put the rest of its project on `sys.path` only once it runs.
        self._bases = list(dict.fromkeys([*starts, *(root_of(each, cwd) for each in starts[:1])]))

        self._left = WHOLE if whole else NEEDED
        for argument in arguments:
            self._take_argument(argument)
        for file in (*required, *(f"{package}.py" for package in packages)):
            self._take_required(file)
        for base in self._bases:
            self._queue += (
                (f"{base}/{name}", MAX_BARE_FOLDERS) for name in ("conf", "config", "configs")
            )
        self._walk()

        self._left, self._unscanned = self._left if whole else NEARBY, 0
        self._queue += ((folder, MAX_BARE_FOLDERS) for folder in (*self._bases, *packages))
        self._walk()
        self._take_optional()

    def unlisted(self) -> list[str]:
        """The folders that were left out, in whole or in part. Many in one folder count as that."""
        parents = Counter(map(os.path.dirname, set(self._unlisted)))
        crowded = {parent for parent, count in parents.items() if count > _CROWD}
        return sorted(crowded | {f for f in self._unlisted if os.path.dirname(f) not in crowded})

    def _take_required(self, file: str) -> None:
        if _is_installed(file):
            return
        path = spellings(os.path.join(self._cwd, file))[1]
        if not _is_installed(path) and path.startswith(
            tuple(os.path.join(r, "") for r in self.roots)
        ):
            self._take(path)
            if os.path.exists(f"{os.path.dirname(path)}/__init__.py"):
                self._queue.append((os.path.dirname(path), MAX_BARE_FOLDERS))

    def _take_argument(self, argument: str) -> None:
        """Take the files of an argument such as `--config=cfg.yaml`, `@args` or `a.yaml,b.yaml`."""
        if len(argument) > 4096 or "\0" in argument:
            return
        for word in {argument, argument.partition("=")[2], *re.split(r"[=,@\s]", argument)} - {""}:
            path = os.path.join(self._cwd, os.path.expanduser(word))
            if os.path.isdir(path) and kinds.is_config_folder(os.path.basename(path.rstrip("/"))):
                self._queue.append((os.path.realpath(path), MAX_BARE_FOLDERS))
            elif self._take_mentioned(path, is_argument=True):
                self.named += [] if self._says_data(path) else spellings(path)
            elif all(map(str.isidentifier, word.split("."))):
                self._queue_module(word.partition(".")[0])  # As after `-m`.

    def _take_mentioned(self, path: str, *, is_argument: bool = False) -> bool:
        """Take a config, wherever it is, and queue its folder, which may have what it includes."""
        if not os.path.isfile(path):
            return False
        names = spellings(path)
        if _is_installed(names[-1]) or _THE_KERNELS.match(names[-1]):
            return False
        if "/." in names[-1] and not (is_argument or names[-1].startswith(tuple(self.roots))):
            return False  # Other tools keep their settings, and their keys, in such places.
        is_data = self._says_data(names[1]) and not (is_argument and path.endswith(".json"))
        if not path.endswith(kinds.SOURCE_SUFFIXES) and (is_data or not _is_small_text(path)):
            return False
        for name in dict.fromkeys(names):
            self._take(name)
        if kinds.is_config_folder(os.path.basename(folder := os.path.dirname(names[1]))):
            self._queue.append((folder, MAX_BARE_FOLDERS))
        return True

    def _says_data(self, path: str) -> bool:
        """The names of the folders above a project say nothing of its files."""
        root = next((root for root in self.roots if path.startswith(f"{root}/")), None)
        return kinds.says_data(path[len(root) :] if root else os.path.basename(path))

    def _take(self, path: str) -> None:
        path = f"/{path.lstrip('/')}"
        if path in self.files or kinds.is_secret(path, self.roots):
            return
        try:
            found = os.stat(path)
        except OSError:
            return
        if not stat.S_ISREG(found.st_mode):
            return
        left, size = self._left, found.st_size
        if left.files < 1 or size > left.size:
            if left.refuses:
                raise self._refusal(path, size)
            self._unlisted += [os.path.dirname(path)] * path.endswith(".py")
            return
        self.files[path] = size
        self._left = left._replace(files=left.files - 1, size=left.size - size)
        if size < self._unscanned:
            self._unscanned -= size
            self._scan(path)
        if os.path.islink(path):
            self._take(os.path.realpath(path))

    def _scan(self, path: str) -> None:
        """Queue what a file imports, and the configs that it names."""
        text = (read(path) or b"").decode(errors="replace")
        for source, listed in _IMPORT.findall(f"\n{text}") if path.endswith(".py") else ():
            names = {source} if source else set(re.findall(r"(?:^|,) *(\w+)", listed))
            for name in sorted(names):
                self._queue_module(name)
        for name in set(_paths_in(text)):
            for base in {self._cwd, os.path.dirname(path)}:
                self._queue.append((os.path.join(base, os.path.expanduser(name)), -1))

    def _queue_module(self, name: str) -> None:
        for base in () if name in self._imported else self._bases:
            self._queue += ((f"{base}/{name}.py", 0), (f"{base}/{name}", MAX_BARE_FOLDERS))
        self._imported.add(name)

    def _walk(self) -> None:
        """The queue has folders with their patience, files with 0, and mere mentions with -1."""
        while self._queue:
            path, patience = self._queue.popleft()
            if patience < 0:
                if path not in self.files:
                    self._take_mentioned(path)
            elif not patience:
                self._take(path)
            elif path not in self._seen and path != _RUNWARD:
                self._seen.add(path)
                self._look_into(path, patience)

    def _look_into(self, folder: str, patience: int) -> None:
        left = self._left
        if left.entries <= 0 or (left.files < 1 and not left.refuses):
            self._unlisted.append(folder)
            return
        entries: list[os.DirEntry[str]] = []
        with suppress(OSError), os.scandir(folder) as listing:
            entries += islice(listing, ENTRIES_TO_SAMPLE)
            has_code = any(entry.name.endswith(".py") for entry in entries)
            if has_code or folder in self._bases:
                entries += islice(listing, left.entries)
            is_cut = next(listing, None) is not None
            self._left = left._replace(entries=left.entries - len(entries) - _FOLDER_COST)
            self._unlisted += [folder] * is_cut
            if has_code or len(entries) < ENTRIES_TO_SAMPLE or folder in self._bases:
                self._sort_out(folder, entries, patience)

    def _sort_out(self, folder: str, entries: list[os.DirEntry[str]], patience: int) -> None:
        names = {entry.name for entry in entries}
        is_foreign = names & _MARKS_AN_ENVIRONMENT or ("journal" in names and is_run(Path(folder)))
        has_code = any(name.endswith(".py") for name in names)
        is_output = os.path.basename(folder) in _OUTPUTS and not has_code
        if (is_foreign or is_output) and folder not in self._bases:
            return
        for name in sorted(names):
            if name.endswith(kinds.SOURCE_SUFFIXES):
                self._take(f"{folder}/{name}")
        json = [name for name in names if name.endswith(".json")]
        if len(json) > MAX_JSON and not kinds.is_config_folder(os.path.basename(folder)):
            json = list(filter(kinds.says_config, json))[:MAX_JSON]
        self._optional += ((f"{folder}/{name}", 0) for name in sorted(json))
        below = [
            e.path for e in entries if not is_foreign and folder != "/" and _may_hold_source(e)
        ]
        if folder == self._home:
            below = [path for path in below if not _is_another_project(path)]
        importable = [path for path in below if os.path.basename(path).isidentifier()]
        others = sorted(set(below) - set(importable))
        for paths, queue in ((sorted(importable), self._queue), (others, self._optional)):
            if share := MAX_BARE_FOLDERS if has_code else (patience - 1) // max(1, len(paths)):
                queue.extend((path, share) for path in paths)
            elif paths:
                self._unlisted.append(folder)

    def _take_optional(self) -> None:
        self._left = NEARBY
        while optional := self._optional:
            self._optional = []
            for path, patience in optional:
                if patience:
                    self._queue.append((path, patience))
                elif self._left.files and not self._says_data(path) and _is_small_text(path):
                    self._take(path)
            self._walk()

    def _refusal(self, path: str, size: int) -> UsageError:
        weights: Counter[str] = Counter()
        for file, file_size in (self.files | {path: size}).items():
            weights[os.path.dirname(file)] += file_size if self._left.files else 1
        return UsageError(
            f"the project's source is over {WHOLE.size // 2**20} MiB or {WHOLE.files:,} files, "
            f"with the most in {weights.most_common(1)[0][0]}. Give the project a folder of its "
            "own, or set snapshot=False on the backend to run the files as they then are"
        )


def _is_small_text(path: str) -> bool:
    is_small = os.path.isfile(path) and 0 < os.path.getsize(path) <= kinds.MAX_CONFIG_BYTES
    return is_small and b"\0" not in (read(path) or b"")


def _paths_in(text: str) -> Iterator[str]:
    """Looking for a suffix, and from there for a path's start, is much the quicker way round."""
    for suffix in _SUFFIX.finditer(text):
        before = text[max(0, suffix.start() - 500) : suffix.start()]
        if (found := _PATH_BACKWARDS.match(before[::-1])) and found[0]:
            yield found[0][::-1] + suffix[0]


def editable_packages() -> list[str]:
    """setuptools finds some editable installs by a table, and not by `sys.path`."""
    finders = [
        module for name, module in list(sys.modules.items()) if name.startswith("__editable__")
    ]
    return [
        path
        for finder in finders
        for name, place in getattr(finder, "MAPPING", {}).items()
        for path in [os.path.realpath(place)]
        if os.path.basename(path) == name and project_paths([os.path.dirname(path)])
    ]


def _may_hold_source(entry: os.DirEntry[str]) -> bool:
    """A link is followed only to a package or to configs, and never round in a circle."""
    if entry.name.startswith(".") or entry.name in _INSTALLED or entry.name == "__pycache__":
        return False
    if not entry.is_symlink():
        return entry.is_dir()
    if not (kinds.is_config_folder(entry.name) or os.path.isfile(f"{entry.path}/__init__.py")):
        return False
    real = os.path.realpath(entry)
    is_circle = any(os.path.realpath(up) == real for up in Path(entry).parents)
    return os.path.isdir(real) and not is_circle


def _is_marked(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{mark}") for mark in _MARKS_A_PROJECT)


def _is_another_project(folder: str) -> bool:
    return _is_marked(folder) and not os.path.exists(f"{folder}/__init__.py")
