"""Sockets and pipes on an event loop.

Unlike asyncio's transports, these can be drained on demand. When a process exits, all that it
sent is then heard before its exit is, without waiting for an end of file that a child may hold up.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from runward._agent.wire import READ_SIZE, Parser, frame

_MAX_DRAIN_READS = 256  # A descendant that never stops writing must not hold the loop.


class Reader:
    """Owns `fd`."""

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
        except ConnectionError:
            data = b""
        if data:
            self._on_data(data)
        else:
            self.close()
            self._on_end()
        return bool(data)


class Channel(Reader):
    """Messages both ways. Sending never blocks, and to a peer that is gone it does nothing."""

    def __init__(
        self,
        sock: socket.socket,
        decoder: "msgspec.msgpack.Decoder[Any]",
        on_messages: Callable[[list[Any]], None],
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        parser = Parser(decoder)
        super().__init__(sock.detach(), lambda data: on_messages(parser.feed(data)), on_end)
        self._unsent = bytearray()
        self._waiting = False

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def send(self, message: object) -> None:
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        if not self.closed:
            self._unsent += data
            if not self._waiting:
                self._write()

    def close(self) -> None:
        self._wait(False)
        super().close()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent = bytearray()
        self._wait(bool(self._unsent))

    def _wait(self, waiting: bool) -> None:
        if waiting and not self._waiting:
            self._loop.add_writer(self._fd, self._write)
        elif self._waiting and not waiting:
            self._loop.remove_writer(self._fd)
        self._waiting = waiting
