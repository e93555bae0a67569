"""The messages inside a logged request or response, however an API or a tracing tool wrapped them."""

from collections.abc import Iterable
from typing import Any

from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.content import is_item, plain
from pair_agent.logs.names import at
from pair_agent.logs.values import as_dict, check_nesting, dicts_in, is_blank, listed, parse_cell, scalar, to_json

Reply = list[Any]
"""The raw messages of one answer to a request."""

_REQUEST_WRAPPERS = ("input_body_json", "body", "kwargs", "args", "request", "input")
_PROMPTS = ("prompt", "prompts", "input_text")
"""A prompt of the older completion APIs, which may be a whole transcript."""
_QUESTIONS = ("input", "contents", "messages", "question", "query", "user_input", "user_message", "message", "text")
_RESPONSE_WRAPPERS = ("output_body_json", "body", "output", "outputs", "message", "messages", "response")
_ALTERNATIVES = ("choices", "candidates", "generations", "results")
_COMPLETIONS = ("completion", "output_text", "generation")
_ANSWERS = ("answer", "response", "reply", "result", "output", "text", "content")
_OF_AN_API = ("usage", "usage_metadata", "finish_reason", "stop_reason", "output_content_type", "prompt_feedback")
_MESSAGE_TYPES = ("constructor", "human", "ai", "system", "tool", "aimessagechunk")
_PART_TYPES = ("text", "output_text", "tool_use", "thinking")
_STREAM_EVENTS = ("message_start", "content_block_start", "content_block_delta")
_DEEPEST = 8


def filled(holder: Any, usual: tuple[str, ...]) -> Any:
    """Return the value of the first of these fields that is not empty, or None."""
    for key in names.find(holder, usual) if isinstance(holder, dict) else ():
        if not is_empty(holder[key]):
            return holder[key]
    return None


def is_empty(value: Any) -> bool:
    if isinstance(value, list | dict):
        return not value
    return is_blank(value) or (isinstance(value, str) and value in ("{}", "[]", "null"))


def find_request(value: Any, depth: int = 0) -> Record | None:
    """Return a request's body with its history under `messages`, or None if it holds none.

    `messages` is a list or, where the API takes one prompt, its text.
    """
    value = parse_cell(plain(value))
    if _is_message(value):
        return {"messages": [value]}
    if _is_history(value):
        return {"messages": value}
    if isinstance(value, list) and len(value) == 1 and depth:
        value = value[0]
    if not isinstance(value, dict) or depth > _DEEPEST:
        return None
    for key in names.find(value, (*names.MESSAGES, "input", "prompt")):
        history = parse_cell(value[key])
        if _is_history(history) or _is_message(history):
            return value | {"messages": history if isinstance(history, list) else [history]}
    for key in names.find(value, _REQUEST_WRAPPERS):
        if body := find_request(value[key], depth + 1):
            return body
    prompt = filled(value, _PROMPTS)
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    if isinstance(prompt, str):
        return value | {"messages": prompt}
    question = filled(value, _QUESTIONS)
    if question is None and any(value[key] == [] for key in names.find(value, (*names.MESSAGES, "input"))):
        return value | {"messages": []}  # the agent speaks first
    return value | {"messages": [{"role": "user", "content": question}]} if isinstance(question, str) else None


def find_replies(value: Any, of_a_model: bool = True) -> list[Reply]:
    """Return each answer in a response: none if the call failed, and several if it asked for them.

    JSON in no API's shape is what a model wrote. From the application around it, a field such as `answer` is the text.
    """
    parsed = parse_cell(plain(value))
    check_nesting(parsed)
    replies = api_replies(parsed)
    if replies is not None:
        return replies
    if is_empty(parsed) or (isinstance(value, dict) and filled(value, ("error",))):
        return []
    if isinstance(parsed, dict) and names.find(parsed, _OF_AN_API):
        raise PairError(f"found no reply among the response's fields {listed(parsed)}. Name it with --response-field")
    if not of_a_model and isinstance(answer := filled(parsed, _ANSWERS), str):
        value = answer
    return [_said(to_json(value) if isinstance(value, dict | list) else scalar(value))]


def api_replies(value: Any, depth: int = 0) -> list[Reply] | None:
    """Return the answers in a response of a known shape, or None for any other value."""
    value = parse_cell(plain(value))
    if isinstance(value, list) and value:
        return _listed_replies([plain(item) for item in value])
    if not isinstance(value, dict) or depth > _DEEPEST:
        return None
    if _is_message(value):
        return [[value]]
    choices = filled(value, _ALTERNATIVES)
    if isinstance(choices, list) and (replies := _chosen(choices)) is not None:
        return replies
    for key in names.find(value, _RESPONSE_WRAPPERS):
        if (replies := api_replies(value[key], depth + 1)) is not None:
            return replies
    if names.find(value, names.TOOL_CALLS) or ("content" in value and names.find(value, _OF_AN_API)):
        return [[{"role": "assistant", "content": None} | value]]
    text = filled(value, _COMPLETIONS) or (filled(value, ("output", "outputs")) if len(value) == 1 else None)
    return [_said(text)] if isinstance(text, str) else None


