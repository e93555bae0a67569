"""What a message holds: text, typed parts, tool calls and tool results, as each vendor writes them."""

from typing import Any, NamedTuple

from pair_agent.dialogue import ToolCall
from pair_agent.errors import PairError
from pair_agent.logs import limits
from pair_agent.logs.values import blank, clean, from_json, missing, scalar, shown, to_json, unpacked

THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
"""Never seen by the user, and not part of a reply."""
CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "tool-call", "function_call")
RESULTS = ("tool_result", "tool-result", "mcp_tool_result", "web_search_tool_result", "function_call_output")
_TEXTS = ("text", "input_text", "output_text", "refusal")
_MEDIA = ("image", "audio", "video", "document", "file")


class Content(NamedTuple):
    text: str
    calls: tuple[ToolCall, ...] = ()
    results: tuple[str, ...] = ()


def plain(value: Any) -> Any:
    """An SDK's pydantic object as a dict."""
    return value.model_dump() if hasattr(value, "model_dump") and not isinstance(value, type) else value


def read_content(value: Any, padded: bool) -> Content:
    """Read a string, null, or a list of parts. Media become a word such as `[image]`."""
    value = plain(value)
    if not isinstance(value, list | tuple | dict):
        return Content(clean(scalar(value)))
    limits.check_nesting(value)
    texts: list[str] = []
    calls: list[ToolCall] = []
    results: list[str] = []
    for part in map(plain, [value] if isinstance(value, dict) else value):
        kind = _kind(part)
        if kind in CALLS:
            calls.append(_read_call(part, padded))
        elif kind in RESULTS:
            results.append(read_result(_first(part, "content", "tool_result", "output", "result"), padded))
        elif kind not in THOUGHTS:
            texts.append(_part_text(part, kind))
    return Content(clean("\n".join(filter(None, texts))), tuple(calls), tuple(results))


def read_result(value: Any, padded: bool) -> str:
    """A tool's output as text. Unlike a reply, it may be any JSON."""
    if not isinstance(value, list | tuple | dict):
        return clean(scalar(value))
    if isinstance(value, list) and value and all(isinstance(part, dict) and _is_part(part) for part in value):
        content = read_content(value, padded)
        return clean("\n".join([*content.results, content.text]))
    return clean(to_json(_without_nulls(value) if padded else value))


def read_calls(value: Any, padded: bool) -> tuple[ToolCall, ...]:
    """Read `tool_calls`, a legacy `function_call`, or the JSON text of either."""
    value = unpacked(plain(value))
    if missing(value):
        return ()
    return tuple(_read_call(call, padded) for call in (value if isinstance(value, list | tuple) else [value]))


def _read_call(call: Any, padded: bool) -> ToolCall:
    call = plain(call)
    for wrapper in ("tool_call", "function", "custom"):
        if isinstance(call, dict) and isinstance(call.get(wrapper), dict):
            call = call[wrapper]
    name = _first(call, "name", "toolName") if isinstance(call, dict) else None
    if not isinstance(name, str) or blank(name):
        raise PairError(f"a tool call needs a name and arguments, but is {shown(call)}")
    arguments = _first(call, "arguments", "input", "args", "parameters")
    if blank(arguments):
        arguments = {}
    elif isinstance(arguments, str):
        text = clean(arguments)
        try:
            arguments = from_json(text)
        except ValueError:
            return ToolCall(clean(name), text)
    elif padded:
        arguments = _without_nulls(arguments)
    return ToolCall(clean(name), clean(to_json(arguments)))


def _kind(part: Any) -> str:
    if not isinstance(part, dict):
        return "text"
    kind = part.get("type")
    return kind if isinstance(kind, str) else "text" if part.get("text") is not None else ""


def _is_part(part: dict[str, Any]) -> bool:
    kind = part.get("type")
    return kind in (*RESULTS, "image", "image_url") or (kind in _TEXTS and isinstance(part.get("text"), str))


def _part_text(part: Any, kind: str) -> str:
    if not isinstance(part, dict):
        return scalar(part)
    text = _first(part, "text", "refusal", "value", "content")
    if kind in _TEXTS:
        return scalar(text.get("value") if isinstance(text, dict) else text)
    if not kind:
        raise PairError(f"cannot find the text in {shown(part)}. Name its field with --text-field, as in content.body")
    if medium := next((medium for medium in _MEDIA if medium in kind), None):
        return f"[{medium}]"
    return text if isinstance(text, str) else f"[{kind}]"


def _first(holder: dict[str, Any], *keys: str) -> Any:
    return next((holder[key] for key in keys if holder.get(key) is not None), None)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
