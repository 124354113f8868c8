"""Who may see the runs, and who may steer them.

A browser sends a cookie to every port of its host, and on a login node those belong to other
people. So the cookie is only a pass for reading, derived from the token. To change anything takes
the token itself, which the page keeps where only its own origin can get at it.
"""

import hmac
import re

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port will do, since an SSH tunnel may have another at its near end.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_NO_TOKEN = "This needs the token. Open the address that `runward dashboard` printed."


class Guard:
    """ASGI middleware. Only the static files are served without a token."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        self._pass = hmac.new(token.encode(), b"read", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["Cache-Control"] = "no-cache" if _is_static(request) else "no-store"
                if not refusal and _same(request.query_params.get("token", ""), self._token):
                    cookie = f"{_cookie_name(request)}={self._pass}"
                    headers["Set-Cookie"] = f"{cookie}; HttpOnly; Path=/; SameSite=Lax"
            await send(message)

        refusal = self._refusal(request)
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host = request.headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):
            return PlainTextResponse("The Host must be localhost or 127.0.0.1.", 403)
        if request.headers.get("origin") not in (None, f"http://{host}"):
            return PlainTextResponse("Requests from other origins are refused.", 403)
        if _is_static(request) or self._has_token(request) or self._may_read(request):
            return None
        return PlainTextResponse(_NO_TOKEN, 401, {"WWW-Authenticate": "Bearer"})

    def _has_token(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else request.query_params.get("token", "")
        return _same(given, self._token)

    def _may_read(self, request: Request) -> bool:
        cookie = request.cookies.get(_cookie_name(request), "")
        return request.method in ("GET", "HEAD") and _same(cookie, self._pass)


def _is_static(request: Request) -> bool:
    return str(request.scope["path"]).startswith("/static/")


def _cookie_name(request: Request) -> str:
    """Dashboards on different ports don't overwrite each other's."""
    return "runward-" + re.sub(r"\W", "-", request.headers["host"])


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())
