"""The controller's end of a mailbox."""

import os
import time
from contextlib import suppress

from runward._os.tasks import Wakeup
from runward._protocol.controller import FromAgent, ToAgent
from runward._protocol.mailbox import Mailbox, poll_gap_s
from runward._store.journal.lease import BEAT_S


class MailboxClient:
    """Writes orders, reads what the agents have written, and shows them that it is there."""

    def __init__(self, mailbox: Mailbox, segment: int, wakeup: Wakeup) -> None:
        self._mailbox, self._segment, self._wakeup = mailbox, segment, wakeup
        self._active_at = self._touched_at = time.monotonic()
        mailbox.orders.append(segment, [])

    def send(self, message: ToAgent) -> None:
        self._mailbox.orders.append(self._segment, [message])
        self._active_at = time.monotonic()
        self._wakeup.set()

    def collect(self) -> list[FromAgent]:
        """What a worker printed comes before the news that followed it."""
        news, asides, now = [], [], time.monotonic()
        with suppress(OSError):
            news = self._mailbox.news.read()
            asides = self._mailbox.asides.read()
            if now - self._touched_at > BEAT_S:
                self._touched_at = now
                os.utime(self._mailbox.orders.path(self._segment))
        if news:
            self._active_at = now
        return asides + news

    async def wait(self) -> None:
        """Sleep until the next look is due, or until the wakeup is set."""
        await self._wakeup.sleep(poll_gap_s(time.monotonic() - self._active_at))
