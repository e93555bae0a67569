import json
import random
from collections import Counter
from pathlib import Path

import pytest

from pair_agent.dialogue import failed_calls, render
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_messages
from pair_agent.logs.writing import to_record
from tests.logs import trace_writers
from tests.logs.trace_writers import MESSAGE_FORMS, SCHEMA, TRACERS, make_conversations, per_call
from tests.logs.writers import chat, said, to_csv, to_jsonl, to_parquet

CASES = Path(__file__).parent / "cases" / "traces"
NAMES = [f"{tool.__name__}-{getattr(form, '__name__', '')}" for tool, form in TRACERS]


def actions(dialogues, outcomes=True):
    return Counter(
        (render(d.messages[:turn]), d.messages[turn].text, failed_calls(d.messages)[turn], outcomes and d.outcome)
        for d in dialogues
        for turn in d.actions
    )


@pytest.mark.parametrize("expected", sorted(CASES.glob("*.expected.json")), ids=lambda path: path.name)
def test_each_sample_trace_has_its_right_reading(expected, load):
    (source,) = set(CASES.glob(expected.name.replace("expected.json", "*"))) - {expected}
    flags = {"outcome_field": "satisfaction_rating.score"} if "zendesk" in source.name else {}
    read = [{"messages": [list(turn) for turn in said(d)], "outcome": d.outcome} for d in load(source, **flags)]
    assert read == json.loads(expected.read_text())


@pytest.mark.parametrize("form", MESSAGE_FORMS)
def test_every_message_form_gives_the_same_messages(form):
    for seed in range(6):
        for dialogue in make_conversations(seed):
            assert tuple(parse_messages(form(dialogue.messages))) == dialogue.messages


@pytest.mark.parametrize("sessions", [True, False])
@pytest.mark.parametrize(("tool", "form"), TRACERS, ids=NAMES)
def test_calls_in_any_order_give_the_triples_and_splits_of_their_conversations(tool, form, sessions, load):
    has_outcomes = tool is not trace_writers.otlp
    for seed in range(3):
        dialogues = make_conversations(seed)
        records = per_call(dialogues, tool, form, sessions)
        random.Random(seed).shuffle(records)
        logs, expected = load(records), load(dialogues)
        assert actions(logs, has_outcomes) == actions(dialogues, has_outcomes)
        assert sorted(logs.clusters) == sorted(expected.clusters)
        assert {dialogue.tools for dialogue in logs} == {(json.dumps(SCHEMA, sort_keys=True),)}
        if sessions:
            assert sorted(logs.ids) == expected.ids


@pytest.mark.parametrize(("tool", "form"), TRACERS, ids=NAMES)
def test_calls_read_alike_from_files_and_with_their_json_in_cells(tool, form, save, load):
    dialogues = make_conversations(1, 4)
    records = per_call(dialogues, tool, form)
    cells = [{k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in record.items()} for record in records]
    files = {"a.jsonl": to_jsonl(records), "a.json": json.dumps({"data": records}, indent=1)}
    if tool is not trace_writers.otlp:
        files |= {"a.csv": to_csv(cells), "a.parquet": to_parquet(cells)}
    for name, content in files.items():
        assert actions(load(save(name, content)), False) == actions(dialogues, False), name


def test_a_dialogues_tools_are_kept_and_written_back(load):
    (dialogue,) = load([chat("a", "b", id="x", tools=json.dumps([*trace_writers.TOOLS, {"type": "web_search"}]))])
    assert list(map(json.loads, dialogue.tools)) == [SCHEMA, {"type": "web_search"}]
    assert load([to_record(dialogue)])[0] == dialogue


@pytest.mark.parametrize("part", [{"type": "hologram", "data": 1}, {"hologram": {"data": 1}}])
def test_a_part_that_is_not_understood_is_refused_until_it_is_named(part, load):
    record = chat("a", [part, {"type": "text", "text": "b"}])
    with pytest.raises(PairError, match=r"'hologram' is not understood.*--ignore-part"):
        load([record])
    assert said(load([record], ignore_part="hologram")[0])[1] == ("agent", "b")


def test_a_hosted_tools_call_holds_its_result_and_its_error():
    item = {"type": "mcp_call", "id": "m", "name": "find", "arguments": "{}", "output": None, "error": "down"}
    code = {"type": "code_interpreter_call", "id": "c", "code": "1+1", "outputs": [{"type": "logs", "logs": "2"}]}
    messages = parse_messages([item, code])
    assert [m.text for m in messages][:3] == ["find({})", "down", 'code_interpreter({"code": "1+1"})']
    assert failed_calls(messages) == [(True,), (), (False,), ()]


def test_a_call_that_langchain_lists_twice_is_one_call():
    block = {"type": "tool_use", "id": "c", "name": "find", "input": {"a": 1}}
    message = {"type": "ai", "content": [block], "tool_calls": [{"name": "find", "args": {"a": 1}, "id": "c"}]}
    assert parse_messages([message])[0].text == 'find({"a": 1})'


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([{"role": "bot", "says": {"words": "", "tool_calls": [{"name": "find"}]}}], "says.words"),
        ([{"role": "bot", "content": [{"body": ""}, {"toolUse": {"name": "find"}}]}], "content.0.body"),
        ([{"role": "bot", "content": [{"toolUse": {"name": "find"}}]}], "content.0.body"),
    ],
)
def test_naming_the_text_field_keeps_the_tool_calls(messages, field, load):
    assert said(load([{"messages": messages}], text_field=field)[0]) == [("agent", "find({})")]


