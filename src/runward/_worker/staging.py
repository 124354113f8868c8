"""Getting a reported folder into the run's staging folder, or to the run's URL.

Files are never hard-linked, since users write to the same file again in the next epoch.
"""

import errno
import os
import shutil
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import msgspec

from runward._core.group.messages import Shard
from runward._core.shards import RANKS
from runward._model.checkpoints import StateSave
from runward._model.errors import UsageError
from runward._protocol.worker import Launch
from runward._store import files
from runward._store.checkpoints import remote, transfer
from runward._store.checkpoints.pins import manifest_path, owner_of, pinned
from runward._store.folder import Folder, StrPath, is_url
from runward._store.holder import Holder

Work = Callable[[], None]

_SHARED = (
    *("nfs", "lustre", "gpfs", "beegfs", "wekafs", "panfs", "ceph", "cifs", "smb", "afs", "dvs"),
    *("gfs2", "ocfs2", "pvfs2", "9p", "virtiofs", "fuse.glusterfs", "fuse.ceph", "fuse.juicefs"),
    *("fuse.sshfs", "fuse.gcsfuse", "fuse.s3fs", "fuse.daos", "fuse.quobyte", "fuse.mfs"),
)
"""The types of filesystem that nodes share. Missing one at worst keeps a stale copy of a file."""


class Upload(msgspec.Struct):
    """A checkpoint to report, and how."""

    path: str
    name: str | None
    move: bool
    leave: bool
    in_background: bool
    state: StateSave | None = None


def prepare(
    folder: Folder, upload: Upload, target: Path, place: str | None, launch: Launch
) -> tuple[Shard, list[Work]]:
    """The shard, and the steps that copy it to `target` and make it last.

    `place` is its URL, if the run's checkpoints have one.
    """
    shard = partial(Shard, name=upload.name, taken_at=time.time(), rank=launch.rank)
    if place is not None and remote.is_place(upload.path):  # Retention may take the original.
        fetch = partial(transfer.download, upload.path, target)
        send = partial(_upload, target, place, launch, consume=True)
        return shard(place, external=True, source=upload.path), [fetch, send]
    if is_url(upload.path):  # The user has put it there.
        return shard(upload.path, external=True), []
    source = Path(os.path.realpath(upload.path))
    is_uploaded = place is not None and (not upload.leave or _holds(folder.path, source))
    stays = upload.leave or (is_uploaded and not upload.move)
    path, copy = _stage(folder, source, target, move=upload.move, leave=stays)
    origin = _identity(path if upload.move else source, launch)
    if place is not None and is_uploaded:
        send = partial(_upload, path, place, launch, consume=_holds(folder.staging, path))
        return shard(place, external=True, source=origin), [*copy, send]
    external = not _holds(folder.path, path)
    seal = partial(files.seal_tree, path, restrict=not external)
    return shard(str(path), external=external, source=origin), [*copy, seal]


def _identity(source: Path, launch: Launch) -> str:
    """A name that is equal for two ranks only if they mean one folder, as /tmp/x may not be."""
    if launch.local_size == launch.world_size or not source.exists():
        return str(source)
    found = source.stat()
    return (
        f"{_disk(found.st_dev, next(filter(os.path.ismount, [source, *source.parents])))}{source}"
    )


@cache
def _disk(device: int, mount: Path) -> str:
    """A prefix that names a node's own disk. It is empty for a filesystem that nodes share."""
    import psutil

    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    if kinds.get(mount, "").startswith(_SHARED):
        return ""
    return f"{Holder.here().boot or os.uname().nodename}:{device}:"


def _upload(path: Path, place: str, launch: Launch, *, consume: bool) -> None:
    transfer.upload(path, place, launch.rank, is_alone=launch.world_size == 1)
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
    if os.path.lexists(f"{source}/{RANKS}"):
        raise UsageError(f"{source} {transfer.RESERVED}")
    if (owner := owner_of(source)) and manifest_path(*owner).exists():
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
    return {
        *own,
        folder.code,
        folder.provenance,
        folder.inventory,
        folder.views,
        folder.metrics(0).parent,
    }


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
    """Copy in what links point to outside the checkpoint, since that may change or go."""
    for link in filter(Path.is_symlink, map(target.joinpath, files.names_below(target))):
        real = link.resolve()
        if real.exists() and not real.is_relative_to(target.resolve()):
            link.unlink()
            (_copy_tree if real.is_dir() else shutil.copy)(real, link)
