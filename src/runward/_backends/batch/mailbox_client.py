"""The controller's end of a mailbox."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress

from runward._protocol.controller import FromAgent, ToAgent
from runward._protocol.mailbox import Mailbox, poll_gap_s
from runward._store.journal.lease import BEAT_S


class MailboxClient:
    def __init__(
        self, mailbox: Mailbox, segment: int, deliver: Callable[[list[FromAgent]], None]
    ) -> None:
        self._mailbox, self._segment, self._deliver = mailbox, segment, deliver
        self._loop = asyncio.get_running_loop()
        self._active_at = self._touched_at = time.monotonic()
        mailbox.orders.append(segment, [])
        self._timer = self._loop.call_later(0, self._poll)

    def send(self, message: ToAgent) -> None:
        self._mailbox.orders.append(self._segment, [message])
        self._active_at = time.monotonic()
        self._timer.cancel()
        self._timer = self._loop.call_later(poll_gap_s(0), self._poll)

    def collect(self) -> None:
        """What a worker printed comes before the news that followed it."""
        news, asides = [], []
        with suppress(OSError):
            news = self._mailbox.news.read()
            asides = self._mailbox.asides.read()
        if news:
            self._active_at = time.monotonic()
        if news or asides:
            self._deliver(asides + news)

    def close(self) -> None:
        self._timer.cancel()

    def _poll(self) -> None:
        now = time.monotonic()
        self._timer = self._loop.call_later(poll_gap_s(now - self._active_at), self._poll)
        if now - self._touched_at > BEAT_S:
            self._touched_at = now
            with suppress(OSError):
                os.utime(self._mailbox.orders.path(self._segment))
        self.collect()
