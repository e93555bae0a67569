"""The limits on what waits and on what is read. Past them, the answer is an immediate error."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.logs.values import from_json, shown
from pair_agent.serve.wire import HttpError, busy

Result = TypeVar("Result")
Fields = TypeVar("Fields", bound=BaseModel)

_LARGE_BYTES = 100_000
_READ_SECONDS = 30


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


class Worker:
    """One thread for blocking work, with a bounded queue."""

    def __init__(self, limit: QueueLimit) -> None:
        self._limit, self._thread = limit, ThreadPoolExecutor(1)

    def run(self, work: Callable[..., Result], *arguments: Any) -> "asyncio.Future[Result]":
        """Queue some work. It goes on, and keeps its place, even if the caller stops waiting."""
        place = ExitStack()
        place.enter_context(self._limit.hold())
        future = asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        future.add_done_callback(lambda _: place.close())
        return asyncio.shield(future)

    async def finish(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)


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
