"""`breakpoint()` in a worker, whose own standard streams are pipes."""

import fcntl
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TextIO

from runward._model.errors import UsageError
from runward._os.processes import TERMINAL_VARIABLE

CONSOLE_WAIT_S = 0.3
"""The controller takes its lines of status off the screen in this time."""


def install(who: str, tell: Callable[[bool], None]) -> None:
    """`tell` hears when the prompt opens and closes. `PYTHONBREAKPOINT` has the last word."""
    terminal, pid = os.environ.pop(TERMINAL_VARIABLE, ""), os.getpid()

    def stop_here(*_: object, **__: object) -> None:
        if not terminal:
            raise UsageError(
                "breakpoint() has no terminal to prompt at. Run on this machine and in the "
                "foreground, or set PYTHONBREAKPOINT=0 to pass over it"
            )
        debugger = _debugger(terminal, tell if os.getpid() == pid else lambda _: None)
        debugger.prompt = f"(Pdb, {who}) "
        debugger.set_trace(sys._getframe(1))

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = stop_here


@cache
def _opened(terminal: str, pid: int) -> tuple[TextIO, TextIO]:
    """Once for each process, which would otherwise wait for its own lock."""
    fd = os.open(terminal, os.O_RDWR | os.O_NOCTTY)
    return os.fdopen(fd), os.fdopen(os.dup(fd), "w", 1)


def _debugger(terminal: str, tell: Callable[[bool], None]) -> Any:
    import pdb

    keys, screen = _opened(terminal, os.getpid())

    class Debugger(pdb.Pdb):
        """Ranks take turns: one keeps the terminal until it is told to continue."""

        is_first = True

        def interaction(self, *arguments: Any) -> None:
            tell(True)
            if self.is_first:
                self.is_first = False
                time.sleep(CONSOLE_WAIT_S)
            fcntl.flock(keys, fcntl.LOCK_EX)
            super().interaction(*arguments)
            tell(False)

        def set_continue(self) -> None:
            super().set_continue()
            fcntl.flock(keys, fcntl.LOCK_UN)

    return Debugger(stdin=keys, stdout=screen, nosigint=True)
