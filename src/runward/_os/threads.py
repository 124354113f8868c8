"""Work that would hold an event loop up: talking to storage at a URL."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T], then: Callable[[T | OSError], None]) -> None:
    """`then` runs on the loop. Unlike an executor's, the thread doesn't delay an exit."""
    loop = asyncio.get_running_loop()

    def do() -> None:
        try:
            result: T | Exception = work()
        except Exception as error:
            result = error
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(deliver, result)

    def deliver(result: T | Exception) -> None:
        if isinstance(result, Exception) and not isinstance(result, OSError):
            raise result
        then(result)

    threading.Thread(target=do, name="runward-chore", daemon=True).start()
