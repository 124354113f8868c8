"""Getting past this host's caches of a shared filesystem.

A host may believe for a minute that a file is missing, is there, or has its old size. Only a call
that changes something is sure to reach the file server. So safety rests on such calls: an exclusive
create, a rename, a removal, or `fetch_attributes`. `revalidate` only spares a reader the wait.
"""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

_NO_CHMOD = (errno.EPERM, errno.EACCES, errno.EROFS, errno.ENOSYS, errno.ENOTSUP)
"""The file is another user's, or its filesystem has no modes."""


def fetch_attributes(path: Path | str) -> None:
    """Learn a file's true size and time, or raise `FileNotFoundError` if it is truly gone.

    The file is given the mode that it has, and the server's reply holds all its attributes.
    """
    try:
        os.chmod(path, stat.S_IMODE(os.stat(path).st_mode))
    except OSError as error:
        if error.errno not in _NO_CHMOD:
            raise
        revalidate(path)
        os.stat(path)


def revalidate(path: Path | str) -> None:
    """Have the kernel look a path up again. This changes nothing, and needs no permission.

    FUSE looks up afresh a name that is about to be created, and linking to "/" never succeeds.
    NFS checks a folder's cached names when the folder is opened.
    """
    parent = os.path.dirname(path) or "."
    try:
        os.close(os.open(parent, os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        if parent != ".":
            revalidate(parent)
    except (OSError, ValueError):
        pass
    with suppress(OSError, ValueError):
        os.link("/", path)


def exists(path: Path | str) -> bool:
    """Unlike `os.path.exists`, this raises if it can't tell."""
    revalidate(path)
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True
