"""Write answers and errors for the wire, notice a client that has left, and log failures without quoting text."""

import asyncio
import json
import logging
import traceback
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive

from pair_agent.dialogue import Record
from pair_agent.errors import PairError

Result = TypeVar("Result")
HeaderList = Iterable[tuple[str, str]]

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
