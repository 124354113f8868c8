"""Tells the recording disk which lines of runward make each flush."""

import os
import sys
from contextlib import suppress

_fsync = os.fsync


def fsync(fd):
    frame, lines = sys._getframe(1), []
    while frame:
        _, is_ours, file = frame.f_code.co_filename.rpartition("/runward/")
        lines += [f"{file}:{frame.f_lineno}"] if is_ours else []
        frame = frame.f_back if file == "_store/files.py" else None
    with suppress(OSError):
        os.setxattr(fd, "user.flusher", " ".join(dict.fromkeys(lines)).encode())
    _fsync(fd)


os.fsync = fsync