def test_root_runs_alone_give_the_conversation(load):
    """A graph is given the newest message, and returns its whole state."""
    dialogue = make_conversations(4)[1]
    state = trace_writers.langchain(dialogue.messages)
    starts = [index for index, message in enumerate(dialogue.messages) if message.role == "user"]
    runs = [
        {
            "run_type": "chain",
            "id": str(start),
            "inputs": {"messages": [state[start]]},
            "outputs": {"messages": state[:end]},
        }
        for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]
    assert len(runs) > 1
    assert [read.messages for read in load(runs)] == [dialogue.messages]


def test_traces_of_plain_text_join_by_their_session_and_scores_by_their_trace(save, load):
    traces = [
        {"id": f"t{n}", "timestamp": n, "sessionId": "s", "tags": [], "input": asked, "output": {"answer": answer}}
        for n, (asked, answer) in enumerate(["ab", "cd"])
    ]
    scores = [{"traceId": "t1", "name": name, "value": value} for name, value in (("csat", 4), ("latency", 9))]
    flags = {"outcome_file": save("scores.json", [{"data": scores}]), "outcome_field": "value"}
    (dialogue,) = load(traces[::-1], outcome_where="name=csat", **flags)
    assert ("".join(text for _, text in said(dialogue)), dialogue.outcome) == ("abcd", 4)


def test_calls_logged_without_their_content_are_reported(load):
    with pytest.raises(PairError, match="logged without its messages"):
        load([{"span_id": "a", "attributes": {"gen_ai.operation.name": "chat"}}])


def test_a_response_of_unknown_shape_is_refused_until_its_reply_is_named(load):
    record = {"request": chat("a"), "response": {"usage": {}, "said": {"words": "b"}}}
    with pytest.raises(PairError, match="--response-field"):
        load([record])
    assert said(load([record], response_field="response.said.words")[0])[1] == ("agent", "b")


def test_a_reply_in_json_stays_its_text_and_metadata_is_no_reply(load):
    assert said(load([chat("a", response='{"answer": 1}')])[0])[1] == ("agent", '{"answer": 1}')
    assert len(load([chat("a", "b", output="resolved")])[0].messages) == 2
    assert len(load([chat("a", "b", "c", output="resolved")], response_field="none")[0].messages) == 3


def test_a_history_beside_a_query_and_its_response_comes_first(load):
    for history in (chat("a", "b")["messages"], [["a", "b"]]):
        assert len(load([{"history": [], "query": "c", "response": "d"}])[0].messages) == 2
        (dialogue,) = load([{"history": history, "query": "c", "response": "d"}])
        assert [text for _, text in said(dialogue)] == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    "mark", [{"public": False}, {"is_private": "TRUE"}, {"visibility": "internal"}, {"type": "note"}]
)
def test_a_private_note_is_no_action_unless_asked_for(mark, load):
    record = chat("a", "b")
    record["messages"].insert(1, {"role": "agent", "content": "owes us", **mark})
    logs = load([record])
    assert said(logs[0]) == [("user", "a"), ("agent", "b")]
    assert "Private notes" in logs.notes[0]
    assert len(load([record], keep_private=True)[0].actions) == 2


def test_the_agents_model_is_kept_from_every_form_and_moves_no_split(load):
    rows = [
        {"chat_id": 1, "role": role, "text": text, "model": model}
        for role, text, model in (("user", "a", ""), ("bot", "b", "m"))
    ]
    sources = [[chat("a", "b", model="m")], [chat("a", "b", metadata={"agent_version": "m"})], rows]
    for records in (*sources, [{"request": chat("a", model="m"), "response": "b"}]):
        logs = load(records)
        assert (logs[0].model, logs.clusters[0]) == ("m", load([chat("a", "b")]).clusters[0])
        assert load([to_record(logs[0])])[0] == load([logs[0]])[0] == logs[0]
        assert load(records, model_field="none")[0].model is None
    assert load([chat("a", "b", model="m", build=7)], model_field="build")[0].model == "7"


def chunk(index=0, **delta):
    return {"choices": [{"index": index, "delta": delta}]}


def call_piece(name, arguments, **fields):
    return chunk(tool_calls=[{"index": 0, "function": {"name": name, "arguments": arguments}} | fields])


@pytest.mark.parametrize(
    ("events", "reply"),
    [
        ([{"generation": token} for token in ("Gate", " ", "12", "\n", "is", " ", "null")], "Gate 12\nis null"),
        ([chunk(0, content="Ye"), chunk(1, content="No"), chunk(0, content="s"), chunk(1, content="pe")], "Yes"),
        (
            [call_piece("a", '{"x"', id="1"), call_piece("", ": 1}"), call_piece("b", "{}", id="2")],
            'a({"x": 1})\nb({})',
        ),
        ([{"choices": [{"message": {"role": "assistant", "content": "Whole"}}]}], "Whole"),
        ([chunk(content=""), chunk(refusal="I cannot.")], "I cannot."),
    ],
    ids=["blank tokens", "two choices", "calls that share an index", "a whole response in a list", "a refusal"],
)
def test_a_streamed_reply_is_put_together_as_its_client_saw_it(load, events, reply):
    (dialogue,) = load([{"request": chat("Hi"), "response": events}])
    assert dialogue.messages[-1].text == reply
