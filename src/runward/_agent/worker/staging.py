"""Getting a reported folder into the run's staging folder.

Never by hard link: users write to the same file again in the next epoch.
"""

import errno
import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from runward._core.errors import UsageError
from runward._store import files
from runward._store.folder import Folder, StrPath
from runward._store.pins import manifest_path, owner_of, pinned

Work = Callable[[], None]


def stage(
    folder: Folder, source: Path, target: Path, *, move: bool, leave: bool
) -> tuple[Path, Work]:
    """Do at once what is quick. Returns where the files will be, and the work that is left.

    With `move` the folder is ours as soon as this returns. With `leave` it isn't copied.
    No path may have a symbolic link in it.
    """
    if not source.is_dir():
        problem = "is a file" if source.exists() else "does not exist"
        raise UsageError(f"a checkpoint must be a folder, but {source} {problem}")
    if _holds(source, folder.path) or source in _own_folders(folder):
        raise UsageError(f"{source} holds the run's own files; give the checkpoint its own folder")
    owner = owner_of(source)
    if owner is not None and manifest_path(owner, source.name).exists():
        return target, partial(_copy_committed, source, target)
    if leave or _holds(folder.staging, source):
        return source, lambda: None
    if not move:
        return target, partial(_copy, source, target)
    if _holds(source, Path.cwd()):
        raise UsageError(f"{source} holds the working directory, so it can't be moved into the run")
    files.make_folder(target.parent)
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        aside = source.rename(source.with_name(f".runward-{os.urandom(6).hex()}"))
        return target, partial(_copy, aside, target, consume=True)
    return target, partial(_replace_links, target)


def _holds(outer: Path, inner: Path) -> bool:
    """`Path.is_relative_to`, at a twentieth of the cost."""
    return inner.parts[: len(outer.parts)] == outer.parts


@cache
def _own_folders(folder: Folder) -> set[Path]:
    own = (folder.checkpoints, folder.manifests, folder.staging, folder.logs, folder.journal)
    return {*own, folder.code, folder.metrics(0).parent}


def _copy(source: Path, target: Path, *, consume: bool = False) -> None:
    try:
        files.make_folder(target.parent)
        _copy_tree(source, target)
    except BaseException:
        files.remove_tree(target)
        raise
    if consume:
        files.remove_tree(source)


def _copy_committed(source: Path, target: Path) -> None:
    with pinned(source):
        _copy(source, target)


def _copy_tree(source: StrPath, target: StrPath) -> None:
    """`shutil.copytree` would flatten errors into text, and the errno decides about retries."""
    os.mkdir(target, files.FOLDER_MODE)
    with os.scandir(source) as entries:
        for entry in entries:
            copy = _copy_tree if entry.is_dir() else shutil.copy
            try:
                copy(entry.path, os.path.join(target, entry.name))
            except FileNotFoundError:
                # Another rank may be at work in this folder, renaming its temporary files.
                if os.path.lexists(entry) or not os.path.isdir(source):
                    raise


def _replace_links(target: Path) -> None:
    """A link to something outside would leave the checkpoint at the mercy of that file."""
    for link in [path for path in target.rglob("*") if path.is_symlink()]:
        real = link.resolve()
        if real.exists() and not real.is_relative_to(target.resolve()):
            link.unlink()
            (_copy_tree if real.is_dir() else shutil.copy)(real, link)
