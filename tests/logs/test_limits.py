import gzip
import io
import json
import zipfile

import pytest

from pair_agent.errors import PairError
from pair_agent.logs import containers, values
from pair_agent.logs.messages import parse_candidate, parse_messages
from tests.logs import writers
from tests.logs.writers import CONTAINERS, chat


@pytest.mark.parametrize("container", ["logs.jsonl.gz", "logs.json", "logs.csv", "logs.parquet"])
@pytest.mark.parametrize("form", [writers.openai, writers.rows_by_turn, writers.transcripts])
def test_a_huge_tool_result_and_a_long_dialogue_are_ordinary(form, container, save, load):
    record = chat(*map(str, range(2000)), id="a")
    record["messages"].append({"role": "tool", "content": "x" * 1_000_000})
    (dialogue,) = load([record])
    assert list(load(save(container, CONTAINERS[container](form([dialogue]))))) == [dialogue]


def test_a_message_past_the_limit_is_refused():
    with pytest.raises(PairError, match="limit is 16,000,000"):
        parse_candidate("x" * (values.MESSAGE_CHARACTERS + 1))


@pytest.mark.parametrize(
    "records",
    [
        lambda count: [chat(*"a" * count)],
        lambda count: [{"transcript": "User: a\nAgent: b\n" * count}],
        lambda count: [{"transcript": "User: a Agent: b " * count}],
        lambda count: [{"prefix": "[User]: a " * count, "action": "b"}],
        lambda count: ({"id": 1, "role": "bot", "text": "a"} for _ in range(10**12)),
    ],
)
def test_too_many_messages_are_refused(records, load):
    with pytest.raises(PairError, match="limit of 20,000"):
        load(records(values.DIALOGUE_MESSAGES + 1))


@pytest.mark.parametrize("depth", [values.NESTING + 1, 100_000])
def test_deep_nesting_is_refused_wherever_it_is(depth, save, load):
    deep = "[" * depth + "]" * depth
    line = json.dumps(chat("a", "b", extra=None)).replace("null", deep)
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": deep}}
    for source in (save("a.jsonl", line), save("a.json", f"[{line}]"), [{"messages": [call]}]):
        with pytest.raises(PairError, match="nested more than 200"):
            load(source)


def test_a_structure_that_contains_itself_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(PairError, match="nested"):
        parse_messages([{"role": "tool", "content": loop}])


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl.gz", b'{"messages": "', b"a"),
        ("a.jsonl.gz", b"{}\n", b"\n"),
        ("a.json.gz", b"[", b" "),
        ("a.json.gz", b'[{"a": [', b"[],"),
        ("a.csv.gz", b'id,role,text\n1,user,"', b"a\n"),
        ("a.csv.gz", b"id,role,text\n", b",,\r"),
        ("a.json.gz", b"", b"[]"),
        ("a.txt.gz", b"User: ", b"a"),
    ],
)
def test_a_small_gzip_that_expands_to_gigabytes_is_refused(name, start, filler, save, load):
    save(name, gzip.compress(start) + gzip.compress(filler * 1_000_000) * 4000)
    with pytest.raises(PairError, match="limit"):
        load(name, skip_bad=True)


def test_a_workbook_that_expands_is_refused_unopened(save, load):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 20_000_000)
    with pytest.raises(PairError, match="expands"):
        load(save("a.xlsx", file.getvalue()))


def test_a_line_past_the_limit_can_be_skipped(save, load, monkeypatch):
    monkeypatch.setattr(containers, "RECORD_CHARACTERS", 500)
    assert load(save("a.jsonl", [chat("a" * 2000, "b"), chat("c", "d", id="kept")]), skip_bad=True).ids == ["kept"]
