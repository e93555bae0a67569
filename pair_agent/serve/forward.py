"""Send a client's requests on to the one upstream, with the headers and the key that belong there."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx2
from starlette.requests import Request

from pair_agent.agent.upstream import NOT_JSON, UNREACHABLE, Answer, UpstreamError, upstream_key
from pair_agent.dialogue import Record
from pair_agent.serve.access import API_KEY_HEADERS
from pair_agent.serve.config import ServeConfig
from pair_agent.serve.protocols.base import Protocol
from pair_agent.serve.wire import to_json

_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
_OURS = ("proxy-", "x-pair-", "x-conversation-id")
_REWRITTEN_IN_REQUESTS = {"host", "accept-encoding"}
_REWRITTEN_IN_ANSWERS = {"content-length", "content-encoding", "date", "server", "alt-svc"}


class Upstream:
    def __init__(self, config: ServeConfig, has_own_key: bool) -> None:
        self._url = str(config.upstream).rstrip("/")
        self._key = upstream_key(config.upstream)
        self._passes_keys = not has_own_key and not self._key
        self._timeout = {"timeout": httpx2.Timeout(config.timeout).as_dict()}
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=config.max_queue)
        self._client = httpx2.AsyncClient(limits=limits)

    async def close(self) -> None:
        await self._client.aclose()

    async def open(self, http: Request, body: Record, is_repeat: bool = False) -> httpx2.Response:
        """Send a JSON body to the route that the client called. Return once the headers are in, or raise its error."""
        # With one idempotency key, a second sample would be a copy of the first.
        dropped = {"content-length", "content-type", *(["idempotency-key"] if is_repeat else [])}
        headers = [(name, value) for name, value in self._headers(http) if name not in dropped]
        response = await self._send(http, [*headers, ("content-type", "application/json")], to_json(body))
        if response.status_code >= 300:
            raise await self._error(http, response)
        return response

    async def post(self, http: Request, protocol: Protocol, body: Record, is_repeat: bool = False) -> Answer:
        """Get one finished answer."""
        return await self.finished(http, protocol, await self.open(http, body, is_repeat))

    async def finished(self, http: Request, protocol: Protocol, response: httpx2.Response) -> Answer:
        answer = await _read_json(response)
        if not isinstance(answer, dict):
            raise UpstreamError(502, NOT_JSON)
        choices = protocol.chat_choices(answer)
        if not choices and not answer.get("background"):
            raise UpstreamError.from_answer(200, answer, response.headers, self._key_sent(http))
        return Answer(answer, choices, response.headers)

    async def relay(self, http: Request) -> httpx2.Response:
        """Send any request on as it is. Only a refusal of the server's own key is rewritten, as it may quote it."""
        has_body = "content-length" in http.headers or "transfer-encoding" in http.headers
        response = await self._send(http, self._headers(http), http.stream() if has_body else None)
        if response.status_code in (401, 403) and self._key:
            raise await self._error(http, response)
        return response

    async def _send(self, http: Request, headers: list[tuple[str, str]], content: Any) -> httpx2.Response:
        query = http.scope["query_string"].decode("latin-1")
        url = self._url + http.scope["raw_path"].decode("latin-1").removeprefix("/v1") + (f"?{query}" if query else "")
        encoded = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
        # A request that the client object did not build gets none of the cookies that other users' answers set.
        request = httpx2.Request(http.method, url, headers=encoded, content=content, extensions=self._timeout)
        with _translated_errors():
            return await self._client.send(request, stream=True)

    def _headers(self, http: Request) -> list[tuple[str, str]]:
        """A client's key is meant for the upstream only where the server has no key of either kind."""
        keys = () if self._passes_keys else ("authorization", *API_KEY_HEADERS)
        headers = _end_to_end(http.headers.items(), {*_REWRITTEN_IN_REQUESTS, *keys})
        if self._key and ("anthropic-version" in http.headers or http.url.path.startswith("/v1/messages")):
            headers.append(("x-api-key", self._key))
            if self._url.startswith("https://api.anthropic.com/"):  # other servers of its protocol want either header
                return headers
        if self._key:
            headers.append(("authorization", f"Bearer {self._key}"))
        return headers

    def _key_sent(self, http: Request) -> str | None:
        own = http.headers.get("x-api-key") or http.headers.get("authorization", "").partition(" ")[2]
        # A short placeholder, such as "x", would be blotted out of ordinary words.
        return self._key or (own if self._passes_keys and len(own) > 8 else None)

    async def _error(self, http: Request, response: httpx2.Response) -> UpstreamError:
        body = await _read_json(response)
        return UpstreamError.from_answer(response.status_code, body, response.headers, self._key_sent(http))


def answer_headers(headers: Mapping[str, str], keeps_type: bool = False) -> list[tuple[str, str]]:
    """Return those of the upstream's headers that go on to the client."""
    raw = httpx2.Headers(headers).raw
    listed = [(name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in raw]
    return _end_to_end(listed, _REWRITTEN_IN_ANSWERS | (set() if keeps_type else {"content-type"}))


def _end_to_end(headers: list[tuple[str, str]], dropped: set[str]) -> list[tuple[str, str]]:
    named = {token.strip() for name, value in headers if name == "connection" for token in value.lower().split(",")}
    dropped = dropped | named | _HOP_BY_HOP
    return [(name, value) for name, value in headers if name not in dropped and not name.startswith(_OURS)]


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.TimeoutException:
        raise UpstreamError(504, "timed out") from None
    except httpx2.RequestError:
        raise UpstreamError(502, UNREACHABLE, is_transient=True) from None


async def _read_json(response: httpx2.Response) -> Any:
    """Read a whole body as JSON, or else as text."""
    try:
        with _translated_errors():
            content = await response.aread()
    finally:
        await response.aclose()
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return response.text


async def chunks_of(response: httpx2.Response) -> AsyncIterator[bytes]:
    with _translated_errors():
        async for chunk in response.aiter_bytes():
            yield chunk
