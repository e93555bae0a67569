import random

import numpy as np
import pytest

from pair_agent import PairError, Reranker, load_logs, train
from pair_agent.dialogue import turn_keys
from pair_agent.logs.ratings import read_ratings, row_id
from pair_agent.reward.advantages import Advantages, with_ratings
from pair_agent.reward.data import Turns

ONE, TWO = row_id(1), row_id(2**64 - 1)


def sheet(folder, text, encoding="utf-8"):
    (path := folder / "sheet.csv").write_bytes(text.encode(encoding))
    return [path]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"id,rating\n{ONE},4\n{ONE},5\n{TWO},1\n{row_id(3)},\n", "utf-8"),
        (f"My ratings\r\n\r\nID;Rating;Note\r\n{ONE};4,5;café\r\n;;\r\n {TWO};1;\r\n", "utf-8-sig"),
        (f"rating\tid\n4.5\t{ONE}\n1.0\t{TWO.upper()}\nn/a\t{row_id(3)}\n", "utf-16"),
    ],
)
def test_a_sheet_is_read_as_people_save_it(text, encoding, tmp_path):
    assert {key: r.value for key, r in read_ratings(sheet(tmp_path, text, encoding)).items()} == {1: 4.5, 2**64 - 1: 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"id,rating\n{ONE},3\n{TWO},7", "line 3: the rating '7' is not from 1 to 5"),
        (f"id,rating\n{ONE},good", "line 2: 'good' is not a number"),
        ("id,rating\n17,3", "the id '17'"),
        (f"id,mark\n{ONE},3", "no `rating` column"),
        (f"id,rating\n{ONE},", "has no ratings"),
    ],
)
def test_a_bad_sheet_is_refused_with_its_cause(text, cause, tmp_path):
    with pytest.raises(PairError, match=cause):
        read_ratings(sheet(tmp_path, text))


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    """Outcomes are noise. Raters like a refund, which the logs offer less often than a refusal."""
    rng, records = random.Random(0), []
    for number in range(400):
        reply = "Here is a refund." if rng.random() < 0.4 else "We cannot help."
        turns = [("user", f"Order {number} is lost."), ("assistant", reply), ("user", "Hm."), ("assistant", "Bye.")]
        records.append({"reward": rng.randrange(2), "messages": [{"role": r, "content": text} for r, text in turns]})
    rows = [f"{row_id(turn_keys(d)[0][1])},{5 if 'refund' in d.messages[1].text else 1}" for d in load_logs(records)]
    return records, sheet(tmp_path_factory.mktemp("rated"), "\n".join(["id,rating", *rows[:200]]))


def test_ratings_replace_the_targets_of_their_turns_only(rated, desk):
    records, paths = rated
    before = Advantages(np.zeros(800), np.zeros(800), 0.1, 0.5)
    after = with_ratings(Turns.of(load_logs(records)), before, read_ratings(paths))
    liked = np.array(["refund" in record["messages"][1]["content"] for record in records[:200]])
    assert np.array_equal(after.targets[:400:2] > 0, liked) and np.count_nonzero(after.targets) == 200
    assert after.weights[0] > after.weights[1] == 1 and after.scale == 0.5
    with pytest.raises(PairError, match="None of the rated turns"):
        with_ratings(Turns.of(load_logs(desk(3))), before, read_ratings(paths))


@pytest.mark.parametrize("outcomes", [True, False])
def test_training_learns_what_only_the_ratings_show(outcomes, rated, quick, tmp_path):
    records, paths = rated
    records = records if outcomes else [record | {"reward": None} for record in records]
    train(records, tmp_path, quick(ratings=paths, expert=True, epochs=3))
    prefix = [{"role": "user", "content": "Order 9000 is lost."}]
    refund, refusal = Reranker.load(tmp_path).details(prefix, ["Here is a refund.", "We cannot help."])
    assert refund.score > refusal.score + 0.5 and refund.advantage > refusal.advantage
