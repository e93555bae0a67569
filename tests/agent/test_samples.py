import pytest

from pair_agent.agent.samples import read_sample
from tests.agent.conftest import call

SCHEMA = {"type": "object", "properties": {"to": {"$ref": "#/$defs/city"}}, "required": ["to"]}
SCHEMA["$defs"] = {"city": {"enum": ["Oslo", "Rome"]}}
FIND, BOOK = ({"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("find", "book"))
TOOLS, OSLO, TEXT = {"tools": [FIND, BOOK]}, call('{"to": "Oslo"}'), {"content": "Hello."}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}}
CUSTOM = {"tool_calls": [{"type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}]}


def only(tool, mode):
    return TOOLS | {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool]}}}


@pytest.mark.parametrize(
    ("message", "asked", "defect"),
    [
        (TEXT, TOOLS, None),
        (OSLO, TOOLS, None),
        (call(""), {}, None),
        (CUSTOM, {"tools": [{"type": "custom", "custom": {"name": "sql"}}]}, None),
        ({"content": None}, {}, "empty"),
        ({"content": " \n"}, {}, "empty"),
        ({"content": "<think>They fly to"}, {}, "empty"),
        ({"content": None, "reasoning_content": "Hm."}, {}, "empty"),
        ({"content": [{"type": "thinking", "thinking": "Hm."}]}, {}, "empty"),
        ({"tool_calls": [{"function": {"arguments": "{}"}}]}, {}, "unreadable"),
        (call('{"to": "Osl'), {}, "bad_call"),
        (call('{"to": "Os\nlo"}'), {}, "bad_call"),
        (call('"Oslo"'), {}, "bad_call"),
        ({"content": '<tool_call>{"name": }</tool_call>'}, TOOLS, "bad_call"),
        (call("{}"), TOOLS, "tools"),
        (call('{"to": "Mars"}'), TOOLS, "tools"),
        (OSLO, {"tools": [BOOK]}, "tools"),
        (OSLO, {"functions": [BOOK["function"]]}, "tools"),
        (OSLO, {"tools": [{"name": "find", "parameters": {"type": 7}}]}, None),
        (TEXT, TOOLS | {"tool_choice": "required"}, "tool_choice"),
        (OSLO, TOOLS | {"tool_choice": "none"}, "tool_choice"),
        (OSLO, TOOLS | {"tool_choice": BOOK}, "tool_choice"),
        (OSLO, TOOLS | {"tool_choice": FIND}, None),
        (OSLO, only(BOOK, "auto"), "tool_choice"),
        (TEXT, only(BOOK, "auto"), None),
        (TEXT, only(BOOK, "required"), "tool_choice"),
        ({"tool_calls": OSLO["tool_calls"] * 2}, {"parallel_tool_calls": False}, "tool_choice"),
        (TEXT, {"response_format": {"type": "json_object"}}, "response_format"),
        ({"content": '{"to": "Mars"}'}, FORMAT, "response_format"),
        ({"content": '<think>Hm.</think>{"to": "Rome"}'}, FORMAT, None),
        (OSLO, FORMAT, None),
        ({"content": None, "refusal": "No."}, FORMAT, None),
    ],
)
def test_a_sample_is_checked_against_its_request(message, asked, defect):
    assert read_sample({"message": message, "finish_reason": "stop"}, asked).defect == defect


@pytest.mark.parametrize(("reason", "defect"), [("length", "cut_off"), ("content_filter", "filtered"), (None, None)])
def test_a_sample_that_did_not_end_by_itself_is_broken(reason, defect):
    assert read_sample({"message": OSLO, "finish_reason": reason}, {}).defect == defect


def test_a_schema_cannot_make_us_fetch_anything(upstream):
    tools = [{"name": "find", "parameters": {"$ref": f"{upstream.url}/schema"}}]
    assert read_sample({"message": OSLO}, {"tools": tools}).defect is None
    assert not upstream.requests
