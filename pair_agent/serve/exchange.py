"""One proxied request: what the proxy reads from it, and the report and the answer that it writes for it."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from pair_agent.agent.choice import Choice
from pair_agent.agent.config import MAX_SAMPLES
from pair_agent.agent.samples import Sample
from pair_agent.agent.upstream import Answer, usage_of
from pair_agent.dialogue import Message, Record
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_messages
from pair_agent.serve.conversations import Conversation
from pair_agent.serve.forward import write_event
from pair_agent.serve.protocols import Protocol
from pair_agent.serve.protocols.responses import input_items
from pair_agent.serve.wire import HeaderList, json_response, validate, with_headers

_CACHED_CHARACTERS = 100_000_000


class _Fields(BaseModel):
    """These fields concern the proxy. All others go to the upstream as they came."""

    n: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    stream: bool | None = None
    previous_response_id: str | None = None


class Previous(NamedTuple):
    """What lies behind a response's id."""

    conversation: str
    messages: list[Any]
    characters: int
    replay: Record | None
    """The upstream never saw a fallback reply. These fields of a request tell it what led there, and what was said."""


class ResponseCache:
    """Keeps the conversation behind each recent response, so that `previous_response_id` can be ranked."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Previous] = OrderedDict()
        self._characters = 0

    def get(self, response_id: str) -> Previous | None:
        return self._entries.get(response_id)

    def add(self, response_id: str, exchange: "Exchange", sample: Sample, is_ours: bool) -> None:
        """Remember a response. The reply stays a dict, as the next request's tool results name the ids of its calls."""
        history, reply, replay = exchange.history, sample.message, None
        if is_ours:
            said = {"role": "assistant", "content": sample.action.content}
            earlier = exchange.body.get("previous_response_id")
            replay = {"previous_response_id": earlier, "input": [*input_items(exchange.body), said]}
        characters = sum(100 + len(message.text) for message in history) + len(str([reply, replay]))
        self._drop(response_id)
        self._entries[response_id] = Previous(exchange.conversation.name, [*history, reply], characters, replay)
        self._characters += characters
        while self._characters > _CACHED_CHARACTERS:
            self._drop(next(iter(self._entries)))

    def forget(self, conversation: str) -> None:
        for response_id in [key for key, entry in self._entries.items() if entry.conversation == conversation]:
            self._drop(response_id)

    def _drop(self, response_id: str) -> None:
        if entry := self._entries.pop(response_id, None):
            self._characters -= entry.characters


class Exchange:
    """This is a request, with what the proxy has read from it. Its `conversation` is found afterwards."""

    conversation: Conversation

    def __init__(self, http: Request, protocol: Protocol, cache: ResponseCache, started: float, body: Record) -> None:
        fields = validate(body, _Fields)
        self.http, self.protocol, self.started = http, protocol, started
        self.body, self.chat = body, protocol.chat_request(body)
        """These are the request in its own protocol, and in OpenAI's chat form."""
        self.wanted = (fields.n or 1) if protocol.has_n else 1
        """The number of choices that the client asked for."""
        self.obstacle = protocol.obstacle(body)
        """What keeps this request from being ranked, if anything does."""
        self.previous: Previous | None = None
        messages = self.chat.get("messages")
        if fields.previous_response_id and isinstance(messages, list):
            messages = self._continue(cache.get(fields.previous_response_id), messages)
        self.history: list[Message] = []
        """It is empty if the messages cannot be read. They may still suit the upstream."""
        with suppress(PairError):
            self.history = parse_messages(messages)
        self.obstacle = self.obstacle or (None if self.history else "unreadable")

    def _continue(self, previous: Previous | None, messages: list[Any]) -> list[Any]:
        """Put the messages behind a previous response before the request's own. New instructions replace the old."""
        self.previous = previous
        if previous is None:
            self.obstacle = self.obstacle or "previous_response_id"
            return messages
        if previous.replay:
            self.body = self.body | previous.replay | {"input": previous.replay["input"] + input_items(self.body)}
        is_instructed = bool(messages) and messages[0]["role"] == "system"
        earlier = [m for m in previous.messages if not (is_instructed and getattr(m, "role", "") == "system")]
        return [*messages[:is_instructed], *earlier, *messages[is_instructed:]]

    def summary(self, mode: str) -> Record:
        """Begin the answer's field `pair`."""
        summary = self.conversation.fields | {"mode": mode}
        return summary | {"reranked": False} | ({"reason": self.obstacle} if self.obstacle else {})

    def times(self, first_token: float | None = None) -> Record:
        now = time.monotonic()
        return {"first_token_seconds": (first_token or now) - self.started, "reply_seconds": now - self.started}

    def respond(self, answer: Record, summary: Record, headers: HeaderList) -> Response:
        """Send a finished answer, as a stream if the client asked for one."""
        headers = [*headers, *self.conversation.headers]
        if "reason" in summary:
            headers.append(("X-Pair-Reason", summary["reason"]))
        if summary.get("hand_off"):
            headers.append(("X-Pair-Hand-Off", "true"))
        answer = answer | {"pair": summary}
        if not self.body.get("stream"):
            return json_response(answer, headers)
        first, *others = self.protocol.events(answer, self.body)
        content = b"".join(map(write_event, [first | {"pair": summary}, *others])) + self.protocol.stream_end
        return with_headers(Response(content, 200, {"Cache-Control": "no-cache"}, "text/event-stream"), headers)


