"""Messages between an agent and its fork server."""

import struct
from enum import IntEnum

from runward._model.data import Data

MESSAGE = struct.Struct("<BQd")
"""What, about which child, and a value. They are all one size, so descriptors stay with theirs."""


class Ask(IntEnum):
    FORK = 1
    """With its socket, stdout, stderr and stack pipe. The value is the grace for its strays."""
    STOP = 2
    """The value is the grace period."""


class Tell(IntEnum):
    READY = 1
    FORKED = 2
    """The value is the pid."""
    FORK_FAILED = 3
    """The value is the errno."""
    EXITED = 4
    """The value is the return code."""
    GONE = 5


class Settings(Data, frozen=True):
    spawn: bool
    preload: tuple[str, ...]
    sys_path: list[str]
    env: dict[str, str]
    """Defaults, which libraries read when they are imported."""
