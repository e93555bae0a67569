"""Candidates from any server that speaks OpenAI's chat completions."""

import json
import logging
import os
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any
from urllib.parse import urlsplit

import openai

from pair_agent.agent.generator import Draw, as_chat
from pair_agent.errors import PairError
from pair_agent.logs.records import Record
from pair_agent.logs.values import printable

KEY_VARIABLE = "PAIR_UPSTREAM_KEY"
_NO_KEY = "none"
"""The library demands a key even for a server that has none."""

log = logging.getLogger(__name__)


class UpstreamError(PairError):
    """The language model's server gave no usable answer."""

    def __init__(self, status: int, cause: str, detail: str = "", retry_after: str | None = None) -> None:
        super().__init__(f"The upstream {cause}{f': {detail}' if detail else '.'}")
        self.status = status
        """What a proxy should answer with."""
        self.cause = cause
        """Safe to log: unlike `detail`, it cannot quote the conversation."""
        self.retry_after = retry_after


class OpenAIGenerator:
    """Threads may share one. Servers that ignore or refuse `n` are asked once for each sample, in parallel.

    The key is `api_key` or $PAIR_UPSTREAM_KEY. $OPENAI_API_KEY goes only where the library itself would send it: to
    OpenAI, or to $OPENAI_BASE_URL. A `client` of your own replaces the URL, key, time-out and retries. `preamble`
    and `seed` are as in `LocalGenerator`.
    """

    def __init__(
        self,
        model: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = 60,
        retries: int = 2,
        client: openai.OpenAI | None = None,
        preamble: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        key = api_key or os.environ.get(KEY_VARIABLE)
        if not key and (base_url is None or urlsplit(base_url).netloc == "api.openai.com"):
            key = os.environ.get("OPENAI_API_KEY")
        self.has_key = bool(key or client)
        self._client = client or openai.OpenAI(
            base_url=base_url, api_key=key or _NO_KEY, timeout=timeout, max_retries=retries
        )
        self._options, self._preamble = {"model": model, **options}, as_chat(preamble) if preamble else []
        seed = options.get("seed")
        self._seeds = None if seed is None else random.Random(seed)
        self._takes_one: set[str] = set()
        """The models that have been seen to give one choice at a time."""

    def generate(self, messages: Sequence[Any], n: int = 1, **options: Any) -> Draw:
        """Options go to the server as they are, also those that OpenAI does not have."""
        seed = {"seed": self._seeds.getrandbits(30)} if self._seeds else {}
        body = {name: value for name, value in (self._options | seed | options).items() if value is not None}
        return self.complete(body | {"messages": self._preamble + as_chat(messages)}, n)

    def complete(self, body: Record, n: int, key: str | None = None) -> Draw:
        """Send a request's body until there are `n` choices. If only some requests fail, there are fewer."""
        body = {name: value for name, value in body.items() if name not in ("n", "stream", "stream_options")}
        model, completions = str(body.get("model")), []
        if body.get("temperature") == 0:  # all would be equal, and some servers refuse to say so n times
            n = 1
        if n > 1 and model not in self._takes_one:
            try:
                completions.append(self._post(body | {"n": n}, key))
            except UpstreamError as error:
                if error.status not in (400, 422):
                    raise
                completions.append(self._post(body, key))  # if `n` was not the trouble, this fails too
            if len(completions[0]["choices"]) == 1:
                self._takes_one.add(model)
        completions += self._top_up(body, key, range(len(completions[0]["choices"]) if completions else 0, n))
        choices = [choice for completion in completions for choice in completion["choices"]][:n]
        merged = completions[0] | {"choices": [choice | {"index": index} for index, choice in enumerate(choices)]}
        if usage := reduce(_added, [completion.get("usage") for completion in completions]):
            merged["usage"] = usage
        return Draw(merged)

    def models(self, key: str | None = None) -> Record:
        return self._ask(lambda client: client.get("/models", cast_to=object), key)

    def _top_up(self, body: Record, key: str | None, places: range) -> list[Record]:
        if not places:
            return []
        seed = body.get("seed")
        with ThreadPoolExecutor(len(places)) as pool:
            # One seed would give one reply, every time.
            bodies = [body | {"seed": seed + place} if type(seed) is int else body for place in places]
            requests = [pool.submit(self._post, single, key) for single in bodies]
        completions, failures = [], []
        for request in requests:
            try:
                completions.append(request.result())
            except UpstreamError as error:
                failures.append(error)
        if not completions and not places.start:
            raise failures[0]
        if failures:
            log.warning("%d of %d samples are missing: the upstream %s.", len(failures), places.stop, failures[0].cause)
        return completions

    def _post(self, body: Record, key: str | None) -> Record:
        try:
            content = json.dumps(body, allow_nan=False).encode()  # as ASCII, in which half an emoji survives
        except (TypeError, ValueError) as error:
            raise PairError(f"The request cannot be written as JSON: {error}.") from None
        completion = self._ask(lambda client: client.post("/chat/completions", content=content, cast_to=object), key)
        listed = completion.get("choices")
        choices = [c for c in listed if isinstance(c, dict)] if isinstance(listed, list) else []
        if not (choices := [choice for choice in choices if isinstance(choice.get("message"), dict)]):
            raise UpstreamError(502, "answered with no choices", self._detail(completion.get("error"), key))
        return completion | {"choices": choices}

    def _ask(self, request: Callable[[openai.OpenAI], object], key: str | None) -> Record:
        try:
            answer = request(self._client.with_options(api_key=key) if key else self._client)
        except openai.APITimeoutError:
            raise UpstreamError(504, "timed out") from None
        except openai.APIConnectionError:
            raise UpstreamError(502, "cannot be reached. Check its URL, and that it is running") from None
        except openai.APIStatusError as error:
            code = error.status_code
            if code in (401, 403):  # with no detail, which tends to quote the key
                raise UpstreamError(code, f"refused the key ({code}). Set {KEY_VARIABLE}") from None
            cause = "is limiting the rate" if code == 429 else "failed" if code >= 500 else "refused the request"
            status, wait = code if 400 <= code < 500 else 502, error.response.headers.get("retry-after")
            raise UpstreamError(status, f"{cause} ({code})", self._detail(error.body, key), wait) from None
        except (openai.APIError, ValueError):
            answer = None
        if not isinstance(answer, dict):
            raise UpstreamError(502, "did not answer in JSON. Its URL usually ends in /v1")
        return answer

    def _detail(self, error: Any, key: str | None) -> str:
        text = str((error.get("message") or error.get("detail") or error if isinstance(error, dict) else error) or "")
        if (key := key or self._client.api_key) and key != _NO_KEY:
            text = text.replace(key, "[key]")
        return printable(text[:500])


def _added(left: Any, right: Any) -> Any:
    """Two usages as one, their nested details included."""
    if isinstance(left, dict) and isinstance(right, dict):
        return {name: _added(left.get(name), right.get(name)) for name in left | right}
    if type(left) in (int, float) and type(right) in (int, float):
        return left + right
    return right if left is None else left
