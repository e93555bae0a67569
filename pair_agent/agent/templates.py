"""Translate OpenAI's messages into a local model's prompt, and the tokens that it samples back into a message."""

import json
import re
import uuid
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.logs.content import read_calls
from pair_agent.logs.messages import parse_messages
from pair_agent.logs.writing import to_openai

AnyMessage = TypeVar("AnyMessage")

_CALL = re.compile(r"<tool_call>\s*(\{.*?\})\s*</tool_call>", re.DOTALL)
"""This is how Qwen, Hermes and SmolLM write a call."""


def defuser(tokenizer: Any) -> Callable[[str], str]:
    """A zero-width space keeps text that spells a control token from becoming one."""
    controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    pattern = re.compile("|".join(map(re.escape, controls)) or "(?!)")
    return partial(pattern.sub, lambda match: f"{match[0][0]}\u200b{match[0][1:]}")


def encode_within(
    messages: Sequence[AnyMessage],
    roles: Sequence[str],
    encode: Callable[[Sequence[AnyMessage]], list[int]],
    budget: int,
) -> list[int]:
    """Encode as much of a conversation as fits a budget of tokens. The oldest exchanges go, but no system prompt.

    If not even the newest exchange fits, the tokens of the whole conversation are returned.
    """
    ids = encode(messages)
    if len(ids) <= budget:
        return ids
    system = messages[:1] if roles and roles[0] == "system" else []
    starts = [index for index, role in enumerate(roles) if role == "user"]
    first = bisect_left(starts, True, key=lambda start: len(encode([*system, *messages[start:]])) <= budget)
    return encode([*system, *messages[starts[first] :]]) if first < len(starts) else ids


def for_template(message: Record, defused: Callable[[str], str] = str) -> Record:
    """Templates want content as one string, and a call's arguments as an object."""
    read = parse_messages([message])
    if len(read) != 1:
        raise PairError("A local model takes messages in OpenAI's form, with tool results as messages of their own.")
    result = message | {"role": to_openai(read[0])["role"], "content": defused(read[0].content)}
    calls = []
    for given, call in zip(message.get("tool_calls") or (), read[0].tool_calls, strict=False):
        function: Record = call._asdict()
        with suppress(ValueError):
            function["arguments"] = json.loads(call.arguments)
        calls.append({"id": given.get("id"), "type": "function", "function": function})
    result.pop("tool_calls", None)
    return result | {"tool_calls": calls} if calls else result


def read_reply(tokenizer: Any, prompt: list[int], reply: list[int], tools: list[Record] | None) -> Record:
    """Decode an assistant message. A malformed call stays as text: it is still what the model said."""
    content, calls = tokenizer.decode(reply, skip_special_tokens=True).rpartition("</think>")[2], None
    with suppress(ValueError, PairError):
        if getattr(tokenizer, "response_template", None):
            parsed = tokenizer.parse_response(reply, prefix=prompt, tools=tools)
            content, calls = parsed.get("content") or "", read_calls(parsed.get("tool_calls"), padded=False)
        elif tools:
            written = [json.loads(call) for call in _CALL.findall(content)]
            content, calls = _CALL.sub("", content), read_calls(written, padded=False)
    if not calls:
        return {"role": "assistant", "content": content.strip()}
    named = [{"id": uuid.uuid4().hex[:9], "type": "function", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": content.strip() or None, "tool_calls": named}
