"""Read bodies within the limits, write answers and errors, notice a client that has left, and log without text."""

import asyncio
import json
import logging
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.logs.values import from_json, shown

Result = TypeVar("Result")
HeaderList = Iterable[tuple[str, str]]
Fields = TypeVar("Fields", bound=BaseModel)

_LARGE_BYTES = 100_000
_READ_SECONDS = 30

log = logging.getLogger("pair_agent.serve")


class HttpError(PairError):
    """A request that gets an error status. `fields` may give the error's `code`, `type` and `param`."""

    def __init__(self, status: int, message: str, headers: HeaderList = (), **fields: Any) -> None:
        super().__init__(message)
        self.status, self.headers, self.fields = status, list(headers), fields

    def body(self) -> Record:
        """OpenAI's and Anthropic's clients look for `error.message`, and Cohere's for `message`."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"type": "error", "error": {"message": str(self), "type": kind} | self.fields, "message": str(self)}

    def response(self) -> Response:
        return json_response(self.body(), self.headers, self.status)


def busy(message: str) -> HttpError:
    return HttpError(503, message, [("Retry-After", "1")])


def all_vetoed() -> HttpError:
    """This is a 4xx so that clients do not pay for the same samples again."""
    return HttpError(422, "Every candidate was vetoed.", [("X-Pair-Hand-Off", "true")], code="all_vetoed")


def json_response(body: Any, headers: HeaderList = (), status: int = 200) -> Response:
    return with_headers(Response(to_json(body), status, media_type="application/json"), headers)


def with_headers(response: Response, headers: HeaderList) -> Response:
    """Add headers, of which several may have one name. Values are bytes read as Latin-1, as Starlette gives them."""
    response.raw_headers += [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]
    return response


def to_json(body: Any) -> bytes:
    """The standard library writes back what others would not, such as huge integers and half emoji."""
    return json.dumps(body, separators=(",", ":")).encode()


async def while_connected(receive: Receive, work: Awaitable[Result]) -> Result:
    """Await work, and cancel it if the client hangs up. The request's body must have been read."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            working.cancel()
            await asyncio.wait([working])
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


def log_failure(what: str, error: BaseException) -> None:
    """Log an error's kind and place. Its message may quote a conversation, and is left out."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    log.error("%s: %s in %s, line %s.", what, type(error).__name__, place.filename, place.lineno)


class QueueLimit:
    """Counts what is waiting, and refuses more than its limit. Only the event loop's thread may use it."""

    def __init__(self, limit: int, what: str) -> None:
        self._taken, self._limit, self._what = 0, max(limit, 1), what

    @contextmanager
    def hold(self, places: int = 1, must_wait: bool = False) -> Iterator[None]:
        """Take places for the length of a block. What `must_wait` is admitted even to a full queue."""
        if self._taken >= self._limit and not must_wait:
            raise busy(f"The server is busy: as many {self._what} as it allows. Try again.")
        self._taken += places
        try:
            yield
        finally:
            self._taken -= places


class BodyReader:
    """Reads JSON bodies. Large ones have a queue of their own, and are parsed off the event loop."""

    def __init__(self, megabytes: float, queue: int) -> None:
        self._megabytes = megabytes
        self._large = QueueLimit(queue, "large requests are being read")

    async def read(self, request: Request, parse: Callable[[Record], Result]) -> Result:
        self._check_size(int(request.headers.get("content-length", 0)))
        data, is_large = bytearray(), False
        with ExitStack() as stack:
            try:
                async with asyncio.timeout(_READ_SECONDS):
                    async for chunk in request.stream():
                        data += chunk
                        self._check_size(len(data))
                        if len(data) > _LARGE_BYTES and not is_large:
                            stack.enter_context(self._large.hold())
                            is_large = True
            except TimeoutError:
                raise HttpError(408, f"The body did not arrive within {_READ_SECONDS} seconds.") from None
            if is_large:
                return await asyncio.to_thread(lambda: parse(_decode(data)))
            return parse(_decode(data))

    def _check_size(self, size: int) -> None:
        if size > self._megabytes * 1e6:
            raise HttpError(413, f"The body is over the limit of {self._megabytes:g} MB (--max-megabytes).")


def validate(body: Record, kind: type[Fields]) -> Fields:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise PairError(f"{shown('.'.join(map(str, problem['loc'])))}: {problem['msg']}") from None


def _decode(data: bytearray) -> Record:
    try:
        body = from_json(data.decode(json.detect_encoding(data)))
    except ValueError as error:
        raise PairError(f"the body is not JSON in UTF-8 ({error})") from None
    if not isinstance(body, dict):
        raise PairError(f"the body must be a JSON object, not {shown(body)}")
    return body
