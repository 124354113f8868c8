"""A FUSE filesystem over a folder, which records every change and can fail one operation.

`python -m chaos.crashes.disk BACK MOUNT LOG SETTINGS` serves until it is unmounted. The log then
holds the changes, as `chaos.crashes.power` reads them, and the name of every operation.
"""

import errno
import json
import os
import pickle
import re
import sys
from collections import Counter

import mfusepy

from chaos.crashes.power import OUTSIDE, Change

_STAT = ("st_mode", "st_ino", "st_nlink", "st_uid", "st_gid", "st_size")
_VARYING = re.compile(r"[0-9a-f]{6,}|\d+|(?<=tmp)\w{8}")


class Recorder(mfusepy.Operations):
    """`failing` is an operation's name, which of its kind it is, and the errno to give."""

    use_ns = True

    def __init__(self, back, has_links, failing=(None, 0, 0)):
        self._back, self._has_links, self._failing = back, has_links, failing
        self._ids, self._sites = {os.stat(back).st_ino: 0}, {}
        self._last_id = self._failures = 0
        self.changes, self.operations = [], Counter()

    def _begin(self, verb, path):
        """Count the operation, and return its real path unless it is the one to fail."""
        if not path.startswith(f"/{OUTSIDE}"):
            name = f"{verb} {_VARYING.sub('#', path)}"
            self.operations[name] += 1
            wanted, nth, code = self._failing
            # Linux tries a path again after ESTALE, so that has to come twice to be seen.
            if name == wanted and nth <= self.operations[name] <= nth + (code == errno.ESTALE):
                raise OSError(code, os.strerror(code))
        return self._back + path

    def _id(self, path):
        return self._ids[os.lstat(self._back + path).st_ino]

    def _entry(self, path):
        return self._id(os.path.dirname(path)), os.path.basename(path)

    def _record(self, verb, path, node, **details):
        self.changes.append(Change(verb, node, path, **details))

    def _made(self, path, data=b""):
        status = os.lstat(self._back + path)
        self._last_id = self._ids[status.st_ino] = self._last_id + 1
        self._record(
            "make", path, self._last_id, entry=self._entry(path), number=status.st_mode, data=data
        )

    def getattr(self, path, fh=None):
        status = os.lstat(self._back + path)
        times = {f"st_{kind}time": getattr(status, f"st_{kind}time_ns") for kind in "amc"}
        return {name: getattr(status, name) for name in _STAT} | times

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(self._begin("list", path))]

    def readlink(self, path):
        return os.readlink(self._back + path)

    def open(self, path, flags):
        fd = os.open(self._begin("open", path), flags & ~os.O_APPEND)
        if flags & os.O_TRUNC:
            self._record("truncate", path, self._id(path))
        return fd

    def read(self, path, size, offset, fh):
        self._begin("read", path)
        return os.pread(fh, size, offset)

    def release(self, path, fh):
        os.close(fh)

    def utimens(self, path, times=None):
        os.utime(self._back + path, **({"ns": times} if times else {}), follow_symlinks=False)

    def chmod(self, path, mode):
        if os.stat(real := self._begin("chmod", path)).st_mode != mode:
            os.chmod(real, mode)
            self._record("chmod", path, self._id(path), number=os.stat(real).st_mode)

    def create(self, path, mode, flags=None):
        fd = os.open(self._begin("create", path), os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        self._made(path)
        return fd

    def mkdir(self, path, mode):
        os.mkdir(self._begin("mkdir", path), mode)
        self._made(path)

    def symlink(self, path, target):
        os.symlink(target, self._begin("symlink", path))
        self._made(path, os.fsencode(target))

    def link(self, path, existing):
        if not self._has_links:
            raise OSError(errno.EPERM, "no hard links")
        os.link(self._back + existing, self._begin("link", path))
        self._record("move", path, self._id(path), entry=self._entry(path))

    def write(self, path, data, offset, fh):
        self._begin("write", path)
        self._record("write", path, self._id(path), number=offset, data=data)
        return os.pwrite(fh, data, offset)

    def truncate(self, path, length, fh=None):
        os.truncate(self._begin("truncate", path), length)
        self._record("truncate", path, self._id(path), number=length)

    def rename(self, old, new):
        os.rename(self._begin("rename", old), self._back + new)
        self._record("move", new, self._id(new), entry=self._entry(new), former=self._entry(old))

    def unlink(self, path, remove=os.unlink):
        node = self._id(path)
        remove(self._begin("remove", path))
        self._record("move", path, node, former=self._entry(path))

    def rmdir(self, path):
        self.unlink(path, os.rmdir)

    def setxattr(self, path, name, value, options, position=0):
        """`sitecustomize` says in this way which line of the source is about to flush."""
        if name == "user.flusher":
            self._sites.setdefault(self._id(path), []).append(value.decode())

    def fsync(self, path, datasync, fh):
        sites = self._sites.get(node := self._id(path))
        site = sites.pop(0) if sites else ""
        self._begin("flush", path)
        self._record("flush", path, node, site=site)

    fsyncdir = fsync


if __name__ == "__main__":
    back, mount, log, settings = sys.argv[1:]
    recorder = Recorder(back, **json.loads(settings))
    caches = dict.fromkeys(("attr_timeout", "entry_timeout", "negative_timeout"), 0)
    mfusepy.FUSE(recorder, mount, foreground=True, nothreads=True, **caches)
    with open(log, "wb") as file:
        pickle.dump((recorder.changes, recorder.operations), file)
