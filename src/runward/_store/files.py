"""Writing files so that they survive a crash, and only their owner can change them."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runward._store import caches

FILE_MODE = 0o644
FOLDER_MODE = 0o755
PRIVATE_MODE = 0o600
"""For a file with source code or captured values, in which there may be a key."""

PASSING = (errno.EIO, errno.ESTALE)
"""The errors of a shared filesystem's bad moment."""

NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EMLINK)
"""How filesystems refuse a hard link. BeeGFS allows one only within a folder."""


def make_folder(path: Path, *, durably: bool = False) -> Path:
    """Make a folder and its parents with `FOLDER_MODE`, which `Path.mkdir` gives no parent."""
    try:
        path.mkdir(FOLDER_MODE)  # Unlike a look, this isn't answered from a cache.
    except FileNotFoundError:
        make_folder(path.parent, durably=durably)
        path.mkdir(FOLDER_MODE, exist_ok=True)
    except OSError:
        if not path.is_dir():
            raise
        return path
    if durably:
        sync(path.parent)
    return path


def make_private(folder: Path) -> None:
    """Let only its owner enter. Some filesystems have no modes to change."""
    with suppress(OSError):
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~0o077)


def open_to_append(path: Path) -> int:
    make_folder(path.parent)
    caches.revalidate(path)  # Another host may have appended to it.
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, FILE_MODE)


def write_all(fd: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def append(path: Path, data: bytes) -> None:
    with open(open_to_append(path), "ab") as file:
        file.write(data)


def write_new(
    path: Path | str,
    parts: Iterable[bytes | memoryview],
    *,
    durably: bool = True,
    mode: int = FILE_MODE,
) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        for part in parts:
            write_all(fd, part)
        if durably:
            os.fsync(fd)
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(fd)


def draft_of(path: Path) -> Path:
    """Return a fresh hidden name beside `path`, to write to and then rename."""
    return path.with_name(f".{os.urandom(6).hex()}.draft")


def is_draft(name: str) -> bool:
    return bool(re.fullmatch(r"\.[0-9a-f]+\.draft", name))


def without_drafts(names: Iterable[str]) -> list[str]:
    """Leave out the files that another process is still writing, and is about to rename."""
    return [name for name in names if not is_draft(os.path.basename(name))]


def replace(path: Path, data: bytes) -> None:
    """Replace a file atomically, without flushing it. A crash may lose the new content."""
    draft = draft_of(path)
    write_new(draft, [data], durably=False)
    draft.replace(path)


def publish(draft: Path, path: Path) -> None:
    """Give a whole file a name that no other has, or raise `FileExistsError`.

    Without hard links, the name is won by renaming a folder to `path.claim`, which fails once that
    holds anything. The file travels in the folder, so a loser can finish a dead winner's work.
    """
    try:
        os.link(draft, path)
        return
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
    parcel = make_folder(draft_of(path))
    write_new(parcel / "taken", [], durably=False)
    draft.rename(parcel / path.name)
    sync(parcel)
    try:
        parcel.rename(path.with_suffix(".claim"))
    except OSError as error:
        remove_tree(parcel)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
    finally:
        finish_publishing(path)


def finish_publishing(path: Path) -> None:
    """Give a file its name, if its publisher has won that and got no further."""
    with suppress(FileNotFoundError):
        (path.with_suffix(".claim") / path.name).rename(path)


def sync(path: Path | str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_up_to(folder: Path, root: Path) -> None:
    """Make the names in `folder` last, and its own name in each folder from there up to `root`."""
    for each in (folder, *folder.parents[: len(folder.parts) - len(root.parts)]):
        sync(each)


def seal_tree(root: Path, *, restrict: bool = True) -> None:
    """Flush a tree to disk, and take write permission from everyone but its owner."""
    for folder, _, names in os.walk(root, topdown=False, onerror=_raise_unless_gone):
        for path in (*(os.path.join(folder, name) for name in names), folder):
            with suppress(FileNotFoundError):  # Other ranks may still be writing beside us.
                seal_file(path, restrict=restrict)


def seal_file(path: Path | str, *, restrict: bool = True) -> None:
    mode = os.lstat(path).st_mode
    if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
        wanted = stat.S_IMODE(mode) & ~0o022 | (0o700 if stat.S_ISDIR(mode) else 0)
        if restrict and wanted != stat.S_IMODE(mode):
            os.chmod(path, wanted)
        sync(path)


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def remove(path: Path) -> None:
    """Remove a file or a tree, if it is there."""
    remove_tree(path) if path.is_dir() else path.unlink(missing_ok=True)


def remove_tree(path: Path) -> None:
    """Remove a tree as far as possible. A later clean-up tries what is left again."""
    shutil.rmtree(path, ignore_errors=True)


def names_in(folder: Path | str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(os.listdir(folder))
    with suppress(FileNotFoundError, NotADirectoryError):
        caches.revalidate(folder)
        return sorted(os.listdir(folder))
    return []


def names_below(folder: Path | str, prefix: str = "") -> list[str]:
    """List a folder's files and links at any depth, and its empty folders with a final "/"."""
    names = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                inner = f"{prefix}{entry.name}/"
                names += names_below(entry.path, inner) or [inner]
            else:
                names.append(prefix + entry.name)
    return names
