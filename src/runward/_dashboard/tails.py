"""The end of a log, as a terminal would show it.

A progress bar fills megabytes and leaves one line, so the end is measured in what is shown. A log
is read once, and after that only what is appended.
"""

import threading
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from runward._os.terminal import MAX_ROWS, Terminal, without_codes
from runward._store.follower import FileFollower

TAIL_CHARS = 64 * 1024
LOOKS_BACK_BYTES = (1 << 17, 1 << 22, 1 << 26)
"""How far from its end a log is read. The next is tried if too little would be shown."""


class Tail(NamedTuple):
    """The end of a log as text, and whether that is all of the log."""

    text: str
    is_whole: bool


def tail_of(path: Path, created_at: float) -> Tail:
    """`created_at` tells a run from an earlier one that had its folder."""
    return _reader(path, created_at).tail()


class _Screen:
    """What a log shows from one place on."""

    def __init__(self, path: Path, back: int) -> None:
        self.file, self._terminal = FileFollower.near_end(path, back), Terminal(holds_back=MAX_ROWS)
        self.is_from_start = self.file.offset == 0
        self._scrolled = ""

    def read(self) -> str:
        """Return the text, or else an end of it that is longer than `TAIL_CHARS`."""
        for chunk in self.file.read_chunks():
            lines = _joined(self._terminal.feed(chunk))
            self._scrolled = (self._scrolled + lines)[-2 * TAIL_CHARS :]
        return (self._scrolled + _joined(self._terminal.unfinished)).rstrip()


class _TailReader:
    """Gives the end of one growing log. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._screen: _Screen | None = None

    def tail(self) -> Tail:
        with self._lock:
            screen = self._screen = self._within_reach() or self._look_back()
            text = screen.read()
        if screen.is_from_start and len(text) <= TAIL_CHARS:
            return Tail(text, is_whole=True)
        part_of_a_line, _, later_lines = text[-TAIL_CHARS:].partition("\n")
        return Tail(later_lines or part_of_a_line, is_whole=False)

    def _within_reach(self) -> _Screen | None:
        """The screen of the last look, unless the log has shrunk or run far ahead of it."""
        behind = self._path.stat().st_size - self._screen.file.offset if self._screen else -1
        return self._screen if 0 <= behind <= LOOKS_BACK_BYTES[-1] else None

    def _look_back(self) -> _Screen:
        for back in LOOKS_BACK_BYTES:
            screen = _Screen(self._path, back)
            if screen.is_from_start or len(screen.read()) > TAIL_CHARS:
                break
        return screen


@lru_cache(maxsize=32)
def _reader(path: Path, created_at: float) -> _TailReader:
    return _TailReader(path)


def _joined(lines: list[str]) -> str:
    return without_codes("".join(f"{line}\n" for line in lines))
