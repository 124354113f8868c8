"""Two agents prove to each other that they know a secret, before either decodes a byte.

Other users of a cluster can reach an agent's port, and an agent runs whatever its lead sends.
"""

import asyncio
import hmac
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

SIZE = 32
WAIT_S = 30.0

_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}
"""A node that has lost its power closes no socket, so a minute of silence ends the connection."""


def new_secret() -> bytes:
    return os.urandom(SIZE)


async def connect_to_lead(address: tuple[str, int], secret: bytes) -> socket.socket:
    with ExitStack() as undo:
        sock = undo.enter_context(socket.socket())
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, address)
        await _shake_hands(sock, secret, leads=False)
        undo.pop_all()
    return sock


async def accept_agents(
    listener: socket.socket, secret: bytes, admit: Callable[[socket.socket], None]
) -> None:
    """Pass on each connection whose other end knows the secret, until this is cancelled."""

    async def check(sock: socket.socket) -> None:
        with suppress(OSError), sock:
            await _shake_hands(sock, secret, leads=True)
            admit(sock)

    listener.setblocking(False)
    with listener:
        async with asyncio.TaskGroup() as checks:
            while True:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                checks.create_task(check(sock))


async def _shake_hands(sock: socket.socket, secret: bytes, *, leads: bool) -> None:
    """Raise `OSError` unless the other side knows the secret too."""
    loop, ours = asyncio.get_running_loop(), os.urandom(SIZE)
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    async with asyncio.timeout(WAIT_S):
        await loop.sock_sendall(sock, ours)
        theirs = await _receive(sock)
        # The role is signed too, or a proof could be sent back to its maker.
        await loop.sock_sendall(sock, _proof(secret, leads, ours, theirs))
        if not hmac.compare_digest(await _receive(sock), _proof(secret, not leads, theirs, ours)):
            raise ConnectionError("the other side doesn't know the secret")


def _proof(secret: bytes, leads: bool, own: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret, bytes([leads]) + own + challenge, "sha256")


async def _receive(sock: socket.socket) -> bytes:
    data = b""
    while len(data) < SIZE:
        if not (part := await asyncio.get_running_loop().sock_recv(sock, SIZE - len(data))):
            raise ConnectionError("the other side hung up")
        data += part
    return data
