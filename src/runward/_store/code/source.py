"""A snapshot of a project's code and configs, so that edits made during a run change nothing.

It mirrors the project's folders under their full paths. `selection` chooses the files, and
`frozen` serves them.
"""

import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from runward._model.errors import RunwardError
from runward._model.spec import Origin
from runward._store import files
from runward._store.code.frozen import copies
from runward._store.code.selection import Selection, project_paths
from runward._store.folder import Folder, is_run
from runward._store.format_1.snapshots import editable_folders

_MARKS = (".written", ".told", ".commands")


class Source:
    """The files, chosen and checked against the limits, and not yet saved."""

    def __init__(self, origin: Origin, arguments: Iterable[str]) -> None:
        """`arguments` are texts that may name files: the script, its arguments, config values."""
        self.name = f"{os.urandom(8).hex()}.source"
        self._taken_at, self.arguments = time.time(), list(arguments)
        loaded = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
        required = [file for file in loaded if isinstance(file, str) and file.endswith(".py")]
        paths = project_paths(origin.sys_path)
        self._chosen = Selection(origin.cwd, paths, required, self.arguments, whole=origin.portable)

    @property
    def configs(self) -> list[str]:
        """The files that are not Python, with those that the program names first."""
        return [path for path in self._chosen.files if not path.endswith(".py")]

    @property
    def modules(self) -> list[str]:
        return [path for path in self._chosen.files if path.endswith(".py")]

    @property
    def named(self) -> list[str]:
        """The configs that the arguments name, whatever their suffixes."""
        return [path for path in self._chosen.named if path in self._chosen.files]

    def save(self, folder: Folder) -> None:
        """Only its owner can enter it, since the project may be in a folder that others can't.

        A file that the run's last snapshot has too is a link to that copy.
        """
        mirror, chosen = folder.code / self.name, self._chosen
        earlier = filter(holds_only_copies, folder.code.glob("*.source"))
        last = max(earlier, key=lambda each: (each / copies.INDEX).stat().st_mtime, default=None)
        mirror.mkdir(0o700)
        for parent in set(map(os.path.dirname, chosen.files)):
            files.make_folder(Path(f"{mirror}{parent}"))
        sizes = {}
        for path in chosen.files:
            try:
                with open(path, "rb", buffering=0) as file:
                    text, mode = file.read(), os.fstat(file.fileno()).st_mode
            except OSError:  # The program couldn't read it either.
                continue
            copy, mode = f"{mirror}{path}", mode & 0o755 | 0o600
            if not (last and _link_if_same(f"{last}{path}", copy, text, mode)):
                files.write_new(copy, [text], durably=False, mode=mode)
            sizes[path] = len(text)
        index = copies.Index(
            taken_at=self._taken_at,
            roots=chosen.roots,
            sizes=sizes,
            named=sorted(set(chosen.named)),
            unlisted=chosen.unlisted(),
            editable=chosen.editable,
        )
        files.write_new(mirror / copies.INDEX, [json.dumps(index).encode()], durably=False)
        _flush([mirror, *mirror.rglob("*")])


def _link_if_same(earlier: str, copy: str, text: bytes, mode: int) -> bool:
    with suppress(OSError):  # Some filesystems have no links.
        if copies.read(earlier) == text and not (os.stat(earlier).st_mode ^ mode) & 0o100:
            os.link(earlier, copy)
            return True
    return False


def _flush(paths: list[Path]) -> None:
    """A disk takes many flushes at once for little more than the cost of one."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1 + min(len(paths) // 16, 15)) as threads:
        list(threads.map(lambda path: files.sync(path), paths))


def holds_only_copies(mirror: Path) -> bool:
    """Not so if workers ran inside it, and may have written files beside their code."""
    return (mirror / copies.INDEX).exists() and not (mirror / copies.INHABITED).exists()


def has_edited_module(mirror: str, later: str = "") -> bool:
    """Whether a snapshot's Python files differ from a `later` one's, or else from the project's."""
    paths = _copied_into(mirror) & _copied_into(later or mirror)
    modules = (path for path in paths if path.endswith(".py"))
    return any(copies.read(mirror + path) != copies.read(later + path) for path in modules)


