"""Draw samples from any server that speaks OpenAI's chat completions."""

import asyncio
import json
import random
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx2
import openai

from pair_agent.agent.config import STRAGGLER_SECONDS, UpstreamConfig
from pair_agent.agent.generator import Draw, as_chat
from pair_agent.agent.upstream import (
    NOT_JSON,
    UNREACHABLE,
    Answer,
    Sampler,
    UpstreamError,
    chat_choices,
    upstream_key,
    usage_of,
)
from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.logs.values import encodable

Result = TypeVar("Result")

_NO_KEY = "none"
"""The library demands a key even for a server that has none."""


class OpenAIGenerator:
    """Threads may share one. Servers that ignore or refuse `n` are asked once for each sample, in parallel.

    The key is `api_key` or $PAIR_UPSTREAM_KEY. A `client` of your own, such as an `AzureOpenAI`, replaces the URL,
    key, time-out and retries. `preamble` and `seed` are as in `LocalGenerator`.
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
        straggler_seconds: float = STRAGGLER_SECONDS,
        **options: Any,
    ) -> None:
        if client:
            timeout, retries = httpx2.Timeout(client.timeout).read or timeout, client.max_retries
            self._client = client.with_options(max_retries=0)
        else:
            key = api_key or upstream_key(base_url) or _NO_KEY
            self._client = openai.OpenAI(base_url=base_url, api_key=key, timeout=timeout, max_retries=0)
        limits: Record = {"timeout": timeout, "retries": retries, "straggler_seconds": straggler_seconds}
        self._config = UpstreamConfig.model_construct(**limits)  # unlike a flag, a limit may be 0 or infinite here
        self.options: Record = {"model": model, **options}
        self._preamble = as_chat(preamble) if preamble else []
        seed = options.get("seed")
        self._seeds = random.Random(seed) if seed is not None and seed >= 0 else None
        self._one_choice: dict[str, float] = {}

    def generate(self, messages: Sequence[Any], n: int = 1, **options: Any) -> Draw:
        """Options go to the server as they are, also those that OpenAI does not have."""
        return self.rounds(messages, **options)(n)

    def rounds(self, messages: Sequence[Any], **options: Any) -> Callable[[int], Draw]:
        """Return a function that draws further samples for one reply. All its calls share a deadline and retries."""
        seed = {"seed": self._seeds.getrandbits(30)} if self._seeds else {}
        body = {name: value for name, value in (self.options | seed | options).items() if value is not None}
        body = _as_json(body | {"messages": self._preamble + as_chat(messages)})
        sampler = Sampler(self._post, body, body, self._config, self._one_choice)

        def draw(n: int) -> Draw:
            earlier = len(sampler.answers)
            choices = [] if sampler.is_exhausted else _run(sampler.draw(n))
            numbered = [choice | {"index": index} for index, choice in enumerate(choices)]
            return Draw(sampler.answers[0].body | {"choices": numbered, "usage": usage_of(sampler.answers[earlier:])})

        return draw

    async def _post(self, body: Record) -> Answer:
        abandoned = threading.Event()
        try:
            return await asyncio.wrap_future(_in_thread(lambda: self._request(body, abandoned)))
        finally:
            abandoned.set()

    def _request(self, body: Record, abandoned: threading.Event) -> Answer:
        """Make one blocking request. It hangs up at the next bytes that arrive after it was abandoned."""
        create = self._client.chat.completions.with_streaming_response.create
        key = None if self._client.api_key == _NO_KEY else self._client.api_key
        try:
            with create(model=body.get("model", openai.omit), messages=[], extra_body=body) as response:
                content = bytearray()
                for chunk in response.iter_bytes():
                    if abandoned.is_set():
                        raise UpstreamError(504, "timed out")
                    content += chunk
            completion = json.loads(content)
        except openai.APITimeoutError:
            raise UpstreamError(504, "timed out") from None
        except openai.APIConnectionError:
            raise UpstreamError(502, UNREACHABLE, is_transient=True) from None
        except openai.APIStatusError as error:
            raise UpstreamError.from_answer(error.status_code, error.body, error.response.headers, key) from None
        except ValueError:
            completion = None
        if not isinstance(completion, dict):
            raise UpstreamError(502, NOT_JSON)
        if not (choices := chat_choices(completion)):
            raise UpstreamError.from_answer(200, completion, {}, key)
        return Answer(completion, choices, {})


def _as_json(body: Record) -> Record:
    """Check that a request is JSON, and replace any half of an emoji, which UTF-8 cannot hold."""
    try:
        return json.loads(encodable(json.dumps(body, allow_nan=False, ensure_ascii=False)))
    except (TypeError, ValueError) as error:
        raise PairError(f"The request cannot be written as JSON: {error}.") from None


def _run(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine in a thread of its own, as the caller's may already run an event loop, as in a notebook."""
    return _in_thread(lambda: asyncio.run(coroutine)).result()


def _in_thread(work: Callable[[], Result]) -> Future[Result]:
    """Start work in a daemon thread. A pool's threads would hold up the program's exit for a hung request."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
