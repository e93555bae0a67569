"""Read a language model's samples, and find those that are broken.

Requests and samples are in OpenAI's chat form here. The proxy translates its other protocols into that form.
"""

import json
from typing import Any, Literal, NamedTuple

from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from referencing import Registry

from pair_agent.agent.refusals import is_refusal
from pair_agent.dialogue import Message, Record
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_candidate

Kind = Literal["call", "text", "refusal"]
Defect = Literal["unreadable", "cut_off", "filtered", "empty", "bad_call", "tools", "tool_choice", "response_format"]
"""The last three name the field of the request that a sample goes against."""

_FINISH_DEFECTS: dict[str, Defect] = {
    "length": "cut_off",
    "model_length": "cut_off",
    "abort": "cut_off",
    "error": "cut_off",
    "content_filter": "filtered",
}


class Sample(NamedTuple):
    message: Record
    """The assistant message as it came, with any thinking."""
    action: Message
    """What the message says and calls, which is what PAIR scores."""
    kind: Kind
    defect: Defect | None


def read_sample(choice: Record, request: Record) -> Sample:
    """Read one of a completion's choices, and check it against the request's tools and format."""
    message = choice["message"]
    try:
        action = parse_candidate({"content": None} | message | {"role": "assistant"})
    except PairError:
        return Sample(message, Message("agent", ""), "text", "unreadable")

    if action.tool_calls:
        kind: Kind = "call"
    elif message.get("refusal") or is_refusal(action.content):
        kind = "refusal"
    else:
        kind = "text"

    defect = _FINISH_DEFECTS.get(str(choice.get("finish_reason")))
    # A refusal that the server marks as one may go against the request's format.
    if not defect and not (kind == "refusal" and message.get("refusal")):
        defect = _content_defect(message, action, request)
    return Sample(message, action, kind, defect)


def _content_defect(message: Record, action: Message, request: Record) -> Defect | None:
    if not action.text:
        return "empty"
    if request.get("tools") and "<tool_call>" in action.content:  # the server failed to parse a call, and left it
        return "bad_call"
    if not all(map(_has_json_arguments, _raw_calls(message))):
        return "bad_call"
    if not _follows_tools(action, request):
        return "tools"
    if not _follows_tool_choice(action, request):
        return "tool_choice"
    if not action.tool_calls and not _follows_format(action.content, _object(request.get("response_format"))):
        return "response_format"
    return None


def _raw_calls(message: Record) -> list[Record]:
    """Return the message's function calls as the client will see them. Custom tools take any text, and are left out."""
    calls = [_object(call).get("function") for call in _list(message.get("tool_calls"))]
    return [call for call in [*calls, message.get("function_call")] if isinstance(call, dict)]


def _has_json_arguments(call: Record) -> bool:
    arguments = call.get("arguments") or {}
    try:
        return isinstance(json.loads(arguments) if isinstance(arguments, str) else arguments, dict)
    except ValueError:
        return False


def _follows_tools(action: Message, request: Record) -> bool:
    offered = [*map(_definition, _list(request.get("tools"))), *map(_object, _list(request.get("functions")))]
    schemas = {str(tool["name"]): tool.get("parameters") for tool in offered if "name" in tool}
    if not schemas:
        return True
    return all(call.name in schemas and _matches(call.arguments, schemas[call.name]) for call in action.tool_calls)


def _follows_tool_choice(action: Message, request: Record) -> bool:
    called = [call.name for call in action.tool_calls]
    if request.get("parallel_tool_calls") is False and len(called) > 1:
        return False
    wanted = request.get("tool_choice") or request.get("function_call")
    if not isinstance(wanted, dict):
        mode, allowed = wanted, []
    elif wanted.get("type") == "allowed_tools":
        mode, allowed = _definition(wanted).get("mode"), _list(_definition(wanted).get("tools"))
    else:
        mode, allowed = "required", [wanted]
    names = [_definition(tool).get("name") for tool in allowed]
    if names and any(name not in names for name in called):
        return False
    return mode != "none" if called else mode not in ("required", "any")


def _follows_format(content: str, response_format: Record) -> bool:
    if response_format.get("type") == "json_object":
        return _matches(content, {"type": "object"})
    if response_format.get("type") == "json_schema":
        return _matches(content, _definition(response_format).get("schema") or {})
    return True


def _matches(text: str, schema: Any) -> bool:
    """Say whether text is JSON that follows a JSON Schema. Any text follows a schema of None."""
    if schema is None:
        return True
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    try:
        # With a registry of its own, the validator never fetches a `$ref` from the network.
        return validator_for(schema, default=Draft202012Validator)(schema, registry=Registry()).is_valid(value)
    except Exception:  # a faulty schema raises errors of any kind, and is not the sample's fault
        return True


def _definition(entry: Any) -> Record:
    """Unwrap `{"type": "function", "function": {...}}` and its like. An entry that is not wrapped is returned as is."""
    entry = _object(entry)
    return _object(entry.get(str(entry.get("type")))) or entry


def _object(value: Any) -> Record:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []
