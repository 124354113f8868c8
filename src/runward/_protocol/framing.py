"""Messages on a stream socket: a length, then MessagePack."""

import struct
from typing import Any

import msgspec

_LENGTH = struct.Struct("<Q")
_encode = msgspec.msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


class Parser:
    """Splits a stream of bytes back into the messages that `frame` made."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[Any]") -> None:
        self._decode = decoder.decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Return the messages that `data` completes."""
        buffer, messages, at = self._buffer, [], 0
        buffer += data
        while (start := at + _LENGTH.size) <= len(buffer):
            end = start + _LENGTH.unpack_from(buffer, at)[0]
            if end > len(buffer):
                break
            messages.append(self._decode(buffer[start:end]))
            at = end
        del buffer[:at]
        return messages
