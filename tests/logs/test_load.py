import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pair_agent.dialogue import Dialogue, Message
from pair_agent.errors import PairError
from tests.logs.writers import chat, make_dialogues


def test_logs_are_a_sequence_that_threads_can_share(load):
    dialogues = make_dialogues(0, 50, tools=True)
    logs = load(iter(dialogues))
    assert list(logs) == list(logs) == dialogues
    assert (logs[-1], logs[np.int64(3)], logs[2:6:2]) == (dialogues[-1], dialogues[3], dialogues[2:6:2])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(logs.__getitem__, range(50))) == dialogues


def test_dialogues_made_in_python_may_hold_numpy_numbers_and_half_an_emoji(load):
    (read,) = load([Dialogue("a", (Message("agent", "\ud83d", reward=np.float32(0.5)),), np.float64(1))])
    assert read == Dialogue("a", (Message("agent", "\ufffd", reward=0.5),), 1.0)


def test_a_bad_record_stops_the_run_with_file_line_and_cause(save, load):
    save("a.jsonl", [chat("a", "b"), {"messages": [{"role": "wizard", "content": "x"}]}])
    with pytest.raises(PairError, match=r"a\.jsonl, line 2: message 1: unknown role 'wizard'.*--agent-role") as refusal:
        load("a.jsonl")
    assert "--skip-bad" not in str(refusal.value)  # it would lose every dialogue with that role
    with pytest.raises(PairError, match=r"b\.jsonl, line 1: not valid JSON.*--skip-bad"):
        load(save("b.jsonl", "{oops\n{}"))
    assert not Path("pair-skipped.jsonl").exists()


def test_skipped_records_are_counted_and_listed(save, load):
    logs = load(save("a.jsonl", [{"messages": []}, chat("a", "b"), {"colour": "red"}]), skip_bad=True)
    listed = [json.loads(line) for line in Path("pair-skipped.jsonl").read_text().splitlines()]
    assert logs.notes == ["Skipped 2 bad records, listed in pair-skipped.jsonl."]
    assert [entry["where"] for entry in listed] == ["a.jsonl, line 1", "a.jsonl, line 3"]
    assert "no messages" in listed[0]["reason"]


def test_the_list_of_skipped_records_never_replaces_an_input(save, load):
    save("a.jsonl", [chat("a", "b"), {}])
    save("o.csv", "id,reward\n1,1\n")
    for options in ({"skipped_file": "a.jsonl"}, {"skipped_file": "o.csv", "outcome_file": "o.csv"}):
        with pytest.raises(PairError, match="--skipped-file"):
            load("a.jsonl", skip_bad=True, **options)


def test_a_dialogue_without_an_agent_turn_is_left_out_without_stopping_the_run(load):
    logs = load([chat("anyone there?"), chat("a", "b")])
    assert len(logs) == 1
    assert "no agent turn" in logs.notes[0]


def test_ids_are_unique_and_do_not_depend_on_the_order(load):
    records = [chat("a", "b", id="x"), chat("c", "d", id="x"), chat("e", "f", id="x#2")]
    records += [chat("g", "h", reward=0), chat("g", "h", reward=1)]
    forward, backward = load(records), load(records[::-1])
    assert len(set(forward.ids)) == 5
    assert list(forward) == list(backward)[::-1]
