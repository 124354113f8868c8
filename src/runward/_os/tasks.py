"""Tasks that live as long as a block, and a way for one task to wake another."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress


class _BlockEnded(Exception):
    pass


@asynccontextmanager
async def background_tasks() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that cancels its tasks when the block ends, and raises its first error bare."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
            raise _BlockEnded
    except ExceptionGroup as ended:
        if errors := [error for error in ended.exceptions if not isinstance(error, _BlockEnded)]:
            raise errors[0] from None


class Wakeup(asyncio.Event):
    """An event with one waiter, which clears it on waking."""

    async def sleep(self, seconds: float = math.inf) -> None:
        """Return once the event is set, or after so long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self.wait()
        self.clear()
