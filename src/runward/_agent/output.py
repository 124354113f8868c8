"""A process's output: byte for byte into its log, and line by line towards the console."""

import os
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from runward._protocol.controller import Lines
from runward._store import files
from runward._values.words import counted

TAIL_LINES = 10
MAX_LINE_BYTES = 64 * 1024
MAX_NESTED_BARS = 4
REDRAW_S = 10.0
"""How often a progress bar, which redraws one line and never ends it, is passed on."""

MAX_BACKLOG_BYTES = 16 * 1024 * 1024
"""Past this, output is left out of the console, so that a stalled terminal can't stall training."""


def fell_behind(lines: int) -> str:
    return f"the console fell behind; {counted(lines, 'line')} went to the logs only"


def _unnested(text: bytes) -> bytes:
    """A bar below another moves the cursor up and down again, which makes no new line."""
    for _ in range(MAX_NESTED_BARS):
        if b"\x1b[A" in text:
            text = re.sub(rb"\x1b\[A([^\n\x1b]*)\n", rb"\1", text)
    return text


class Sink(Protocol):
    def write(self, data: bytes, /) -> None: ...
    def close(self) -> None: ...


class LogFile:
    """Opened at the first write. If it holds something already, the heading comes between."""

    def __init__(self, path: Path, heading: str) -> None:
        self._path, self._heading = path, heading
        self._fd: int | None = None

    def write(self, data: bytes) -> None:
        if self._fd is None:
            self._fd = files.open_to_append(self._path)
            if os.fstat(self._fd).st_size:
                data = f"--- {self._heading} ---\n".encode() + data
        files.write_all(self._fd, data)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


class Output:
    def __init__(self, log: Sink | None, source: str, show: Callable[[Lines], None]) -> None:
        self._log, self._source, self._show = log, source, show
        self._partial = [b"", b""]
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._redrawn_at = time.monotonic()

    def take(self, is_stderr: bool, data: bytes) -> None:
        if self._log is not None:
            with suppress(OSError):  # A log that can't be written is no reason to end training.
                self._log.write(data)
        *lines, partial = _unnested(self._partial[is_stderr] + data).split(b"\n")
        drawn, _, drawing = partial[:-1].rpartition(b"\r")
        partial = drawing + partial[-1:]
        if drawn and time.monotonic() - self._redrawn_at > REDRAW_S:
            self._redrawn_at = time.monotonic()
            lines.append(drawn)
        if len(partial) > MAX_LINE_BYTES:
            lines, partial = [*lines, partial], b""
        self._partial[is_stderr] = partial
        self._pass_on(is_stderr, lines)

    def finish_lines(self) -> None:
        for is_stderr in (False, True):
            if self._partial[is_stderr]:
                self.take(is_stderr, b"\n")

    def close(self) -> None:
        self.finish_lines()
        if self._log is not None:
            self._log.close()

    @property
    def tail(self) -> str:
        return "\n".join(line[:500] for line in self._tail).strip("\n")

    def _pass_on(self, is_stderr: bool, lines: list[bytes]) -> None:
        shown = [line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in lines]
        if shown:
            self._tail.extend(shown)
            self._show(Lines(self._source, is_stderr, shown))
