"""Getting a reported folder into the run's staging folder, or to the run's URL.

Never by hard link: users write to the same file again in the next epoch.
"""

import errno
import os
import shutil
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import msgspec

from runward._core.errors import UsageError
from runward._core.group.messages import Shard
from runward._store import files, remote
from runward._store.folder import Folder, StrPath, is_url
from runward._store.pins import manifest_path, owner_of, pinned

Work = Callable[[], None]


class Upload(msgspec.Struct):
    """A checkpoint to report, and how."""

    path: str
    name: str | None
    move: bool
    leave: bool
    in_background: bool


def prepare(
    folder: Folder, upload: Upload, target: Path, place: str | None
) -> tuple[Shard, list[Work]]:
    """The shard, and the steps that copy it to `target` and make it last.

    `place` is its URL, if the run's checkpoints have one.
    """
    if place is not None and remote.is_place(upload.path):  # Retention may take the original.
        fetch = partial(remote.download, upload.path, target)
        send = partial(_upload, target, place, consume=True)
        return Shard(place, upload.name, external=True), [fetch, send]
    if is_url(upload.path):  # The user has put it there.
        return Shard(upload.path, upload.name, external=True), []
    source = Path(os.path.realpath(upload.path))
    is_uploaded = place is not None and (not upload.leave or _holds(folder.path, source))
    stays = upload.leave or (is_uploaded and not upload.move)
    path, copy = _stage(folder, source, target, move=upload.move, leave=stays)
    if place is not None and is_uploaded:
        send = partial(_upload, path, place, consume=_holds(folder.staging, path))
        return Shard(place, upload.name, external=True), [*copy, send]
    shard = Shard(
        str(path),
        upload.name,
        external=not _holds(folder.path, path),
        source=str(path if upload.move else source),
        taken_at=time.time(),
    )
    return shard, [*copy, partial(files.seal_tree, path, restrict=not shard.external)]


def _upload(path: Path, place: str, *, consume: bool) -> None:
    remote.upload(path, place)
    if consume:
        files.remove_tree(path)


def _stage(
    folder: Folder, source: Path, target: Path, *, move: bool, leave: bool
) -> tuple[Path, list[Work]]:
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
        return target, [partial(_copy_committed, source, target)]
    if leave or _holds(folder.staging, source):
        return source, []
    if not move:
        return target, [partial(_copy, source, target)]
    if _holds(source, Path.cwd()):
        raise UsageError(f"{source} holds the working directory, so it can't be moved into the run")
    files.make_folder(target.parent)
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        aside = source.rename(source.with_name(f".runward-{os.urandom(6).hex()}"))
        return target, [partial(_copy, aside, target, consume=True)]
    return target, [partial(_replace_links, target)]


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
