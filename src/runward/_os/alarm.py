"""A timer for a machine's deadline, which moves with every event and is seldom reached."""

import asyncio
import math
from collections.abc import Callable


class Alarm:
    """A timer that keeps the earliest time it was given, and so may fire before a later one."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def fire_within(self, seconds: float) -> None:
        when = self._loop.time() + seconds
        if when < (self._timer.when() if self._timer else math.inf):
            self.cancel()
            self._timer = self._loop.call_at(when, self._fire)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _fire(self) -> None:
        self._timer = None
        self._callback()
