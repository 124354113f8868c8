"""The user's screen: plain lines, or on a terminal, lines above a live view."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.live import Live


class Console:
    """One that shows nothing, as a detached controller's."""

    is_live = False

    def write(self, text: str, *, to_stderr: bool = True) -> None:
        pass

    def draw(self, lines: list[str]) -> None:
        pass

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

    def close(self) -> None:
        if self._live is not None:
            with suppress(OSError):
                self._live.stop()
            self._live = None


def open_console() -> Console:
    on_terminal = sys.stderr and sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    return LiveConsole() if on_terminal else PlainConsole()
