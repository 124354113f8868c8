"""Who may see the runs, and who may steer them.

There is no cookie: a browser sends those to every port of a host, and on a login node the other
ports belong to other people. The page keeps the token in `localStorage`, which is for one port
alone. A browser can't send it from there when it follows a link, so it is given a page with no
data, whose script asks for the same address with the token. No script runs when a link is saved as
a file, so the links to logs and JSON have a signature, which is good for that one address.
"""

import hmac
import re
from urllib.parse import unquote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runward._dashboard.rendering import render

# Any port will do, since an SSH tunnel may have another at its near end.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_NO_TOKEN = "This needs the token. Open the address that `runward dashboard` printed."
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


def signed(token: str, path: str, **query: str) -> str:
    """Return a link that reads only this address without the token. `path` is quoted already."""
    signature = _signature(token, unquote(path), list(query.items()))
    return f"{path}?{urlencode(query | {'signature': signature})}"


def _signature(token: str, path: str, query: list[tuple[str, str]]) -> str:
    return hmac.new(token.encode(), ascii((path, query)).encode(), "sha256").hexdigest()


class Guard:
    """ASGI middleware that checks the host, the origin and the token, and adds security headers."""

    def __init__(self, app: ASGIApp, token: str, metrics_token: str | None) -> None:
        self._app, self._token, self._metrics_token = app, token, metrics_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["Cache-Control"] = "no-cache" if _is_static(request) else "no-store"
            await send(message)

        await (self._refusal(request) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host = request.headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):
            return PlainTextResponse("The Host must be localhost or 127.0.0.1.", 403)
        if request.headers.get("origin") not in (None, f"http://{host}"):
            return PlainTextResponse("Requests from other origins are refused.", 403)
        if _is_static(request) or _has(request, self._token) or self._may_read(request):
            return None
        if request.method != "GET" or request.headers.get("sec-fetch-dest") != "document":
            return PlainTextResponse(_NO_TOKEN, 401, _CHALLENGE)
        if _is_page(request):
            return HTMLResponse(render("load_page.html"))
        return HTMLResponse(render("load_text.html"), 401, _CHALLENGE)

    def _may_read(self, request: Request) -> bool:
        if request.method not in ("GET", "HEAD"):
            return False
        path, query = request.scope["path"], request.query_params
        if path == "/metrics" and self._metrics_token and _has(request, self._metrics_token):
            return True
        rest = [(name, value) for name, value in query.multi_items() if name != "signature"]
        return _same(query.get("signature", ""), _signature(self._token, path, rest))


def _has(request: Request, token: str) -> bool:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = bearer if scheme.lower() == "bearer" else request.query_params.get("token", "")
    return _same(given, token)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _is_static(request: Request) -> bool:
    return str(request.scope["path"]).startswith("/static/")


def _is_page(request: Request) -> bool:
    path = str(request.scope["path"])
    return path in ("/", "/compare") or path.startswith("/runs/")
