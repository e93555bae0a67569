"""OpenAI's `/v1/responses`."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from pair_agent.dialogue import Record
from pair_agent.logs.bodies import function_call
from pair_agent.logs.values import as_dict, dicts_in
from pair_agent.serve.protocols import Protocol

_HARMLESS_TOOLS = ("function", "custom", "file_search", "web_search")
"""The client runs the first two, and the others only read. Each sample would run any other hosted tool anew."""
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_STREAMED_FIELDS = {
    "output_text": ("text", "response.output_text"),
    "refusal": ("refusal", "response.refusal"),
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
"""For each type of part or item: the field that arrives piece by piece, and the stem of its events' names."""


class Responses(Protocol):
    path = "/responses"

    def chat_request(self, body: Record) -> Record:
        messages = _chat_messages(input_items(body))
        if isinstance(body.get("instructions"), str):
            messages.insert(0, {"role": "system", "content": body["instructions"]})
        # Tools, the tool choice and the format differ from the chat form only in not being wrapped.
        request = {name: body.get(name) for name in ("tools", "tool_choice", "parallel_tool_calls")}
        if str(as_dict(request["tool_choice"]).get("type")).endswith(("_search", "_preview")):
            request["tool_choice"] = None  # the server makes that call itself
        return request | {"messages": messages, "response_format": as_dict(body.get("text")).get("format")}

    def obstacle(self, body: Record) -> str | None:
        # Each sample would be appended to a conversation. A stored prompt has messages and tools that we cannot see.
        for field in ("background", "conversation", "prompt"):
            if body.get(field):
                return field
        if any(not str(tool.get("type")).startswith(_HARMLESS_TOOLS) for tool in dicts_in(body.get("tools"))):
            return "hosted_tools"
        items = input_items(body)
        if any(item.get("type") == "item_reference" or item.keys() == {"id"} for item in items):
            return "item_reference"
        return None

    def chat_choices(self, answer: Record) -> list[Record]:
        if not isinstance(answer.get("output"), list) or answer.get("status") in ("failed", "queued", "in_progress"):
            return []
        items = dicts_in(answer["output"])
        replies = [message for message in _chat_messages(items) if message["role"] == "assistant"]
        message = replies[-1] if replies else {"role": "assistant", "content": None}
        if any(part.get("type") == "refusal" for item in items for part in dicts_in(item.get("content"))):
            message["refusal"] = "refused"
        finish_reason = "stop"
        if answer.get("status") in ("incomplete", "cancelled"):
            is_filtered = as_dict(answer.get("incomplete_details")).get("reason") == "content_filter"
            finish_reason = "content_filter" if is_filtered else "length"
        return [{"message": message, "finish_reason": finish_reason}]

    def fixed_answer(self, text: str, model: Any) -> Record:
        part = {"type": "output_text", "text": text, "annotations": []}
        item = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "status": "completed"}
        return {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "completed",
            "output": [item | {"content": [part]}],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    def events(self, answer: Record, body: Record) -> Iterator[Record]:
        begun: Record = answer | {"status": "in_progress", "output": [], "usage": None}
        events: list[Record] = [{"type": f"response.{name}", "response": begun} for name in ("created", "in_progress")]
        for index, item in enumerate(dicts_in(answer["output"])):
            events += [event | {"output_index": index} for event in _item_events(item)]
        ending = "response.incomplete" if answer.get("status") == "incomplete" else "response.completed"
        events.append({"type": ending, "response": answer})
        return (event | {"sequence_number": number} for number, event in enumerate(events))

    def assemble(self, events: list[Record]) -> Record:
        answer = next((as_dict(event.get("response")) for event in reversed(events) if self.is_last(event)), {})
        items = [event.get("item") for event in events if event.get("type") == "response.output_item.done"]
        return answer | {"output": answer.get("output") or items} if answer else {}

    def has_output(self, event: Record) -> bool:
        return str(event.get("type")).endswith(".delta")

    def is_last(self, event: Record) -> bool:
        return event.get("type") in _LAST_EVENTS


def input_items(body: Record) -> list[Record]:
    given = body.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else dicts_in(given)


def _chat_messages(items: list[Record]) -> list[Record]:
    """Translate items. The text and the calls of one response become one message, as they are one action."""
    messages: list[Record] = []

    def reply() -> Record:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        kind, content = str(item.get("type") or "message"), item.get("content")
        if kind == "message" and item.get("role") == "assistant":
            reply()["content"] += content if isinstance(content, list) else [{"type": "text", "text": content}]
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": content})
        elif kind == "function_call":
            reply()["tool_calls"].append(function_call(item.get("call_id"), item.get("name"), item.get("arguments")))
        elif kind == "custom_tool_call":
            custom = {"name": item.get("name"), "input": item.get("input")}
            reply()["tool_calls"].append({"id": item.get("call_id"), "type": "custom", "custom": custom})
        elif kind.endswith("_call") and item.get("call_id"):  # a built-in tool that the client runs, such as a shell
            arguments = item.get("action") or item.get("operation")
            reply()["tool_calls"].append(function_call(item["call_id"], kind.removesuffix("_call"), arguments))
        elif kind.endswith("_call_output"):
            output = item.get("output")
            content = "[image]" if kind == "computer_call_output" else output
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
    return messages


def _item_events(item: Record) -> Iterator[Record]:
    owner = {"item_id": item.get("id")}
    is_message = item.get("type") == "message"
    yield {"type": "response.output_item.added", "item": item | {"content": []} if is_message else _emptied(item)}
    for index, part in enumerate(dicts_in(item.get("content")) if is_message else []):
        place = owner | {"content_index": index}
        yield {"type": "response.content_part.added", "part": _emptied(part)} | place
        yield from (event | place for event in _field_events(part))
        yield {"type": "response.content_part.done", "part": part} | place
    for index, part in enumerate(dicts_in(item.get("summary"))):
        place = owner | {"summary_index": index}
        yield {"type": "response.reasoning_summary_part.added", "part": part | {"text": ""}} | place
        yield {"type": "response.reasoning_summary_text.delta", "delta": part.get("text")} | place
        yield {"type": "response.reasoning_summary_text.done", "text": part.get("text")} | place
        yield {"type": "response.reasoning_summary_part.done", "part": part} | place
    yield from (event | owner for event in _field_events(item))
    yield {"type": "response.output_item.done", "item": item}


def _emptied(holder: Record) -> Record:
    """Return a part or an item as it is before its first delta."""
    if streamed := _STREAMED_FIELDS.get(str(holder.get("type"))):
        return holder | {streamed[0]: ""}
    return holder | {"summary": []} if "summary" in holder else holder


def _field_events(holder: Record) -> Iterator[Record]:
    if streamed := _STREAMED_FIELDS.get(str(holder.get("type"))):
        field, stem = streamed
        extra = {"logprobs": holder.get("logprobs") or []} if field == "text" else {}
        name = {"name": holder["name"]} if "name" in holder else {}
        yield {"type": f"{stem}.delta", "delta": holder.get(field)} | extra
        yield {"type": f"{stem}.done", field: holder.get(field)} | extra | name