def describe_choice(choice: Choice) -> Record:
    """Say what was chosen and why. This holds no candidate's text, as a client may pass it all on to its user."""
    candidates = [
        {"samples": len(each.samples), "kind": each.kind, "vetoed": each.vetoed, "poor": each.poor}
        | ({"defect": each.defect} if each.defect else {})
        for each in choice.candidates
    ]
    described = {
        "reason": choice.reason,
        "chosen": choice.chosen,
        "fallback": choice.fallback,
        "hand_off": choice.hand_off,
        "candidates": candidates,
        "details": [candidate.details for candidate in choice.candidates],
    }
    return {name: value for name, value in described.items() if value is not None}


def cost_of(answers: Sequence[Answer]) -> Record:
    return {"samples": sum(len(answer.choices) for answer in answers)} | _token_counts(usage_of(answers))


def chosen_answer(exchange: Exchange, answers: Sequence[Answer], choice: Choice) -> Answer:
    """Build the answer that goes out: the upstream's own for the chosen sample, with the usage of all the samples."""
    owners = [answer for answer in answers for _ in answer.choices]
    if choice.chosen is None:
        fixed = exchange.protocol.fixed_answer(choice.text, exchange.body.get("model"))
        answer = Answer(fixed, exchange.protocol.chat_choices(fixed), {})
    else:
        answer = owners[choice.candidates[choice.chosen].samples[0]]
    body = answer.body | ({"usage": choice.usage} if choice.usage else {})
    choices = answer.choices
    if exchange.protocol.has_n:
        drawn = [each for owner in answers for each in owner.choices]
        choices = (choices if choice.chosen is None else []) + [drawn[sample] for sample in _ranked_samples(choice)]
        choices = body["choices"] = [each | {"index": i} for i, each in enumerate(choices[: exchange.wanted])]
    return Answer(body, choices, answer.headers)


def _ranked_samples(choice: Choice) -> list[int]:
    """List the chosen sample, the other candidates from best to worst, then their duplicates. Broken ones go last."""
    ranked = [
        (bool(each.defect), place > 0, index != choice.chosen, each.poor, -each.details.get("score", 0), index, sample)
        for index, each in enumerate(choice.candidates)
        for place, sample in enumerate(each.samples)
        if not each.vetoed
    ]
    return [sample for *_, sample in sorted(ranked)]


def _token_counts(usage: Record) -> dict[str, int]:
    """Read the usage of any protocol as input and output tokens. It is empty if the upstream gave none."""
    names = {
        "input_tokens": ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
        "output_tokens": ("completion_tokens", "output_tokens"),
    }
    if "prompt_tokens" in usage:  # some gateways add Anthropic's counts, which `prompt_tokens` already includes
        names = {total: parts[:1] for total, parts in names.items()}
    counts = {total: [usage[name] for name in parts if type(usage.get(name)) is int] for total, parts in names.items()}
    return {total: max(sum(values), 0) for total, values in counts.items() if values}
