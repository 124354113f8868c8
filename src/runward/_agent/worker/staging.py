"""Getting a reported folder into the run's staging folder, and onto the disk.

Never by hard link: users write to the same file again in the next epoch.
"""

import errno
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from runward._core.errors import UsageError
from runward._store import files
from runward._store.commits import copy_path
from runward._store.folder import Folder
from runward._store.pins import manifest_path, owner_of, pinned

Work = Callable[[], None]


def stage(
    folder: Folder, source: Path, target: Path, *, move: bool, leave: bool
) -> tuple[Path, Work]:
    """Do at once what is quick. Returns where the files will be, and the work that is left.

    With `move` the folder is ours as soon as this returns. With `leave` it isn't copied.
    """
    if not source.is_dir():
        problem = "is a file" if source.exists() else "does not exist"
        raise UsageError(f"a checkpoint must be a folder, but {source} {problem}")
    source, run = source.resolve(), folder.path.resolve()
    if run.is_relative_to(source) or source in _own_folders(folder):
        raise UsageError(f"{source} holds the run's own files; give the checkpoint its own folder")
    owner = owner_of(source)
    if owner is not None and manifest_path(owner, source.name).exists():
        return target, partial(_copy, source, target)
    if source.is_relative_to(folder.staging.resolve()) or (leave and source.is_relative_to(run)):
        return source, partial(files.seal_tree, source)
    if leave:
        return source, partial(files.seal_tree, source, restrict=False)
    if not move:
        copy = copy_path(target, source)
        return copy, partial(_copy, source, copy)
    if Path.cwd().is_relative_to(source):
        raise UsageError(f"{source} holds the working directory, so it can't be moved into the run")
    files.make_folder(target.parent)
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        aside = source.rename(source.with_name(f".runward-{os.urandom(6).hex()}"))
        return target, partial(_copy, aside, target, consume=True)
    return target, partial(_seal_moved, target)


def _own_folders(folder: Folder) -> list[Path]:
    own = (folder.checkpoints, folder.manifests, folder.staging, folder.logs, folder.journal)
    return [path.resolve() for path in (*own, folder.code, folder.metrics(0).parent)]


def _copy(source: Path, target: Path, *, consume: bool = False) -> None:
    try:
        with pinned(source):
            _copy_tree(source, target)
        files.seal_tree(target)
    except BaseException:
        files.remove_tree(target)
        raise
    if consume:
        files.remove_tree(source)


def _copy_tree(source: Path, target: Path) -> None:
    """`shutil.copytree` would flatten errors into text, and the errno decides about retries."""
    files.make_folder(target)
    for entry in source.iterdir():
        try:
            (_copy_tree if entry.is_dir() else shutil.copy)(entry, target / entry.name)
        except FileNotFoundError:
            # Another rank may be at work in this folder, renaming its temporary files.
            if os.path.lexists(entry) or not source.is_dir():
                raise


def _seal_moved(target: Path) -> None:
    """A link to something outside would leave the checkpoint at the mercy of that file."""
    for link in [path for path in target.rglob("*") if path.is_symlink()]:
        real = link.resolve()
        if real.exists() and not real.is_relative_to(target.resolve()):
            link.unlink()
            (_copy_tree if real.is_dir() else shutil.copy)(real, link)
    files.seal_tree(target)
