"""An event loop whose timers leave out the time for which it was suspended or blocked.

Otherwise every timeout would fire on waking, before the process that it waits for had a chance.
"""

import asyncio

from runward._os.suspension import AwakeClock

TICK_S = 0.25


class AwakeLoop(asyncio.SelectorEventLoop):
    """An event loop that keeps its time by an `AwakeClock`."""

    def __init__(self) -> None:
        self._clock = AwakeClock(longest_s=2 * TICK_S)
        super().__init__()
        self._tick()

    def time(self) -> float:
        return self._clock()

    def _tick(self) -> None:
        self.call_later(TICK_S, self._tick)
