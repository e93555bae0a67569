"""Read and write server-sent events, and pass a stream through while keeping a copy of the reply."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import httpx2
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pair_agent.agent.upstream import Answer, UpstreamError
from pair_agent.dialogue import Record
from pair_agent.serve.forward import chunks_of
from pair_agent.serve.metrics import Metrics
from pair_agent.serve.protocols.base import Protocol
from pair_agent.serve.wire import HeaderList, HttpError, log, log_failure, to_json, while_connected, with_headers

_EVENT_END = re.compile(rb"\r?\n\r?\n")
_DRAIN_SECONDS = 0.2


async def pass_events(
    protocol: Protocol,
    response: httpx2.Response,
    summary: Record,
    hides_usage: bool,
    finish: Callable[[Answer, float | None], Awaitable[None]],
    metrics: Metrics,
) -> AsyncIterator[bytes]:
    """Pass each event on at once, and add `summary` to the first. `finish` gets the reply and its first token's time.

    Only the last event waits for `finish`, so that a reply that reached its client whole is on disk.
    """
    stream, last, first_token = events_of(response), b"", None
    events: list[Record] = []
    try:
        async for raw, event in stream:
            if event:
                events.append(event)
                if first_token is None and protocol.has_output(event):
                    first_token = time.monotonic()
            if b"[DONE]" in raw if event is None else protocol.is_last(event):
                last = raw
                break
            if event and len(events) == 1:
                yield write_event(event | {"pair": summary})
            elif not (hides_usage and event and event.get("usage") and not event.get("choices")):
                yield raw
    except UpstreamError as error:
        metrics.counts["upstream_failures"] += 1
        log.warning("A stream broke off: the upstream %s.", error.cause)
        yield write_event(HttpError(error.status, f"The stream broke off. {error}").body())
        return

    with suppress(UpstreamError, TimeoutError):  # only a connection that was read to its end can be used again
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in stream:
                pass
    try:
        body = protocol.assemble(events)
        await finish(Answer(body, protocol.chat_choices(body), {}), first_token)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        log_failure("A stream could not be read, and was not recorded", error)
    yield last


async def events_of(response: httpx2.Response) -> AsyncIterator[tuple[bytes, Record | None]]:
    """Yield each server-sent event as soon as it is whole: its bytes, and its data if that is a JSON object."""
    waiting = b""
    async for chunk in chunks_of(response):
        waiting += chunk
        start = 0
        for end in _EVENT_END.finditer(waiting, max(len(waiting) - len(chunk) - 3, 0)):
            yield waiting[start : end.end()], _data_of(waiting[start : end.end()])
            start = end.end()
        waiting = waiting[start:]
    if waiting.strip():
        yield waiting + b"\n\n", _data_of(waiting)


def _data_of(event: bytes) -> Record | None:
    with suppress(ValueError, RecursionError):
        data = json.loads(b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")))
        return data if isinstance(data, dict) else None
    return None


def write_event(event: Record) -> bytes:
    """Write a server-sent event. Where its data has a `type`, that is its name too."""
    name = f"event: {event['type']}\n" if re.fullmatch(r"[\w.]+", str(event.get("type", ""))) else ""
    return name.encode() + b"data: " + to_json(event) + b"\n\n"


class PassedThrough(Response):
    """Sends each chunk as it comes. Whatever happens, it then closes `resources`, which ends the upstream's work."""

    def __init__(
        self, chunks: AsyncIterator[bytes], status: int, headers: HeaderList, resources: AsyncExitStack
    ) -> None:
        self.status_code, self.raw_headers, self.background = status, [], None
        self._chunks, self._resources = chunks, resources
        with_headers(self, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_all() -> None:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            async for chunk in self._chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

        async with self._resources:
            # After an upstream's error the answer stays unfinished, so the client sees a broken connection.
            with suppress(ClientDisconnect, UpstreamError):
                await while_connected(receive, send_all())
