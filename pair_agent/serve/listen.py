"""Bind an address, and run an application on it."""

import logging
import math
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from pair_agent.errors import PairError
from pair_agent.serve.guard import is_loopback


def bind(host: str, port: int, secret: str | None, variable: str) -> socket.socket:
    """Take the port before any model is loaded, so that a bad address fails at once. Nothing connects until `run`."""
    if not secret and not is_loopback(host):
        raise PairError(f"Other machines could reach --host {host!r}. Set a secret in ${variable} first.")
    # With the protocol named, asyncio turns off Nagle's algorithm, which would hold each answer for 40 ms.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise PairError(f"Cannot listen on {host}, port {port}: {error.strerror}. Pass --host or --port.") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: ASGIApp, grace_seconds: float = 10) -> uvicorn.Server:
    """There is no access log, as a URL may hold a key. Idle connections outlast those of the usual clients."""
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=math.ceil(grace_seconds),
    )
    return uvicorn.Server(config)


def run(app: ASGIApp, listener: socket.socket, title: str, grace_seconds: float = 10) -> None:
    """Serve until interrupted. Requests that are under way then get `grace_seconds` to finish."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # Uvicorn raises the signal again once it has stopped. For a server, that was a clean end.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listener.listen()
    print(f"{title}: {url_of(listener)}", flush=True)
    server_for(app, grace_seconds).run([listener])