def _copied_into(mirror: str) -> set[str]:
    index = copies.read_index(mirror)
    return set(index["sizes"] if index else ())


def retire(mirror: Path) -> None:
    """Leave only the copies. Other snapshots would take its marks for another run's."""
    for name in _MARKS:
        files.remove(mirror / name)


def contents_of(mirror: Path, origin: Origin) -> tuple[str, list[str]]:
    """The project's folder, and the full paths of all the files of which there are copies."""
    index = copies.read_index(str(mirror))
    names = (name.partition("/") for name in files.names_below(mirror))
    paths = [
        f"/{top}/{rest}" for top, _, rest in names if top not in _MARKS and rest[-1:] not in "/"
    ]
    if index and not holds_only_copies(mirror):
        paths = [path for path in paths if path in index["sizes"]]
    for start in (*origin.sys_path[:1], origin.cwd):
        for root in index["roots"] if index else [origin.cwd]:
            if Path(start).is_relative_to(root):
                return root, sorted(paths)
    return origin.cwd, sorted(paths)


def mirror_of(origin: Origin, folder: Folder) -> str | None:
    return str(folder.code / origin.source) if origin.source else None


def copies_of(origin: Origin, folder: Folder, attempt: str = "") -> copies.Copies | None:
    mirror = mirror_of(origin, folder)
    return copies.load(mirror, attempt) if mirror else None


def check_kept(origin: Origin, folder: Folder) -> None:
    if (mirror := mirror_of(origin, folder)) and not os.path.isdir(mirror):
        raise RunwardError(f"the run's copy of your code, {mirror}, is gone: start the run again")


def as_it_was(path: str, origin: Origin, folder: Folder) -> str:
    """The snapshot's copy of a file or a folder, if it has one."""
    mirror = mirror_of(origin, folder)
    if mirror and os.path.exists(copy := mirror + os.path.realpath(path)):
        return copy
    return os.path.normpath(path)


def as_written(text: str, origin: Origin, folder: Folder) -> str:
    """With the paths of the user's own files in place of their copies'."""
    mirror = mirror_of(origin, folder)
    return text.replace(mirror, "") if mirror else text


def place_of(project_folder: str, origin: Origin, folder: Folder) -> str:
    """Where a worker finds a folder of code: in the project, unless its node lacks that.

    A snapshot with no index can't be served from the project, so workers run inside it.
    """
    mirror = mirror_of(origin, folder)
    if not (mirror and origin.portable):
        return project_folder
    copy = as_it_was(project_folder, origin, folder)
    if not copy.startswith(mirror):
        return project_folder
    # A node that doesn't see the run's folder may have another folder of the project's name.
    is_here = os.path.isdir(project_folder) and (
        is_run(folder.root) or set(os.listdir(copy)) <= set(os.listdir(project_folder))
    )
    if is_here and os.path.exists(f"{mirror}/{copies.INDEX}"):
        return project_folder
    Path(mirror, copies.INHABITED).touch(files.FILE_MODE)
    return copy


def search_path(origin: Origin, folder: Folder, own: Sequence[str]) -> list[str]:
    """A worker's `sys.path`. `own` is that of its Python."""
    if not origin.portable:
        return list(origin.sys_path)
    editable: list[str] = []
    if mirror := mirror_of(origin, folder):
        index = copies.read_index(mirror)
        editable = index["editable"] if index else editable_folders(mirror)
    first, last = (
        [place_of(entry, origin, folder) for entry in entries]
        for entries in (origin.sys_path, editable)
    )
    return [*first, *own, *last]


def working_directory(origin: Origin, folder: Folder) -> str:
    """Where the run was started. On a Ray node that has no such folder, the nearest thing to it."""
    if not origin.portable or os.path.isdir(origin.cwd):
        return origin.cwd
    copy = place_of(origin.cwd, origin, folder)
    return copy if os.path.isdir(copy) else str(folder.root)
