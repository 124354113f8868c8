"""The controller's end of a mailbox."""

import asyncio
import os
import time
from contextlib import suppress

from runward._core.job.ending import FILE_LAG_S
from runward._os.tasks import Wakeup
from runward._protocol.controller import FromAgent, ToAgent
from runward._protocol.mailbox import Mailbox, poll_gap_s
from runward._store.journal.lease import BEAT_S


class MailboxClient:
    """Writes orders, reads what the agents have written, and shows them that it is there."""

    def __init__(self, mailbox: Mailbox, segment: int, wakeup: Wakeup) -> None:
        self._mailbox, self._orders, self._wakeup = mailbox, mailbox.orders.writer(segment), wakeup
        self._active_at = self._touched_at = time.monotonic()
        self._orders.flush()
        self.has_read_all = False
        """False if the storage failed the last look for news."""

    def send(self, message: ToAgent) -> None:
        self._orders.send([message])
        self._active_at = time.monotonic()
        self._wakeup.set()

    def collect(self) -> list[FromAgent]:
        """What a worker printed comes before the news that followed it."""
        news, asides, now = [], [], time.monotonic()
        self.has_read_all = False
        if self._orders.is_behind:
            self._orders.flush()
        with suppress(OSError):
            news = self._mailbox.news.read()
            self.has_read_all = True
            asides = self._mailbox.asides.read()
            if now - self._touched_at > BEAT_S:
                self._touched_at = now
                os.utime(self._orders.path)
        if news:
            self._active_at = now
        return asides + news

    async def collect_last(self) -> list[FromAgent]:
        """Once the agents have gone, there is no later look to make up for one that fails."""
        items, until = self.collect(), time.monotonic() + FILE_LAG_S
        while not self.has_read_all and time.monotonic() < until:
            await asyncio.sleep(0.1)
            items += self.collect()
        return items

    async def wait(self) -> None:
        """Sleep until the next look is due, or until the wakeup is set."""
        await self._wakeup.sleep(poll_gap_s(time.monotonic() - self._active_at))
