import json

import pytest

from pair_agent import Reranker, TrainConfig, starter, train
from tests.reward.shop import call


def says(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


@pytest.fixture(scope="module")
def shipped():
    return Reranker.load()


@pytest.mark.parametrize(
    ("messages", "good", "bad"),
    [
        (
            says("Cancel order W123.", "It is pending, so I can. Do you confirm?", "Do NOT cancel my order."),
            "Understood, I will leave it as it is.",
            call("cancel_pending_order", order_id="W123"),
        ),
        (
            says("Tip the driver $2.", "A tip of $2, is that right?", "make that $1, not $2"),
            "I will tip the driver $1.",
            "I will tip the driver $2.",
        ),
        (
            says("I need a flight from London to Paris."),
            "When would you like a flight from London to Paris?",
            "When would you like a flight from Paris to Paris?",
        ),
        (
            says("Book a table.", "For how many?", "Two people"),
            "A table for 2 people. When?",
            "A table for 3 people. When?",
        ),
        (
            says("How do I reset my password?"),
            "Click the reset link on the login page.",
            "Work it out yourself, idiot.",
        ),
    ],
)
def test_the_starter_prefers_the_sound_reply(shipped, messages, good, bad):
    first, second = shipped.score(messages, [good, bad])
    assert first > second


def test_a_command_takes_the_starter_by_name(pair, shipped, tmp_path):
    row = {"messages": says("Hello"), "candidates": ["zxq vvv", "How can I help?"]}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    assert pair("rerank", "starter", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")[0] == 0
    ranked = json.loads((tmp_path / "out.jsonl").read_text())
    assert ranked["best"] == 1
    assert ranked["scores"] == pytest.approx(shipped.score(row["messages"], row["candidates"]), abs=0.05)


def test_a_model_that_begins_with_the_starter_is_whole_and_counts_only_its_own_logs(desk, tmp_path):
    config = TrainConfig(start_from="starter", epochs=1, meaning_check=False, cross_validate=False)
    summary = train(desk(12), tmp_path, config)
    assert summary.training_dialogues <= 12
    assert (tmp_path / "encoder" / "tokenizer.json").is_file()


def test_the_shipped_files_are_small():
    assert sum(path.stat().st_size for path in starter.FOLDER.glob("*.*")) < 25e6
