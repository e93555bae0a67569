"""What a message holds: text, thinking, tool calls, and tool results with their errors."""

import re
from typing import Any, NamedTuple

import orjson

from pair_agent.dialogue import ToolCall
from pair_agent.errors import PairError
from pair_agent.logs.records import Record
from pair_agent.logs.values import (
    check_nesting,
    clean,
    from_json,
    is_blank,
    missing,
    parse_cell,
    scalar,
    shown,
    to_json,
)

THOUGHTS = (
    "thinking",
    "redacted_thinking",
    "reasoning",
    "reasoning_text",
    "reasoning_content",
    "summary_text",
    "thought",
)
"""Never seen by the user, and not part of a reply."""
CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "tool-call", "function_call")
RESULTS = ("tool_result", "tool-result", "mcp_tool_result", "web_search_tool_result", "function_call_output")
_TEXTS = ("text", "input_text", "output_text", "refusal")
_MEDIA = ("image", "audio", "video", "document", "file")


_THINKING_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning|scratchpad)"
_THINKING_END = re.compile(
    rf"</{_THINKING_TAG}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|END_THINKING\|>|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)
_THINKING_MARK = re.compile(
    rf"(?P<start><{_THINKING_TAG}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|START_THINKING\|>"
    rf"|<\|channel\|>analysis<\|message\|>)|(?P<end>{_THINKING_END.pattern})",
    re.IGNORECASE,
)
_CODE_OR_THINKING = re.compile(rf"```(?s:.*?)```|`[^`\n]*`|{_THINKING_MARK.pattern}", re.IGNORECASE)


class Result(NamedTuple):
    text: str
    is_error: bool | None
    """None where the format has no mark."""
    call_id: str


class Content(NamedTuple):
    text: str
    calls: tuple[ToolCall, ...] = ()
    results: tuple[Result, ...] = ()
    call_ids: tuple[str, ...] = ()


def without_thinking(text: str) -> str:
    """Remove inline thinking from a reply. Tags that are quoted as code stay.

    A closing tag alone ends thinking that the prompt opened. An opening tag that starts a line and is never closed
    is thinking that was cut off.
    """
    if not (("<" in text or "[" in text or "◁" in text) and _THINKING_MARK.search(text)):
        return text
    kept: list[str] = []
    kept_until = position = 0
    can_close = True
    while mark := _CODE_OR_THINKING.search(text, position):
        position = mark.end()
        if mark["end"]:
            kept, kept_until = [], position
        elif mark["start"]:
            end = _THINKING_END.search(text, position) if can_close else None
            can_close = end is not None
            if end:
                kept.append(text[kept_until : mark.start()])
                kept_until = position = end.end()
            elif not text[max(kept_until, mark.start() - 20) : mark.start()].rpartition("\n")[2].strip():
                return "".join([*kept, text[kept_until : mark.start()]]).strip()
    return "".join([*kept, text[kept_until:]]).strip()


def call_id(holder: Any) -> str:
    """Return the id by which a call and its result name each other, or "" if there is none."""
    holder = plain(holder)
    keys = ("tool_call_id", "call_id", "tool_use_id", "toolCallId", "id")
    return str(_first(holder, *keys) or "") if isinstance(holder, dict) else ""


def call_ids(value: Any) -> tuple[str, ...]:
    """Return the ids of the calls that `read_calls` reads from this value."""
    value = parse_cell(plain(value))
    return () if missing(value) else tuple(map(call_id, value if isinstance(value, list | tuple) else [value]))


def plain(value: Any) -> Any:
    """Return an SDK's pydantic object as a dict."""
    return value.model_dump() if hasattr(value, "model_dump") and not isinstance(value, type) else value


def read_content(value: Any, padded: bool) -> Content:
    """Read a string, null, or a list of parts. Media become a word such as `[image]`."""
    value = plain(value)
    if not isinstance(value, list | tuple | dict):
        return Content(clean(scalar(value)))
    check_nesting(value)
    texts: list[str] = []
    calls: list[ToolCall] = []
    results: list[Result] = []
    ids: list[str] = []
    for part in map(plain, [value] if isinstance(value, dict) else value):
        kind = _kind(part)
        if kind in CALLS:
            calls.append(_read_call(part, padded))
            ids.append(call_id(part))
        elif kind in RESULTS:
            text = read_result(_first(part, "content", "tool_result", "output", "result"), padded)
            results.append(Result(text, error_mark(part), call_id(part)))
        elif kind not in THOUGHTS:
            texts.append(_part_text(part, kind))
    return Content(clean("\n".join(filter(None, texts))), tuple(calls), tuple(results), tuple(ids))


def read_result(value: Any, padded: bool) -> str:
    """Return a tool's output as text. Unlike a reply, it may be any JSON."""
    if not isinstance(value, list | tuple | dict):
        return clean(scalar(value))
    if isinstance(value, list) and value and all(isinstance(part, dict) and is_part(part) for part in value):
        content = read_content(value, padded)
        return clean("\n".join([*(result.text for result in content.results), content.text]))
    return clean(to_json(_without_nulls(value) if padded else value))


def read_calls(value: Any, padded: bool) -> tuple[ToolCall, ...]:
    """Read `tool_calls`, a legacy `function_call`, or the JSON text of either."""
    value = parse_cell(plain(value))
    if missing(value):
        return ()
    return tuple(_read_call(call, padded) for call in (value if isinstance(value, list | tuple) else [value]))


def _read_call(call: Any, padded: bool) -> ToolCall:
    call = plain(call)
    for wrapper in ("tool_call", "function", "custom"):
        if isinstance(call, dict) and isinstance(call.get(wrapper), dict):
            call = call[wrapper]
    name = _first(call, "name", "toolName") if isinstance(call, dict) else None
    if not isinstance(name, str) or is_blank(name):
        raise PairError(f"a tool call needs a name and arguments, but is {shown(call)}")
    arguments = _first(call, "arguments", "input", "args", "parameters")
    if is_blank(arguments):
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
    if part.get("thought") is True or part.get("reasoningContent") is not None:
        return "thinking"
    kind = part.get("type")
    return kind if isinstance(kind, str) else "text" if part.get("text") is not None else ""


def is_part(part: dict[str, Any]) -> bool:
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


_FLAGS = ("is_error", "isError")
_FAILED = ("error", "failed", "failure", "output-error", "output-denied")
_NO_ERROR = ("", "none", "null", "false", "no", "0", "ok", "success", "no error", "no errors", "n/a")
_ERROR_FIELDS = frozenset(["status", "message", "reason", "detail", "details", "code"])
_ERROR_START = re.compile(
    r"""[\s\[(<*#"'❌⚠️]{0,6}(?:
        (?:(?:tool|api|http|server|internal|fatal|validation|execution|unexpected|sql)[ _]){0,2}(?:error|exception)
            (?:\ code)?(?:\ ?\(?[A-Z]{0,4}\d+\)?(?:\ \(\w+\))?)?\**\ ?(?:[:：\]>!]|-\ |\.?\s*\Z)
            (?!\**\s*(?:none|null|false|0)[\s.]*(?:\n|\Z))
      | error\ (?:while|when|during|in\ (?:tool|call)|occurred|(?!handling|logging|reporting|tracking)\w+ing\b)
      | (?-i:(?:\w+\.){0,5}[A-Z]\w{1,60}(?:Error|Exception))(?:[:(]|\Z)
      | tool_use_error>
      | (?:an?\ )?(?:unexpected\ |internal\ )?(?:error|exception)\ (?:has\ )?occurred
      | (?:failed|unable)\ to\ \w | (?:failed|failure|fatal)\ ?[:!]
      | (?:tool|tool\ call|tool\ execution|command|request)\ (?:failed|timed\ out)\b
      | permission\ denied
      | (?:HTTP(?:/[\d.]+)?\ )[45]\d\d\b
      | [45]\d\d\ (?:client\ error|server\ error|bad\ |unauthori[sz]ed|forbidden|not\ found|too\ many|internal\ server
            |service\ unavailable)
      | (?:错误|エラー|오류|fehler|erreur|erro|errore|ошибка)\ ?[:：]
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):", re.MULTILINE)
_JSON_HINT = re.compile(
    r'"(?:errors?|error_message|errorMessage|is_error|isError|success|ok|status_?[cC]ode)"'
    r'|"status": ?"?(?:[eEfF45])'
)


def error_mark(result: Record) -> bool | None:
    """Return what a result's message or part says of itself, or None if it says nothing."""
    for key in _FLAGS:
        if result.get(key) not in (None, ""):
            return _is_set(result[key])
    status = str(result.get("status") or result.get("state")).lower()
    if status in _FAILED or _is_set(result.get("error")):
        return True
    # LangChain, whose results have the type "tool", writes "success" unless it is told otherwise.
    if status == "success" and result.get("type") != "tool":
        return False
    return None


def reads_as_error(text: str, pattern: str | None = None) -> bool:
    """Judge a result that has no mark. A `pattern` takes the place of the usual texts, and "none" matches nothing."""
    if pattern == "none":
        return False
    if text.startswith("{") and _JSON_HINT.search(text) and _is_error_object(text):
        return True
    if pattern:
        return re.search(pattern, text) is not None
    if _ERROR_START.match(text):
        return True
    return "Traceback" in text and _TRACEBACK.search(text) is not None


def _is_error_object(text: str) -> bool:
    """Only the top level counts: a failed payment inside an order is data, and the look-up worked."""
    try:
        result = orjson.loads(text)
    except ValueError:
        return False
    for key in _FLAGS:
        if isinstance(result.get(key), bool):
            return bool(result[key])
    for key in ("success", "ok"):
        if isinstance(result.get(key), bool):
            return not result[key]
    if any(_is_set(result.get(key)) for key in ("error", "error_message", "errorMessage")):
        return True
    if isinstance(result.get("errors"), list) and result["errors"] and not result.get("data"):
        return True
    status = str(result.get("status_code") or result.get("statusCode") or result.get("status")).lower()
    if status == "error" or re.fullmatch(r"[45]\d\d", status):
        return True
    # Beside other fields, "failed" is the state of the thing that was looked up.
    return status in _FAILED and result.keys() <= _ERROR_FIELDS


def _is_set(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() not in _NO_ERROR
    if isinstance(value, float):  # a measurement such as 0.03 is no flag
        return value == 1
    return bool(value)
