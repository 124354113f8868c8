"""The user's screen: plain lines, or on a terminal, lines above a live view."""

import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from runward._agent.output import MAX_BACKLOG_BYTES, fell_behind

if TYPE_CHECKING:
    from rich.live import Live


class Console:
    """One that shows nothing, as a detached controller's."""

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
    def write(self, text: str, *, to_stderr: bool = True) -> None:
        stream = sys.stderr if to_stderr else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with suppress(OSError, ValueError, AttributeError):  # A closed pipe must not end the run.
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()


class LiveConsole(PlainConsole):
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


class PatientConsole(Console):
    """Writes on a thread of its own, so that a pager or a stalled terminal holds up no run."""

    def __init__(self, inner: Console) -> None:
        self._inner, self.is_live = inner, inner.is_live
        self._pending: queue.SimpleQueue[tuple[int, Callable[[], None]] | None] = (
            queue.SimpleQueue()
        )
        self._queued = self._written = self._left_out = 0
        self._thread = threading.Thread(target=self._work, name="runward-console", daemon=True)
        self._thread.start()

    def write(self, text: str, *, to_stderr: bool = True) -> None:
        left_out, self._left_out = self._left_out, 0
        if left_out:
            self.write(f"runward: {fell_behind(left_out)}")
        self._queued += len(text)
        self._pending.put((len(text), partial(self._inner.write, text, to_stderr=to_stderr)))

    def echo(self, text: str, *, to_stderr: bool) -> None:
        # Once behind, it catches up by half, so that the gap is told once and not at every line.
        if self._queued - self._written > MAX_BACKLOG_BYTES / (2 if self._left_out else 1):
            self._left_out += text.count("\n") + 1
        else:
            self.write(text, to_stderr=to_stderr)

    def draw(self, lines: list[str]) -> None:
        if self._pending.qsize() < 100:
            self._pending.put((0, partial(self._inner.draw, lines)))

    def erase(self) -> None:
        self._pending.put((0, self._inner.erase))

    def close(self) -> None:
        """Returns once everything has been written."""
        self._pending.put(None)
        self._thread.join()

    def _work(self) -> None:
        for size, write in iter(self._pending.get, None):
            write()
            self._written += size


def open_console() -> Console:
    on_terminal = sys.stderr and sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    return PatientConsole(LiveConsole() if on_terminal else PlainConsole())
