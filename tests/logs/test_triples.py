import random
from collections import Counter

import pytest

from pair_agent.dialogue import render
from pair_agent.errors import PairError
from tests.logs.writers import CONTAINERS, chat, make_dialogues, said


def rows_of(dialogues, ids=True):
    return [
        ({"dialogue_id": d.id} if ids else {})
        | {"prefix": render(d.messages[:turn]), "action": d.messages[turn].text, "advantage": turn / 4 - int(d.id)}
        for d in dialogues
        for turn in d.actions
    ]


def read_back(logs):
    return Counter(
        (render(d.messages[:turn]), d.messages[turn].text, d.messages[turn].advantage)
        for d in logs
        for turn in d.actions
    )


def row(prefix, action, advantage=0, **fields):
    return {"prefix": prefix, "action": action, "advantage": advantage, **fields}


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("container", ["logs.jsonl", "logs.csv", "excel.csv", "logs.parquet", "logs.xlsx"])
def test_shuffled_triples_chain_back_into_their_dialogues(container, ids, save, load):
    dialogues = make_dialogues(container, 40, tools=True)
    rows = rows_of(dialogues, ids)
    assert read_back(load(rows)) == read_back(load(rows[::-1]))
    random.Random(0).shuffle(rows)
    logs = load(save(container, CONTAINERS[container](rows)))
    assert logs.from_triples
    assert read_back(logs) == Counter((r["prefix"], r["action"], r["advantage"]) for r in rows)
    assert sorted(map(said, logs)) == sorted(said(d)[: d.actions[-1] + 1] for d in dialogues)


@pytest.mark.parametrize("fields", [{}, {"dialogue_id": "d"}])
def test_rated_alternatives_are_dialogues_of_one_cluster(fields, load):
    rows = [
        row("[User]: a", "good", 1, **fields),
        row("[User]: a", "bad", -1, **fields),
        row("[User]: a [Agent]: good [User]: b", "end", None, **fields),
        row("[User]: other", "good"),
    ]
    logs = load(rows)
    assert [[m.advantage for m in d.messages if m.role == "agent"] for d in logs] == [[1, None], [-1], [0]]
    assert logs.clusters[0] == logs.clusters[1] != logs.clusters[2]
    assert len(set(logs.ids)) == 3


def test_dialogues_that_only_open_alike_are_not_tied(load):
    rows = [r for n in "12" for r in (row("[User]: hi", "hello"), row(f"[User]: hi [Agent]: hello [User]: {n}", "ok"))]
    logs = load(rows)
    assert [len(d.actions) for d in logs] == [2, 2]
    assert logs.clusters[0] != logs.clusters[1]


@pytest.mark.parametrize(
    "prefix", ["[User]: a\n[Agent]: b\n[User]: c", "User: a Agent: b User: c", chat("a", "b", "c")["messages"]]
)
def test_an_agent_message_seen_only_in_a_prefix_is_context(prefix, load):
    (dialogue,) = load([row(prefix, "d")])
    assert (dialogue.actions, dialogue.messages[1].context) == ([3], True)


def test_the_split_column_is_honoured(load):
    logs = load([row(f"[User]: {n}", "x", split=split) for n, split in enumerate(["test"] * 5 + ["Dev", "train"])])
    assert logs.splits.tolist() == ["test"] * 5 + ["validation", "train"]
    with pytest.raises(PairError, match="nothing to train on"):
        load([row("a", "b", split="test")])
    with pytest.raises(PairError, match="'later' is not train"):
        load([row("a", "b", split="later")])


def test_triples_and_logs_do_not_mix(save, load):
    with pytest.raises(PairError, match=r"triples \(t\.jsonl, line 1\) and logs \(l\.jsonl, line 1\)"):
        load([save("t.jsonl", [row("a", "b")]), save("l.jsonl", [chat("a", "b")])], skip_bad=True)
