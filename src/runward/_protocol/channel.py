"""Framed messages over a socket, on an event loop."""

import os
import socket
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from runward._os.reader import Reader
from runward._protocol.framing import Parser, frame


class Connection(Protocol):
    def send(self, message: object) -> None: ...
    def close(self) -> None: ...


OpenChannel = Callable[
    ["msgspec.msgpack.Decoder[Any]", Callable[[list[Any]], None], Callable[[], None]], Connection
]
"""`Channel` with its socket given."""


class Channel(Reader):
    """A socket that carries messages both ways. Sending never blocks, nor fails if it is closed."""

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
