import json

import pytest

from pair_agent import build_triples
from pair_agent.dialogue import Dialogue, failed_calls
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_messages
from pair_agent.logs.summary import describe, summarise
from pair_agent.logs.writing import to_record
from pair_agent.reward.config import BuildConfig
from tests.logs.writers import to_csv

USER, DONE = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "Done"}


def calls(*ids):
    listed = [{"id": name, "function": {"name": "find", "arguments": json.dumps({"n": name})}} for name in ids]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def result(text, call_id=None, **marks):
    return {"role": "tool", "content": text, "tool_call_id": call_id, **marks}


def flags(messages):
    return [failed for failed in failed_calls(messages) if failed]


@pytest.mark.parametrize(
    "text",
    [
        *("Error: User not found", "ERROR 1064 (42000): syntax", "Error executing tool find: x", "[ERROR] no", "error"),
        *("KeyError: 'a'", "requests.exceptions.HTTPError: 500", "out\nTraceback (most recent call last):\n  File"),
        *("<tool_use_error>No file</tool_use_error>", "Failed to book", "404 Not Found", "An error occurred: x"),
        *('{"error": "gone"}', '{"error": {"code": 4}}', '{"success": false}', '{"status": "error", "a": 1}'),
        *('{"status": "failed", "reason": "x"}', '{"statusCode": 503}', '{"errors": [{"m": 1}], "data": null}'),
    ],
)
def test_the_usual_error_texts_are_errors(text):
    (message,) = parse_messages([result(text)])
    assert (message.is_error, message.text) == (True, text)


@pytest.mark.parametrize(
    "text",
    [
        *('{"error": null}', '{"error": false, "a": 1}', '{"error": ""}', '{"errors": []}', '{"error": 0.03}'),
        *("0 errors", "No errors found", "Errors: 0", "Error: none", "Error rate: 2%", "Error handling in Go", ""),
        *('{"id": 3, "status": "failed"}', '{"payment": {"error": "declined"}}', "404 Main Street", "Terror: a film"),
        *('{"isError": false, "error": "x"}', "The log says Error: x", "Error-free run", "500"),
    ],
)
def test_results_that_only_mention_errors_are_not(text):
    assert not parse_messages([result(text)])[0].is_error


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (result("fine", is_error=True), True),
        (result("Error: quoted", is_error=False), False),
        (result("fine", status="error"), True),
        (result("Error: quoted", status="success"), False),
        ({"type": "tool", "content": "Error: gone", "status": "success"}, True),
        ({"role": "user", "content": [{"type": "tool_result", "content": "x", "is_error": True}]}, True),
        ({"role": "tool", "content": [{"type": "tool-result", "result": "x", "isError": True}]}, True),
        ({"type": "function_call_output", "output": "Error: x", "status": "completed"}, True),
        ({"role": "user", "content": "Error: my screen says so"}, False),
    ],
)
def test_a_mark_wins_over_the_text(raw, expected):
    assert parse_messages([raw])[0].is_error is expected


def test_the_flag_replaces_the_usual_texts(load):
    record = {"messages": [calls(*"abcd"), *map(result, ["Error: x", "nope", '{"error": 1}']), result("", is_error=1)]}
    assert flags(load([record], tool_error_pattern="^nope")[0].messages) == [(False, True, True, True)]
    assert flags(load([record], tool_error_pattern="none")[0].messages) == [(False, False, False, True)]
    with pytest.raises(PairError, match="not a regular expression"):
        load([record], tool_error_pattern="(")


CASES = [
    ([calls("a", "b"), result("Error: x", "b"), result("ok", "a"), DONE], [(False, True)]),
    ([calls("a", "b"), result("Error: x"), result("ok"), DONE], [(True, False)]),
    ([calls("a", "a"), result("ok", "a"), result("Error: x", "a"), DONE], [(False, True)]),
    ([calls("a"), calls("b"), result("ok"), result("no", is_error=True), DONE], [(False,), (True,)]),
    ([calls("a"), USER, calls("b"), result("Error: x"), DONE], [(False,), (True,)]),
    ([calls("a"), result("Error: x", is_error=False), calls("b"), result("no", is_error=True)], [(False,), (True,)]),
]


@pytest.mark.parametrize(("raw", "expected"), CASES)
def test_failures_find_their_calls_and_survive_every_stored_form(raw, expected, save, load, tmp_path):
    messages = tuple(parse_messages([USER, *raw]))
    assert flags(messages) == expected
    dialogue = Dialogue("d", messages, 1.0)
    assert load(save("logs.jsonl", [to_record(dialogue)]))[0] == dialogue
    empty = dict.fromkeys(["role", "content", "tool_calls", "tool_call_id", "is_error"])
    rows = [{"chat_id": "d", **empty, **message} for message in [USER, *raw]]
    assert load(save("rows.csv", to_csv(rows)))[0].messages == messages
    for name in ("triples.jsonl", "triples.parquet"):
        build_triples([dialogue], BuildConfig()).write(tmp_path / name)
        assert flags(load(name)[0].messages) == expected


def test_a_call_without_a_result_does_not_take_the_next_ones_error():
    assert flags(parse_messages([calls("a", "b"), result("Error: x", "b")])) == [(False, True)]


def test_triples_without_the_column_go_by_the_text(load):
    rows = [{"prefix": '[User]: a [Agent]: find({"n": 1}) [Tool]: Error: x', "action": "Sorry", "advantage": 0}]
    assert flags(load(rows)[0].messages) == [(True,)]


def test_inspect_counts_the_failures():
    assert "Tool calls    2, of which 1 failed" in describe(summarise([{"messages": CASES[0][0]}]))
