"""A worker's socket to its agent."""

import faulthandler
import socket
import threading
from collections import deque
from contextlib import suppress

import msgspec

from runward._core.group.messages import Answer, AskOffer, Exiting, FromWorker, WriteRescue
from runward._protocol.framing import Parser, frame
from runward._protocol.worker import Launch, ShowStack, Stop

Received = Launch | Stop | Answer | AskOffer | WriteRescue
_TO_WORKER = msgspec.msgpack.Decoder(Received | ShowStack)


class Link:
    """The worker's end of the socket. Any thread may send, and one at a time may receive."""

    def __init__(self, fd: int, stacks_fd: int) -> None:
        self._stacks_fd = stacks_fd
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._parser = Parser(_TO_WORKER)
        self._received: deque[Received] = deque()
        self._sending = threading.RLock()
        self._is_sending = False

    def send(self, *messages: FromWorker | Exiting) -> None:
        data = b"".join(map(frame, messages))
        with self._sending:
            self._is_sending = True
            try:
                self._socket.sendall(data)
            except ConnectionError:
                pass
            finally:
                self._is_sending = False

    def send_from_handler(self, message: FromWorker) -> None:
        """If the signal has interrupted a send, another thread sends this after it."""
        with self._sending:
            if self._is_sending:
                threading.Thread(target=self.send, args=[message]).start()
            else:
                self.send(message)

    def receive(self) -> Received | None:
        """The next message, or None once the agent is gone."""
        with suppress(OSError):
            while not self._received and (data := self._socket.recv(64 * 1024)):
                for message in self._parser.feed(data):
                    if isinstance(message, ShowStack):
                        faulthandler.dump_traceback(self._stacks_fd)
                    else:
                        self._received.append(message)
        return self._received.popleft() if self._received else None

    def close(self) -> None:
        self._socket.close()