def _listed_replies(items: list[Any]) -> list[Reply] | None:
    if not all(isinstance(item, dict) for item in items):
        return None
    if any(map(_is_stream_event, items)):
        return [_assembled(items)]
    if any(item.get("type") in _PART_TYPES for item in items) and not any("role" in item for item in items):
        return [_said(items)]
    if len(items) > 1 and all(item.get("finish_reason") and item.get("role") == "assistant" for item in items):
        return [[item] for item in items]
    if _is_message(items[0]) and not any("index" in item and "message" in item for item in items):
        return [items]
    return _chosen(items) if _is_message(items[0].get("message")) else None


def _chosen(choices: list[Any]) -> list[Reply] | None:
    """Read a response's alternatives. One that was filtered out has no message."""
    choices = choices[0] if isinstance(choices[0], list) else choices  # LangChain's batch of one
    replies = []
    for choice in map(plain, choices):
        message = filled(choice, ("message", "content"))
        text = filled(choice, ("text", "output_text"))
        is_choice = filled(choice, ("finish_reason", "completion_reason", "index", "type")) is not None
        if isinstance(message, dict):
            replies.append([message if _is_message(message) else {"content": None} | message | {"role": "assistant"}])
        elif isinstance(text, str) and is_choice:
            replies.append(_said(text))
        elif not filled(choice, ("finish_reason",)):
            return None
    return replies


def _is_stream_event(event: Record) -> bool:
    if event.get("type") in (*_STREAM_EVENTS, "response.completed"):
        return True
    return bool(names.find(event, (*_STREAM_EVENTS, *_COMPLETIONS, "choices", "candidates")))


def assemble_chat(events: list[Record]) -> Record | None:
    """Put the first choice of a stream of OpenAI's chat completions together. Return None if it has none."""
    choices = [choice for event in events for choice in dicts_in(event.get("choices")) if not choice.get("index")]
    deltas = [as_dict(choice.get("delta") or choice.get("message")) for choice in choices]
    calls: list[Record] = []
    for piece in (piece for delta in deltas for piece in dicts_in(delta.get("tool_calls"))):
        # Some servers give all calls one index, or none, and tell them apart by id.
        call = next((call for call in reversed(calls) if call["index"] == piece.get("index")), None)
        if call is None or (piece.get("id") and piece["id"] != call["id"]):
            calls.append(call := function_call(piece.get("id"), "", "") | {"index": piece.get("index")})
        function, more = call["function"], as_dict(piece.get("function") or piece.get("custom"))
        function["name"] = function["name"] or more.get("name") or ""
        function["arguments"] += _joined([more.get("arguments") or more.get("input")])
    # Mistral sends thinking, and some text, as lists of parts.
    parts = [part for delta in deltas for part in dicts_in(delta.get("content")) or [{"text": delta.get("content")}]]
    text, refusal = _joined(part.get("text") for part in parts), _joined(delta.get("refusal") for delta in deltas)
    message = {"role": "assistant", "content": text, "refusal": refusal or None, "tool_calls": calls}
    reason = next((choice["finish_reason"] for choice in reversed(choices) if choice.get("finish_reason")), None)
    return {"message": message, "finish_reason": reason} if choices else None


def function_call(call_id: Any, name: Any, arguments: Any) -> Record:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _assembled(events: list[Record]) -> Reply:
    """Put a streamed reply together from the events of OpenAI, Anthropic, Bedrock or Gemini."""
    if choice := assemble_chat(events):
        return [choice["message"]]
    texts: list[Any] = []
    calls: dict[str, Record] = {}
    for event in events:
        if event.get("type") == "response.completed" and isinstance(items := at(event, "response.output"), list):
            return items
        event = filled(event, _STREAM_EVENTS) or event
        texts += [at(event, path) for path in (*_COMPLETIONS, "delta.text")]
        block = str(at(event, "content_block_index") or at(event, "index") or 0)
        if name := at(event, "start.tool_use.name") or at(event, "content_block.name"):
            calls[block] = {"name": name, "arguments": ""}
        if block in calls:
            calls[block]["arguments"] += _joined([at(event, "delta.partial_json"), at(event, "delta.tool_use.input")])
        for part in dicts_in(at(event, "candidates.0.content.parts")):
            texts.append(None if at(part, "thought") else at(part, "text"))
            if whole := at(part, "function_call"):
                calls[f"whole {len(calls)}"] = whole
    return [{"role": "assistant", "content": _joined(texts), "tool_calls": list(calls.values())}]


def _joined(pieces: Iterable[Any]) -> str:
    return "".join(piece for piece in pieces if isinstance(piece, str))


def _is_history(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    first = plain(value[0])
    if isinstance(first, list | tuple) and first:  # a batch of one history, or pairs such as a role and a text
        return _is_message(first[0]) or (len(first) == 2 and all(isinstance(side, str) for side in first))
    return _is_message(first)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if "message.role" in value or tuple(value) == ("parts",):
        return True
    has_content = bool(names.find(value, (*names.TEXT, *names.TOOL_CALLS, "contents", "kwargs", "data")))
    kind = value.get("type")
    if has_content and (names.find(value, names.ROLE) or (isinstance(kind, str) and kind.lower() in _MESSAGE_TYPES)):
        return True
    return is_item(value) and bool(names.find(value, ("call_id", "id", "arguments", "summary", "output")))


def _said(content: Any) -> Reply:
    return [{"role": "assistant", "content": content}]
