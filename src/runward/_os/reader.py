"""Reading a socket or a pipe on an event loop.

Unlike asyncio's transports, a reader can be drained on demand. When a process exits, all that it
sent is then read before its exit is handled, with no wait for an end of file that a child delays.
"""

import asyncio
import os
from collections.abc import Callable

READ_SIZE = 64 * 1024
_MAX_DRAIN_READS = 256  # A descendant that never stops writing must not hold the loop.


class Reader:
    """Calls back with the data that comes on a descriptor, which it owns and closes."""

    def __init__(
        self, fd: int, on_data: Callable[[bytes], None], on_end: Callable[[], None] = lambda: None
    ) -> None:
        self._fd, self._on_data, self._on_end = fd, on_data, on_end
        self._loop = asyncio.get_running_loop()
        self.closed = False
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._read)

    def drain(self) -> None:
        for _ in range(_MAX_DRAIN_READS):
            if self.closed or not self._read():
                return

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._fd)
            os.close(self._fd)

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, READ_SIZE)
        except BlockingIOError:
            return False
        except (ConnectionError, TimeoutError):
            data = b""
        if data:
            self._on_data(data)
        else:
            self.close()
            self._on_end()
        return bool(data)
