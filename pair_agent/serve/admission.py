"""The limits on what waits and on what is read. Past them, the answer is an immediate error."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from pair_agent.errors import PairError
from pair_agent.logs.records import Record
from pair_agent.logs.values import from_json, shown
from pair_agent.serve.answers import RefusalError

Result = TypeVar("Result")
Fields = TypeVar("Fields", bound=BaseModel)

_LARGE_BYTES = 100_000
_READ_SECONDS = 30


class Places:
    """A place in a queue, held for the length of a `with` block. For the event loop's thread only."""

    def __init__(self, most: int, what: str) -> None:
        self.taken, self._most, self._what = 0, max(most, 1), what

    def __enter__(self) -> None:
        self._take(1)

    def __exit__(self, *_: object) -> None:
        self.taken -= 1

    @contextmanager
    def several(self, count: int) -> Iterator[None]:
        self._take(count)
        try:
            yield
        finally:
            self.taken -= count

    def _take(self, count: int) -> None:
        if self.taken >= self._most:
            message = f"The server is busy: as many {self._what} as it allows. Try again."
            raise RefusalError(503, message, {"Retry-After": "1"})
        self.taken += count


class Workers:
    """Threads for blocking work, with a bounded queue."""

    def __init__(self, threads: int, places: Places) -> None:
        self.places, self._threads = places, ThreadPoolExecutor(threads)

    def run(self, work: Callable[..., Result], *arguments: Any) -> "asyncio.Future[Result]":
        """Work goes on, and keeps its place, even if the caller stops waiting."""
        self.places.__enter__()
        future = asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
        future.add_done_callback(self.places.__exit__)
        return asyncio.shield(future)


class Bodies:
    """Reads JSON bodies. Large ones have a queue of their own, and are parsed off the event loop."""

    def __init__(self, megabytes: float, queue: int) -> None:
        self._megabytes = megabytes
        self._large = Places(queue, "large requests are being read")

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
                            stack.enter_context(self._large)
                            is_large = True
            except TimeoutError:
                raise RefusalError(408, f"The body did not arrive within {_READ_SECONDS} seconds.") from None
            return await asyncio.to_thread(lambda: parse(_decoded(data))) if is_large else parse(_decoded(data))

    def _check_size(self, size: int) -> None:
        if size > self._megabytes * 1e6:
            raise RefusalError(413, f"The body is over the limit of {self._megabytes:g} MB (--max-megabytes).")


def fields_of(body: Record, kind: type[Fields]) -> Fields:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise PairError(f"{shown('.'.join(map(str, problem['loc'])))}: {problem['msg']}") from None


def _decoded(data: bytearray) -> Record:
    try:
        body = from_json(data.decode(json.detect_encoding(data)))
    except ValueError as error:
        raise PairError(f"the body is not JSON in UTF-8 ({error})") from None
    if not isinstance(body, dict):
        raise PairError(f"the body must be a JSON object, not {shown(body)}")
    return body
