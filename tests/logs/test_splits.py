import random
from collections import Counter

import numpy as np
import pytest

from pair_agent.errors import PairError
from tests.logs.writers import chat


def many(count):
    return [chat("a", str(number), id=number) for number in range(count)]


def test_splits_have_their_shares_and_folds_are_even_within_each(load):
    logs = load(many(6000), validation_share=0.2, test_share=0.1)
    for split, share in {"train": 0.7, "validation": 0.2, "test": 0.1}.items():
        chosen = logs.splits == split
        assert chosen.mean() == pytest.approx(share, abs=0.02)
        assert np.bincount((logs.clusters[chosen] % 4).astype(int)) / chosen.sum() == pytest.approx(0.25, abs=0.06)


def test_a_split_survives_reordering_and_more_logs(load):
    records = [record | {"group": record["id"] % 150} if record["id"] % 2 else record for record in many(600)]
    before = load(records[:400])
    random.Random(0).shuffle(records)
    after = load(records)
    assert set(zip(before.ids, before.splits, strict=True)) <= set(zip(after.ids, after.splits, strict=True))


def test_the_hashes_never_change(load):
    """A model's test dialogues must still be its test dialogues after an upgrade."""
    assert load([chat("a", "b"), chat("c", "d", group="g")]).clusters.tolist() == [
        9047027209324450844,
        8582503865874954853,
    ]


def test_groups_and_duplicates_tie_dialogues_transitively(load):
    records = []
    for n in range(500):
        records += [chat(f"first {n}", "x", group=f"a{n}"), chat(f"link {n}", "x", group=f"a{n}")]
        records += [chat(f"link {n}", "x", group=f"b{n}"), chat(f"last {n}", "x", group=f"b{n}")]
    logs = load(records)
    for values in (logs.clusters.reshape(-1, 4), logs.splits.reshape(-1, 4)):
        assert (values == values[:, :1]).all()
    assert len(set(logs.clusters)) == 500
    assert (logs.splits == "test").mean() == pytest.approx(0.1, abs=0.04)


def test_train_is_never_empty(load):
    assert {load([record], test_share=0.45, validation_share=0.45).splits[0] for record in many(20)} == {"train"}
    for group in range(10):
        logs = load([record | {"group": group} for record in many(30)] + [chat("x", "y")], test_share=0.8)
        assert Counter(logs.splits)["train"] >= 30
        assert "uneven" in logs.notes[0]


def test_shares_must_leave_room_for_training(load):
    with pytest.raises(PairError, match="below 1"):
        load(many(1), validation_share=0.5, test_share=0.5)
