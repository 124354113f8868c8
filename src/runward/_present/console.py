"""The user's screen: plain lines, or on a terminal, lines above a live view."""

import os
import sys
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

from runward._agent.output import MAX_BACKLOG_BYTES, fell_behind
from runward._os.threads import DaemonThread

if TYPE_CHECKING:
    from rich.live import Live


class Console:
    """A console that shows nothing, as a detached controller's does."""

    is_live = False

    def write(self, text: str, *, to_stderr: bool = True) -> None:
        pass

    def echo(self, text: str, *, to_stderr: bool) -> None:
        """Write output that is in the logs too, and so can be left out if need be."""
        self.write(text, to_stderr=to_stderr)

    def draw(self, lines: list[str]) -> None:
        pass

    def erase(self) -> None:
        """Remove what `draw` shows."""

    def close(self) -> None:
        pass


class PlainConsole(Console):
    """Writes whole lines, for a pipe or a file."""

    def write(self, text: str, *, to_stderr: bool = True) -> None:
        stream = sys.stderr if to_stderr else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with suppress(OSError, ValueError, AttributeError):  # A closed pipe must not end the run.
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()


class LiveConsole(PlainConsole):
    """Keeps a few lines of status below the output, on a terminal."""

    is_live = True

    def __init__(self) -> None:
        self._live: Live | None = None
        self._shares_stdout = sys.stdout.isatty()

    def write(self, text: str, *, to_stderr: bool = True) -> None:
        if self._live is None or not (to_stderr or self._shares_stdout):
            super().write(text, to_stderr=to_stderr)
            return
        from rich.segment import Segment, Segments

        with suppress(OSError):
            self._live.console.print(Segments([Segment(text + "\n")]), soft_wrap=True)

    def draw(self, lines: list[str]) -> None:
        import rich.console
        from rich.live import Live
        from rich.text import Text

        text = Text("\n".join(lines), style="cyan", no_wrap=True, overflow="ellipsis")
        with suppress(OSError):
            if self._live is None:
                self._live = Live(
                    console=rich.console.Console(stderr=True),
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
                self._live.console.show_cursor()  # A `kill -9` would leave it hidden.
            self._live.update(text, refresh=True)

    def erase(self) -> None:
        if self._live is not None:
            with suppress(OSError):
                self._live.stop()
            self._live = None


class ThreadedConsole(Console):
    """Writes on a thread of its own, so that a pager or a stalled terminal holds up no run."""

    def __init__(self, inner: Console) -> None:
        self._inner, self.is_live = inner, inner.is_live
        self._queued = self._written = self._left_out = 0
        self._thread = DaemonThread()
        self._last_draw: Future[None] | None = None

    def write(self, text: str, *, to_stderr: bool = True) -> None:
        left_out, self._left_out = self._left_out, 0
        if left_out:
            self.write(f"runward: {fell_behind(left_out)}")
        self._queued += len(text)
        self._thread.submit(self._write, text, to_stderr)

    def echo(self, text: str, *, to_stderr: bool) -> None:
        # Once behind, it catches up by half, so that the gap is told once and not at every line.
        if self._queued - self._written > MAX_BACKLOG_BYTES / (2 if self._left_out else 1):
            self._left_out += text.count("\n") + 1
        else:
            self.write(text, to_stderr=to_stderr)

    def draw(self, lines: list[str]) -> None:
        if self._last_draw is None or self._last_draw.done():
            self._last_draw = self._thread.submit(self._inner.draw, lines)

    def erase(self) -> None:
        self._thread.submit(self._inner.erase)

    def close(self) -> None:
        """Returns once everything has been written."""
        with self._thread:
            self._thread.submit(self._inner.close).result()

    def _write(self, text: str, to_stderr: bool) -> None:
        self._inner.write(text, to_stderr=to_stderr)
        self._written += len(text)


def open_console() -> Console:
    on_terminal = sys.stderr and sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    return ThreadedConsole(LiveConsole() if on_terminal else PlainConsole())
