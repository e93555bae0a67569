"""Scores for concurrent requests: in batches, and with large ones out of the way of the small."""

import asyncio
import math
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

from pair_agent.rerank.reranker import Request, Reranker
from pair_agent.reward.scoring import Details
from pair_agent.serve.admission import Places

_SMALL_COST, _BATCH_COST = 12_000, 32_000
_PLACE_COST, _MOST_PLACES = 20_000, 8
"""A large request takes several places in the queue, so that the wait stays bounded."""


class Scorer:
    def __init__(self, reranker: Reranker, queue: int, counts: Counter[str]) -> None:
        self._small = _Lane(reranker, Places(queue, "requests are waiting for scores"), counts)
        # The same model, with a lock and a cache of its own.
        self._large = _Lane(Reranker(reranker.model), Places(queue, "large requests are waiting"), counts)

    @property
    def waiting(self) -> int:
        return self._small.requests + self._large.requests

    async def details(self, request: Request) -> list[Details]:
        cost = _cost(request)
        return await (self._small if cost <= _SMALL_COST else self._large).details(request, cost)


class _Lane:
    """One thread. Whatever arrives while it works makes its next batch, so a lone request waits for nothing."""

    def __init__(self, reranker: Reranker, places: Places, counts: Counter[str]) -> None:
        self._reranker, self._places, self._counts = reranker, places, counts
        self.requests = 0
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[tuple[Request, int, asyncio.Future[list[Details] | Exception]]] = deque()
        self._draining: asyncio.Task[None] | None = None

    async def details(self, request: Request, cost: int) -> list[Details]:
        with self._places.several(min(1 + cost // _PLACE_COST, _MOST_PLACES)):
            future = asyncio.get_running_loop().create_future()
            self._waiting.append((request, cost, future))
            if not self._draining or self._draining.done():
                self._draining = asyncio.create_task(self._drain())
            self.requests += 1
            try:
                result = await future
            finally:
                self.requests -= 1
        if isinstance(result, Exception):
            raise result
        return result

    async def _drain(self) -> None:
        while self._waiting:
            requests: list[Request] = []
            futures, spent = [], 0
            while self._waiting and (not requests or spent + self._waiting[0][1] <= _BATCH_COST):
                request, cost, future = self._waiting.popleft()
                requests.append(request)
                futures.append(future)
                spent += cost
            results = await asyncio.get_running_loop().run_in_executor(self._thread, self._score, requests)
            self._counts.update(batches=1, scored=len(requests))
            for future, result in zip(futures, results, strict=True):
                if not future.done():
                    future.set_result(result)

    def _score(self, requests: list[Request]) -> list[list[Details] | Exception]:
        """A request that fails takes no other with it."""
        try:
            rows = self._reranker.details_many(requests)
            if not all(math.isfinite(details[name]) for row in rows for details in row for name in Details.FIELDS):
                raise FloatingPointError
        except Exception as error:
            return [error] if len(requests) == 1 else [self._score([request])[0] for request in requests]
        return [*rows]


def _cost(request: Request) -> int:
    """The work at worst, in characters to encode. The encoder reads only a long text's ends, and the overlap all."""
    lengths = [len(message.text) for message in (*request.messages, *request.candidates)]
    return sum(30 + min(length, 1500) + length // 20 for length in lengths)
