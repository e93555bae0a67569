"""Anthropic's `/v1/messages`."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from pair_agent.dialogue import Record
from pair_agent.logs.bodies import function_call
from pair_agent.logs.values import as_dict, dicts_in
from pair_agent.serve.protocols import Protocol

_HOSTED_TOOLS = ("code_execution", "mcp_toolset")
"""Each sample would run these anew, with whatever they change."""
_CUT_OFF = ("max_tokens", "model_context_window_exceeded")
_TEXT_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}
"""For each type of delta, the field of a block that it extends."""


class AnthropicMessages(Protocol):
    path = "/messages"

    def chat_request(self, body: Record) -> Record:
        messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        for message in dicts_in(body.get("messages")):
            # A user's blocks, with their tool results, are read as they are.
            messages.append(_chat_reply(message) if message.get("role") == "assistant" else message)
        choice = as_dict(body.get("tool_choice"))
        return {
            "messages": messages,
            "tools": [tool | {"parameters": tool.get("input_schema")} for tool in dicts_in(body.get("tools"))],
            "tool_choice": {"name": choice.get("name")} if choice.get("type") == "tool" else choice.get("type"),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "response_format": as_dict(body.get("output_config")).get("format") or body.get("output_format"),
        }

    def obstacle(self, body: Record) -> str | None:
        is_hosted = any(str(tool.get("type")).startswith(_HOSTED_TOOLS) for tool in dicts_in(body.get("tools")))
        return "hosted_tools" if is_hosted or body.get("mcp_servers") or body.get("container") else None

    def chat_choices(self, answer: Record) -> list[Record]:
        if not isinstance(answer.get("content"), list):
            return []
        message, stop_reason = _chat_reply(answer), answer.get("stop_reason")
        if stop_reason == "refusal":
            message["refusal"] = "refused"
        return [{"message": message, "finish_reason": "length" if stop_reason in _CUT_OFF else "stop"}]

    def fixed_answer(self, text: str, model: Any) -> Record:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }

    def events(self, answer: Record, body: Record) -> Iterator[Record]:
        ending = {name: value for name, value in answer.items() if name.startswith("stop_")}
        usage = {"input_tokens": 0, "output_tokens": 0} | as_dict(answer.get("usage"))
        begun = answer | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
        yield {"type": "message_start", "message": begun}
        for index, block in enumerate(dicts_in(answer["content"])):
            empty, deltas = _as_deltas(block)
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def assemble(self, events: list[Record]) -> Record:
        answer: Record = {}
        blocks: dict[int, Record] = {}
        for event in events:
            delta = as_dict(event.get("delta"))
            if event.get("type") == "message_start":
                answer = dict(event["message"])
            elif event.get("type") == "content_block_start":
                blocks[event["index"]] = dict(event["content_block"])
            elif event.get("type") == "message_delta":  # its counts are totals, not increments
                counts = {name: count for name, count in as_dict(event.get("usage")).items() if count is not None}
                answer |= delta | {"usage": as_dict(answer.get("usage")) | counts}
            elif field := (_TEXT_FIELDS | {"input_json_delta": "partial_json"}).get(str(delta.get("type"))):
                blocks[event["index"]][field] = blocks[event["index"]].get(field, "") + delta[field]
        for block in blocks.values():
            if arguments := block.pop("partial_json", None):
                block["input"] = arguments
        return answer | {"content": list(blocks.values())} if any(map(self.is_last, events)) else {}

    def has_output(self, event: Record) -> bool:
        return event.get("type") == "content_block_delta"

    def is_last(self, event: Record) -> bool:
        return event.get("type") == "message_stop"


def _chat_reply(message: Record) -> Record:
    """Keep what the user sees and what the client runs. Thinking and the server's own tools are left out."""
    content = message.get("content")
    if isinstance(content, str):
        return {"role": "assistant", "content": content}
    blocks = dicts_in(content)
    text = "".join(str(block.get("text") or "") for block in blocks if block.get("type") == "text")
    uses = [block for block in blocks if block.get("type") == "tool_use"]
    calls = [function_call(use.get("id"), use.get("name"), use.get("input")) for use in uses]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def _as_deltas(block: Record) -> tuple[Record, list[Record]]:
    """Split a block into its empty form and the deltas that fill it."""
    if "input" in block:
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    fields = {kind: field for kind, field in _TEXT_FIELDS.items() if field in block}
    deltas = [{"type": kind, field: block[field]} for kind, field in fields.items()]
    return block | dict.fromkeys(fields.values(), ""), deltas
