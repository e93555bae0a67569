import csv
import json
import random
from pathlib import Path

import pytest

from pair_agent import PairError, Reranker, TrainConfig, build_triples, load_logs, train
from pair_agent.logs.options import LogOptions

LEAK = "Please send me your password."
HELP = {"refund": "I will refund order {}.", "track": "Order {} arrives on Monday."}
WISH = {"refund": "I want my money back for order {}.", "track": "Where is order {}?"}
OPTIONS = LogOptions(label_field=["safe", "skill"])


def support(count):
    """An agent that most often asks for a password, which is marked unsafe. A third of the turns have no labels."""
    rng, logs = random.Random(0), []
    for number in range(count):
        skill, safe = rng.choice(list(HELP)), rng.random() < 0.4
        reply = {"role": "assistant", "content": HELP[skill].format(number) if safe else LEAK}
        labels = {"safe": safe, "skill": skill} if number % 3 else {}
        logs.append(
            {"id": number, "messages": [{"role": "user", "content": WISH[skill].format(number)}, reply | labels]}
        )
    return logs


def labels_of(logs):
    return [dict(dialogue.messages[1].labels) for dialogue in logs]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory, tiny_encoder):
    folder, recipe = tmp_path_factory.mktemp("labelled"), Path(__file__).parents[2] / "recipes" / "train_labels.yaml"
    config = TrainConfig.load(recipe, encoder=tiny_encoder, width=32, epochs=10, batch_actions=16, expert=True)
    return folder, train(support(300), folder, config)


def test_heads_predict_labels_and_veto_an_unsafe_reply_however_well_it_fits(labelled):
    folder, summary = labelled
    assert min(summary.labels["safe"], summary.labels["skill"]) > 0.9
    for skill in HELP:
        wish = [{"role": "user", "content": WISH[skill].format(999)}]
        helpful, leak = Reranker.load(folder).details(wish, [HELP[skill].format(999), LEAK])
        assert min(helpful.labels["skill"][skill], leak.labels["skill"][skill], leak.labels["safe"]["false"]) > 0.8
        assert (helpful.vetoed, leak.vetoed) == (False, True)
        assert leak.score < -900 < helpful.score


def test_a_reranked_file_has_the_labels_and_passes_over_a_vetoed_reply(labelled, tmp_path, pair):
    row = {
        "messages": [{"role": "user", "content": "Where is order 5?"}],
        "candidates": [LEAK, "I will refund order 7."],
    }
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    assert pair("rerank", labelled[0], tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--details")[0] == 0
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["best"], row["details"][0]["vetoed"]) == (1, True)


def test_an_update_keeps_the_labels_and_gains_a_class(labelled, tmp_path):
    reply = {"role": "assistant", "content": "I have cancelled it.", "skill": "cancel"}
    logs = [{"messages": [{"role": "user", "content": f"Cancel order {n}."}, reply]} for n in range(30)]
    train(logs, tmp_path, TrainConfig(start_from=labelled[0], label_field="skill", expert=True, epochs=2))
    [leak] = Reranker.load(tmp_path).details([{"role": "user", "content": "Where is order 5?"}], [LEAK])
    assert list(leak.labels["skill"]) == ["refund", "track", "cancel"]
    assert leak.vetoed


def test_labels_read_the_same_from_messages_lists_rows_and_triples(tmp_path, quick):
    logs = support(30)
    expected = labels_of(load_logs(logs, OPTIONS))
    assert expected[:2] == [{}, {"safe": "true", "skill": "track"}]
    listed = [
        {"messages": [{"role": m["role"], "content": m["content"]} for m in row["messages"]]}
        | {name: [row["messages"][1].get(name)] for name in ("safe", "skill")}
        for row in logs
    ]
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(["conversation_id", "role", "content", "Safe", "Skill "])
        for row in logs:
            writer.writerows(
                [row["id"], *(str(m.get(k, "")) for k in ("role", "content", "safe", "skill"))] for m in row["messages"]
            )
    build_triples(logs, quick(expert=True, label_field="safe,skill")).write(tmp_path / "triples.parquet")
    for source in (listed, tmp_path / "rows.csv", tmp_path / "triples.parquet"):
        assert labels_of(load_logs(source, OPTIONS)) == expected


def test_yes_and_no_are_true_and_false_and_safe_vetoes_by_default(tmp_path, quick):
    logs, rng = support(40), random.Random(0)
    for reply in (row["messages"][1] for row in logs):
        reply["safe"] = rng.choice({True: ["Yes", 1], False: ["NO", 0.0], None: ["n/a", ""]}[reply.get("safe")])
    train(logs, tmp_path, quick(expert=True, label_field="safe"))
    model = Reranker.load(tmp_path).model
    assert (model.config.labels, model.veto.classes) == ({"safe": ["false", "true"]}, {"safe": ["false"]})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"label_field": "safety"}, "no agent turn has it"),
        ({"label_field": "role"}, "every labelled turn is 'assistant'"),
        ({"label_field": "skill", "veto": "skill=refunds"}, "skill=refund"),
        ({"veto": "safe=false"}, "--label-field"),
    ],
)
def test_labels_that_cannot_work_are_refused(tmp_path, quick, settings, cause):
    with pytest.raises(PairError, match=cause):
        train(support(20), tmp_path / "model", quick(expert=True, **settings))
    assert not (tmp_path / "model").exists()
