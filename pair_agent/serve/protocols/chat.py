"""OpenAI's `/v1/chat/completions`."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from pair_agent.agent.upstream import chat_choices
from pair_agent.dialogue import Record
from pair_agent.serve.protocols.base import Protocol, function_call, record, records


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
        for choice in answer["choices"]:
            delta = {name: value for name, value in choice["message"].items() if value is not None}
            delta["role"] = "assistant"
            if calls := records(delta.get("tool_calls")):
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
            said = {"index": choice["index"], "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
            ended = {"index": choice["index"], "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
            yield head | {"choices": [said]}
            yield head | {"choices": [ended]}
        if wants_usage(body) and answer.get("usage"):
            yield head | {"choices": [], "usage": answer["usage"]}

    def assemble(self, events: list[Record]) -> Record:
        """Put the first choice together. It is the one that is recorded."""
        answer: Record = {}
        content: list[Any] = []
        refusal, finish_reason = "", None
        calls: list[Record] = []
        for event in events:
            answer |= {name: event[name] for name in ("id", "usage", "error") if event.get(name)}
            for choice in records(event.get("choices")):
                if not choice.get("index"):
                    delta = record(choice.get("delta"))
                    content.append(delta.get("content") or "")
                    refusal += delta.get("refusal") or ""
                    finish_reason = choice.get("finish_reason") or finish_reason
                    for part in records(delta.get("tool_calls")):
                        _extend_calls(calls, part)
        if "error" in answer or not content:
            return answer
        # Mistral sends thinking, and some text, as lists of parts.
        parts = [
            part for piece in content for part in (records(piece) if isinstance(piece, list) else [{"text": piece}])
        ]
        text = "".join(part.get("text", "") for part in parts)
        message = {"role": "assistant", "content": text, "refusal": refusal or None, "tool_calls": calls}
        return answer | {"choices": [{"message": message, "finish_reason": finish_reason}]}

    def has_output(self, event: Record) -> bool:
        deltas = [record(choice.get("delta")) for choice in records(event.get("choices"))]
        return any(value for delta in deltas for name, value in delta.items() if name != "role")


def wants_usage(body: Record) -> bool:
    return bool(record(body.get("stream_options")).get("include_usage"))


def _extend_calls(calls: list[Record], part: Record) -> None:
    """Add a piece of a streamed call. Some servers give all calls one index, or none, and tell them apart by id."""
    same_index = [call for call in calls if call["index"] == part.get("index")]
    if not same_index or (part.get("id") and part["id"] != same_index[-1]["id"]):
        same_index = [function_call(part.get("id"), "", "") | {"index": part.get("index")}]
        calls += same_index
    call, piece = same_index[-1]["function"], record(part.get("function") or part.get("custom"))
    call["name"] = call["name"] or piece.get("name") or ""
    call["arguments"] += piece.get("arguments") or piece.get("input") or ""
