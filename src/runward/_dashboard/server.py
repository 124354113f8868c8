"""Serving the dashboard on loopback."""

import re
import secrets
import socket
from pathlib import Path
from urllib.parse import urlencode

import uvicorn

from runward._dashboard.app import create_app
from runward._dashboard.mirrors import keep_fresh
from runward._dashboard.storage import Storage
from runward._model.errors import UsageError

HOST = "127.0.0.1"


def serve(home: Path, port: int, token: str | None, metrics_token: str | None) -> None:
    """Print the address, and serve until a signal comes."""
    token = token or secrets.token_urlsafe(24)
    if not all(re.fullmatch(r"[!-~]{0,512}", each) for each in (token, metrics_token or "")):
        raise UsageError("the token must be at most 512 ASCII characters, with no spaces")
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise UsageError(
            f"can't listen on port {port}: {error.strerror}. Choose another with --port"
        ) from None
    # asyncio sets this only on sockets of its own making. Without it, a reply can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Reading the runs in {home}", flush=True)
    storage = Storage(home)
    storage.listings()  # The first listing is slow. Later ones read only what has changed.
    keep_fresh(storage)
    config = uvicorn.Config(
        create_app(storage, token, metrics_token),
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_level="warning",
        access_log=False,  # It would show the token.
        timeout_graceful_shutdown=2,
    )
    address = f"http://{HOST}:{listener.getsockname()[1]}/?{urlencode({'token': token})}"
    print(f"The dashboard is at {address}", flush=True)
    uvicorn.Server(config).run([listener])
