"""Warnings of preemption inside a worker, whichever handler gets them."""

import _signal  # type: ignore[import-not-found]
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from runward._core.group import messages as m
from runward._os import processes
from runward._protocol.worker import WARNINGS
from runward._worker.children import LATE_WARNING_S, Children
from runward._worker.link import Link

_CHILD_DIED = re.compile(
    r"killed by signal: (Terminated|User defined signal 1)|exited unexpectedly|terminated abruptly"
    r"|SIGTERM|SIGUSR1|exit status (138|143)"
)
_INSTALLED = re.compile(r".*-packages/[^/]+")

Handler = Callable[[int, FrameType | None], Any]


class Warnings:
    """Tells the agent of warning signals, and whether they may have cut the user's work short."""

    def __init__(self, link: Link, rank: int) -> None:
        self._link, self._rank, self._pid = link, rank, os.getpid()
        self._signal: str | None = None
        self._has_told_of_handler = self._may_break = False
        self.heard: str | None = None
        """The signal that a handler of the user's has got."""
        self._children = Children()

    def listen(self) -> None:
        for number in WARNINGS:
            signal.signal(number, self._on_warning)
        # `signal.signal` calls these by name, also where it was imported before now.
        self._install, self._installed = _signal.signal, _signal.getsignal
        _signal.signal, _signal.getsignal = self._set_handler, self._get_handler
        os.register_at_fork(after_in_child=self._leave_child)
        self._children.watch()

    @property
    def is_sigterm_unhandled(self) -> bool:
        return signal.getsignal(signal.SIGTERM) in (self._on_warning, signal.SIG_DFL)

    @property
    def news(self) -> list[m.Warned]:
        """The warning to send before a collective, as the handler's message may be on its way."""
        return [m.Warned(self._rank, self._signal)] if self._signal else []

    def may_have_caused(self, error: str) -> bool:
        """Whether a warning has run the user's handler, or may have killed one of their programs.

        A bug that is taken for a preemption costs one restart, after which it is told as a bug.
        """
        if not _CHILD_DIED.search(error):
            return self._may_break
        return self._await_warning()

    def check_programs(self) -> None:
        """Before a clean end, tell the agent if a warning has killed a program of the user's."""
        if self._children.lost_a_program() and self._await_warning() and self._signal:
            self._link.send(m.Heard(self._signal))

    def _await_warning(self) -> bool:
        until = time.monotonic() + LATE_WARNING_S
        while not (self._signal or self._may_break) and time.monotonic() < until:
            time.sleep(0.01)
        return bool(self._signal) or self._may_break

    def _on_warning(self, number: int, _: FrameType | None) -> None:
        self._children.sent_the_signal()  # With no handler, a child's signal is a warning too.
        if self._signal is None and os.getpid() == self._pid:
            self._signal = signal.Signals(number).name
            self._link.send_from_handler(m.Warned(self._rank, self._signal))
            self._may_break |= bool(processes.children(self._pid))
            if self._children.may_be_killed_by(number):  # Its end could pass for the data's end.
                self._link.send_from_handler(m.Heard(self._signal))

    def _on_heard(self, number: int) -> None:
        if os.getpid() == self._pid and not self._children.sent_the_signal():
            self._may_break, self.heard = True, signal.Signals(number).name
            self._link.send_from_handler(m.Heard(self.heard))

    def _set_handler(self, number: int, handler: Any) -> Any:
        if number not in WARNINGS or not callable(handler) or handler == self._on_warning:
            return _unwrapped(self._install(number, handler))
        self._children.sent_the_signal()  # One that was ignored must not hide a later warning.
        previous = self._install(number, _Observed(handler, self._on_heard))
        is_news = not self._has_told_of_handler and os.getpid() == self._pid
        if is_news and _is_users(sys._getframe(1)):
            self._has_told_of_handler = True
            self._link.send_from_handler(m.Handles())
        return _unwrapped(previous)

    def _get_handler(self, number: int) -> Any:
        return _unwrapped(self._installed(number))

    def _leave_child(self) -> None:
        """A forked child is no worker, and its parent's SIGTERM must end it."""
        for number in WARNINGS:
            if signal.getsignal(number) == self._on_warning:
                signal.signal(number, signal.SIG_DFL)


class _Observed:
    """The user's handler. The agent hears of the signal first, as the handler may never return."""

    def __init__(self, handler: Handler, tell: Callable[[int], None]) -> None:
        self.handler, self._tell = handler, tell

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        self._tell(number)
        return self.handler(number, frame)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Observed) else handler


def _is_users(frame: FrameType | None) -> bool:
    """Whether the script sets the handler. A library's handler doesn't show that it can resume."""
    while (
        frame and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
    ):
        frame = frame.f_back
    library = _INSTALLED.match(frame.f_code.co_filename) if frame else None
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    return library is None or script.startswith(library[0])
