"""OpenAI's `/v1/chat/completions`."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from pair_agent.agent.upstream import chat_choices
from pair_agent.dialogue import Record
from pair_agent.logs.bodies import assemble_chat
from pair_agent.logs.values import as_dict, dicts_in
from pair_agent.serve.protocols import Protocol


class ChatCompletions(Protocol):
    path = "/chat/completions"
    has_n = True
    stream_end = b"data: [DONE]\n\n"

    def chat_request(self, body: Record) -> Record:
        return body

    def obstacle(self, body: Record) -> str | None:
        return "audio" if body.get("audio") else None

    def chat_choices(self, answer: Record) -> list[Record]:
        return chat_choices(answer)

    def fixed_answer(self, text: str, model: Any) -> Record:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion", "created": int(time.time())}
        return head | {"model": model, "choices": [choice]}

    def events(self, answer: Record, body: Record) -> Iterator[Record]:
        head = {name: value for name, value in answer.items() if name not in ("choices", "usage", "pair")}
        head["object"] = "chat.completion.chunk"
        for index, choice in enumerate(chat_choices(answer)):
            delta = {name: value for name, value in choice["message"].items() if value is not None}
            delta["role"] = "assistant"
            if calls := dicts_in(delta.get("tool_calls")):
                delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(calls)]
            said = {"index": index, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
            ended: Record = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
            yield head | {"choices": [said]}
            yield head | {"choices": [ended]}
        if wants_usage(body) and answer.get("usage"):
            yield head | {"choices": [], "usage": answer["usage"]}

    def assemble(self, events: list[Record]) -> Record:
        answer = {name: event[name] for event in events for name in ("id", "usage", "error") if event.get(name)}
        choice = assemble_chat(events)
        return answer | {"choices": [choice]} if choice and "error" not in answer else answer

    def has_output(self, event: Record) -> bool:
        deltas = [as_dict(choice.get("delta")) for choice in dicts_in(event.get("choices"))]
        return any(value for delta in deltas for name, value in delta.items() if name != "role")


def wants_usage(body: Record) -> bool:
    return bool(as_dict(body.get("stream_options")).get("include_usage"))
