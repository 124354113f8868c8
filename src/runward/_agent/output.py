"""A process's output goes byte for byte into its log, and line by line to the console."""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from runward._os.terminal import Terminal, without_colour
from runward._protocol.controller import Lines
from runward._store import files
from runward._values.words import counted

TAIL_LINES, RECENT_LINES = 10, 100
REDRAW_S = 10.0
"""How often a progress bar, which redraws one line and never ends it, is passed on."""

MAX_BACKLOG_BYTES = 16 * 1024 * 1024
"""Past this, output is left out of the console, so that a stalled terminal can't stall training."""


def fell_behind(lines: int) -> str:
    return f"the console fell behind; {counted(lines, 'line')} went to the logs only"


class Sink(Protocol):
    """A file in the run's folder that is being written, here or through the controller."""

    def write(self, data: bytes, /) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class LogFile:
    """A log that is opened at the first write. The heading separates new output from old."""

    def __init__(self, path: Path, heading: str) -> None:
        self._path, self._heading = path, heading
        self._fd: int | None = None

    def write(self, data: bytes) -> None:
        if self._fd is None:
            self._fd = files.open_to_append(self._path)
            if os.fstat(self._fd).st_size:
                data = f"--- {self._heading} ---\n".encode() + data
        files.write_all(self._fd, data)

    def flush(self) -> None:
        """A power cut may take the end of a log."""

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


class Output:
    """One process's stdout and stderr. It writes the log, shows lines, and keeps the last few."""

    def __init__(self, log: Sink | None, source: str, show: Callable[[Lines], None]) -> None:
        self._log, self._source, self._show = log, source, show
        self._terminals = {False: Terminal(), True: Terminal()}
        self._is_mid_line = {False: False, True: False}
        self._tail: deque[str] = deque(maxlen=RECENT_LINES)
        self._redrawn_at = time.monotonic()

    def take(self, is_stderr: bool, data: bytes) -> None:
        self._write_log(is_stderr, data)
        terminal = self._terminals[is_stderr]
        lines = terminal.feed(data)
        if terminal.is_redrawn and time.monotonic() - self._redrawn_at > REDRAW_S:
            self._redrawn_at = time.monotonic()
            lines += terminal.unfinished
        self._show_lines(is_stderr, lines)

    def finish_lines(self) -> None:
        """End the last line of each stream, in the log too, since the process has exited."""
        for is_stderr, terminal in self._terminals.items():
            if self._is_mid_line[is_stderr]:
                self._write_log(is_stderr, b"\n")
            self._show_lines(is_stderr, terminal.finish())

    def close(self) -> None:
        self.finish_lines()
        if self._log is not None:
            self._log.close()

    @property
    def tail(self) -> str:
        return self.last_lines(TAIL_LINES)

    def last_lines(self, count: int = RECENT_LINES) -> str:
        return "\n".join(without_colour(line)[:500] for line in [*self._tail][-count:]).strip("\n")

    def _write_log(self, is_stderr: bool, data: bytes) -> None:
        self._is_mid_line[is_stderr] = not data.endswith(b"\n")
        if self._log is not None:
            with suppress(OSError):  # A log that can't be written is no reason to end training.
                self._log.write(data)

    def _show_lines(self, is_stderr: bool, lines: list[str]) -> None:
        if lines:
            self._tail.extend(lines)
            self._show(Lines(self._source, is_stderr, lines))
