"""Admit whoever has the server's secret, or without one, programs on this machine. Never admit another site's page."""

import base64
import binascii
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pair_agent.serve.wire import HttpError

API_KEY_HEADERS = ("x-api-key", "api-key")
"""Anthropic's and Azure's clients send their keys in these."""


class Guard:
    """This ASGI middleware takes the secret as a bearer token, an API key, or a browser's password for any user name.

    Requests for `open_paths` pass without it, with `scope["trusted"]` false.
    """

    def __init__(self, app: ASGIApp, secret: str | None, variable: str, open_paths: tuple[str, ...] = ()) -> None:
        self._app, self._secret, self._variable, self._open_paths = app, secret, variable, open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan":
            refusal = self._refusal(scope["method"], Headers(scope=scope))
            scope["trusted"] = refusal is None
            if refusal and scope["path"] not in self._open_paths:
                app = refusal.response()
        await app(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> HttpError | None:
        if _is_cross_site(method, headers):
            return HttpError(403, "Requests from another site's page are refused.")
        if self._secret:
            if not any(hmac.compare_digest(given, self._secret.encode()) for given in _credentials(headers)):
                message = f"The key or password is missing or wrong. It is the server's ${self._variable}."
                return HttpError(401, message, [("WWW-Authenticate", 'Basic realm="PAIR", charset="UTF-8"')])
        # A site can point its own name at 127.0.0.1, and its page then counts as ours. The Host header gives it away.
        elif not is_loopback(_host_name(headers.get("host", "localhost"))):
            return HttpError(403, f"To be reached under another name than localhost, set ${self._variable}.")
        return None


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _host_name(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return ""


def _is_cross_site(method: str, headers: Headers) -> bool:
    """A link to the page may be followed from anywhere. Browsers send Sec-Fetch-Site to loopback and HTTPS only."""
    if site := headers.get("sec-fetch-site"):
        is_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not is_link
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _credentials(headers: Headers) -> list[bytes]:
    scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(binascii.Error):
            token = base64.b64decode(token).partition(b":")[2]
    return [token.strip(), *(headers.get(name, "").encode("latin-1") for name in API_KEY_HEADERS)]
