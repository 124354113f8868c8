"""Messages between an agent and its fork server."""

import struct
from enum import IntEnum

from runward._model.data import Data

MESSAGE = struct.Struct("<BQd")
"""A kind, a child's id and a value. The fixed size keeps descriptors with their message."""


class Request(IntEnum):
    """What an agent asks of its fork server."""

    FORK = 1
    """The child's four descriptors come along. The value is the grace period for its orphans."""
    STOP = 2
    """The value is the grace period."""
    PASS_ON = 3
    """The agent has had a SIGTERM, which the workers are to get unless they have had it too."""


class Notice(IntEnum):
    """What a fork server tells its agent."""

    READY = 1
    FORKED = 2
    """The value is the pid."""
    FORK_FAILED = 3
    """The value is the errno."""
    EXITED = 4
    """The value is the return code."""
    GONE = 5
    """The child's descendants have ended too."""


class Settings(Data, frozen=True):
    """What a fork server reads on its standard input before it serves."""

    spawn: bool
    preload: tuple[str, ...]
    sys_path: list[str]
    env: dict[str, str]
    """Default environment variables, which libraries read when they are imported."""
