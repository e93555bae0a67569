"""The server's access to its store. The store works in threads, and its failure costs nobody their reply."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pair_agent.envs.imports import import_object
from pair_agent.errors import PairError
from pair_agent.logs.redaction import Redact, mask_cards
from pair_agent.logs.store import Store
from pair_agent.serve.config import ServeConfig
from pair_agent.serve.limits import QueueLimit, Worker
from pair_agent.serve.metrics import Metrics
from pair_agent.serve.wire import HttpError, busy, log

_PATIENCE_SECONDS = 2
"""The longest that a reply waits for the store."""
_TIDY_SECONDS = 3600


class Recorder:
    """Its methods take a method of `Store`, and that method's arguments."""

    def __init__(self, config: ServeConfig, metrics: Metrics) -> None:
        self._store = Store(config.record, _redaction(config)) if config.record else None
        self.is_on = self._store is not None
        self._keep_days, self._metrics = config.keep_days, metrics
        self.missed: deque[str] = deque(maxlen=100_000)
        """The ids of the latest conversations and answers that could not be recorded."""
        self._writer = Worker(QueueLimit(config.max_queue, "requests are waiting for the store"))
        self._reader = Worker(QueueLimit(config.max_queue, "requests are waiting for the store"))

    async def look_up(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Read, without queueing behind the writes. This returns None if there is no store, or if it fails."""
        return await self._attempt(self._reader, method, *arguments)

    def note_missed(self, *ids: str | None) -> None:
        if self._store:
            self.missed.extend(filter(None, ids))

    async def try_to_write(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Write if possible. The next turn's history fills in what the store has missed."""
        return await self._attempt(self._writer, method, *arguments)

    async def write(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Write, and return only once it is on disk. A failure is a 503."""
        self.require_store()
        try:
            return await self._writer.run(method, self._store, *arguments)
        except PairError as error:
            self._note_failure(error)
            raise busy("The store could not be written. Try again.") from None

    def require_store(self) -> None:
        if not self._store:
            raise HttpError(404, "Nothing is recorded. Start the server with --record PATH.")

    async def tidy_forever(self) -> None:
        """Erase what has expired, and the last traces of what clients have redacted, at the start and every hour."""
        while self._store:
            with suppress(HttpError):  # it has been logged and counted
                if self._keep_days:
                    await self.write(Store.delete_older_than, self._keep_days)
                await self.write(Store.compact)
            await asyncio.sleep(_TIDY_SECONDS)

    async def finish(self) -> None:
        with suppress(HttpError):
            await self.write(Store.compact)
        await self._writer.finish()

    async def _attempt(self, worker: Worker, method: Callable[..., Any], *arguments: Any) -> Any:
        if not self._store:
            return None
        try:
            return await asyncio.wait_for(worker.run(method, self._store, *arguments), _PATIENCE_SECONDS)
        except (PairError, TimeoutError) as error:
            self._note_failure(error)
            return None

    def _note_failure(self, error: Exception) -> None:
        self._metrics.counts["store_failures"] += 1
        log.error("%s", str(error) or f"The store did not answer within {_PATIENCE_SECONDS} seconds.")


def _redaction(config: ServeConfig) -> Redact:
    own = import_object(config.redact) if config.redact else str
    if not isinstance(own("Hello"), str):
        raise PairError(f"--redact {config.redact} must return a string.")
    return (lambda text: own(mask_cards(text))) if config.mask_cards else own
