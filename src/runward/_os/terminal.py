"""Turning a process's output into the lines that a person at a terminal would have seen.

This is not a whole terminal emulator. It knows what progress bars use: carriage returns, moving the
cursor up, and erasing a line. A redrawn row is replaced whole, colour codes are kept, and other
escape sequences are dropped. pyte and rich's decoder would slow down every agent's start and every
line that a worker prints, and rich's decoder doesn't know cursor movements.
"""

import codecs
import re

MAX_LINE_CHARS = 64 * 1024
"""A line that grows longer without ending is broken, so that memory stays bounded."""

MAX_ROWS = 50
"""The cursor moves up no further than this, as if it had met the top of the screen."""

_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")
_LINK_OR_TITLE = r"\][^\x07\x1b\n]{0,2048}"
_OTHER_ESCAPE = rf"{_LINK_OR_TITLE}(?:\x07|\x1b\\)|[()][B0]|[78=>]"
_CONTROL = re.compile(rf"(\r|\n|\x1b(?:\[[0-9;?]*[A-Za-ln-z]|{_OTHER_ESCAPE}))")
_CUT_ESCAPE = re.compile(rf"\x1b(\[[0-9;:?]{{0,64}}|{_LINK_OR_TITLE}\x1b?|[()])?\Z")
_ANY_CODE = re.compile(rf"\x1b(?:\[[0-9;:?]*[A-Za-z]?|{_OTHER_ESCAPE}|{_LINK_OR_TITLE})?|[\0\a\b]")


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def without_codes(text: str) -> str:
    """Drop every code for a terminal, also one that was cut short. A link's text stays."""
    return _ANY_CODE.sub("", text)


class Terminal:
    """Decodes one output stream, piece by piece, into finished lines."""

    def __init__(self, *, holds_back: int = 0) -> None:
        """The last `holds_back` lines count as unfinished, so a later piece can redraw them."""
        self._holds_back = holds_back
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._cut_escape = ""
        self._finished: list[str] = []
        self._reset()

    def feed(self, data: bytes) -> list[str]:
        """Return the lines that `data` finishes."""
        text = self._cut_escape + self._decoder.decode(data)
        cut = _CUT_ESCAPE.search(text, max(0, text.rfind("\x1b", 0, -1)))
        text, self._cut_escape = (text[: cut.start()], cut[0]) if cut else (text, "")
        if len(self._rows) == 1 and "\r" not in text and "\x1b" not in text:
            text = self._take_plain_lines(text)
        for at, part in enumerate(_CONTROL.split(text)):
            if at % 2:
                self._control(part)
            elif part:
                self._write(part)
        if len(self._rows[self._cursor] or "") > MAX_LINE_CHARS:
            self._finish_rows()
        ready = max(0, len(self._finished) - self._holds_back)
        lines, self._finished = self._finished[:ready], self._finished[ready:]
        return lines

    def finish(self) -> list[str]:
        """Return the unfinished lines, and start afresh. The stream has ended."""
        if rest := self._decoder.decode(b"", final=True):
            self._write(rest)
        lines = self.unfinished
        self._reset()
        return lines

    @property
    def unfinished(self) -> list[str]:
        """The lines that may still be redrawn, as they are now."""
        # After a newline, the rows from the cursor down hold only the remains of closed bars.
        rows = self._rows[: self._cursor] if self._is_after_newline else self._rows
        return self._finished + [row for row in rows if row and not row.isspace()]

    def _reset(self) -> None:
        self._finished = []
        self._rows: list[str | None] = [""]
        """The rows that the cursor can reach. None is a row that `feed` has already returned."""
        self._cursor = 0
        self._is_at_margin = self._is_after_newline = True
        self._is_bar = False
        """True if the cursor's row has had a carriage return since the cursor came to it."""
        self.is_redrawn = False
        """True if an unfinished line has been drawn over, as a progress bar is."""

    def _take_plain_lines(self, text: str) -> str:
        """Finish the whole lines of plain text at once, for speed, and return the rest."""
        *lines, rest = text.split("\n")
        if lines:
            self._write(lines[0])
            self._control("\n")
            self._finished += lines[1:]
        return rest

    def _write(self, text: str) -> None:
        row = self._rows[self._cursor] or ""
        if self._is_at_margin and (not row or without_colour(text)):
            self.is_redrawn |= bool(row)
            row, self._is_at_margin, self._is_after_newline = "", False, False
        self._rows[self._cursor] = row + text

    def _control(self, code: str) -> None:
        if code == "\n":
            # Above the last row, a newline after a bar only moves down to the next bar.
            is_text = not (self._is_bar or self._is_at_margin)
            if self._cursor == len(self._rows) - 1 or is_text:
                self._finish_rows()
            else:
                self._cursor += 1
            self._is_at_margin = self._is_after_newline = True
            self._is_bar = False
        elif code == "\r":
            self._is_at_margin = self._is_bar = True
        elif code[-1] == "A":
            count = code[2:-1][:3]
            self._move_up(int(count) if count.isdigit() else 1)
        elif code == "\x1b[2K" or (code[-1] == "K" and self._is_at_margin):
            self.is_redrawn |= bool(self._rows[self._cursor])
            self._rows[self._cursor] = ""

    def _move_up(self, count: int) -> None:
        for _ in range(count):
            if self._cursor:
                self._cursor -= 1
            elif len(self._rows) < MAX_ROWS:
                self._rows.insert(0, self._finished.pop() if self._finished else None)
        self._is_bar, self._is_after_newline = True, False

    def _finish_rows(self) -> None:
        """Finish the cursor's row and those above it."""
        below = self._cursor + 1
        self._finished += [row for row in self._rows[:below] if row is not None]
        self._rows, self._cursor, self.is_redrawn = self._rows[below:] or [""], 0, False
