import json
from pathlib import Path

import numpy as np
import pytest

from pair_agent import PairError, Reranker, TrainConfig, load_logs, train
from pair_agent.rerank.reranker import Request
from pair_agent.reward.io import load_importance
from tests.reward.conftest import ASKED, RECIPES, REPLIES

DESKS = ["Go north.", "Go south.", "Go east.", "Go west."]


@pytest.fixture(scope="module")
def flights(tmp_path_factory, desk, quick):
    folder = tmp_path_factory.mktemp("flights")
    (folder / "logs.json").write_text(json.dumps(desk(80, domain="flights")))
    train(folder / "logs.json", folder / "model", quick(width=48))
    return folder


def routing(goods):
    """Each kind of goods belongs to one desk, which nothing but the logs can tell."""
    return [
        {"messages": [{"role": "user", "content": f"{good} {n}"}, {"role": "assistant", "content": DESKS[index % 4]}]}
        for index, good in enumerate(goods.split())
        for n in range(12)
    ]


def routed(reranker, goods):
    """The share of the goods that go to their desk."""
    scores = reranker.score_many(([{"role": "user", "content": f"{good} 99"}], DESKS) for good in goods.split())
    return np.mean(np.argmax(scores, 1) == np.arange(len(scores)) % 4)


def test_an_update_learns_the_new_logs_and_ewc_and_replay_each_protect_the_old(tmp_path, trained, quick):
    old = "apple pear plum grape lemon melon peach cherry lime fig date mango"
    new = "dog cat cow horse sheep goat pig duck hen fox owl bee"
    (tmp_path / "old.json").write_text(json.dumps(routing(old)))
    small = {"expert": True, "epochs": 12, "batch_actions": 16}
    base = trained(routing(old), quick(**small), "base")
    small |= {"start_from": base.folder, "learning_rate": 0.15}  # steps long enough to forget in so few of them
    replay = TrainConfig.load(RECIPES / "train_update.yaml", ewc=0, replay=tmp_path / "old.json", **small)
    configs = {"neither": TrainConfig(ewc=0, **small), "ewc": TrainConfig(**small), "replay": replay}
    models = {name: trained(routing(new), config, name) for name, config in configs.items()}
    kept = {name: routed(model, old) for name, model in models.items()}
    assert min(kept["ewc"], kept["replay"]) > 0.9 > kept["neither"]
    assert min(routed(model, new) for model in models.values()) > 0.9 > routed(base, new)


def test_new_words_join_the_vocabulary_and_disturb_nothing_by_themselves(flights, trained, desk):
    base = Reranker.load(flights / "model")
    model = trained(desk(40, domain="hotels"), TrainConfig(start_from=base.folder, epochs=1, learning_rate=1e-12))
    model.model.calibration = base.model.calibration
    assert model.model.config.vocabulary_size > base.model.config.vocabulary_size
    assert model.score(ASKED, REPLIES) == pytest.approx(base.score(ASKED, REPLIES), abs=0.1)
    before, after = (load_importance(reranker.folder)["network.role"] for reranker in (base, model))
    assert (after >= before).all()
    assert after.sum() > before.sum() > 0


def test_a_small_update_without_outcomes_keeps_the_advantage_and_what_was_familiar(model_folder, reranker, trained):
    queries = [f"SELECT {column} FROM singer WHERE age > {age};" for column in ("name", "city") for age in range(15)]
    logs = [
        {"messages": [{"role": "user", "content": "Query it."}, {"role": "assistant", "content": q}]} for q in queries
    ]
    updated = trained(logs, TrainConfig(start_from=model_folder, expert=True, epochs=1))
    assert updated.model.calibration.trust == pytest.approx(reranker.model.calibration.trust)
    before, after = (
        [row.uncertainty for row in model.details(ASKED, [REPLIES[0], queries[0]])] for model in (reranker, updated)
    )
    assert max(after) < 0.5 < before[1]


def test_a_large_updates_quantiles_are_of_the_scores_that_it_gives(flights, trained, desk):
    records = desk(150, domain="hotels")
    model, logs = trained(records, TrainConfig(start_from=flights / "model", epochs=1)), load_logs(records)
    held_out = [dialogue for dialogue, split in zip(logs, logs.splits, strict=True) if split == "validation"]
    requests = [Request(each.messages[:at], [each.messages[at]]) for each in held_out for at in each.actions]
    scores = [details.score for [details] in model.details_many(requests)]
    assert model.score_quantiles == pytest.approx(np.quantile(scores, np.linspace(0, 1, 100)), abs=0.005)


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
def test_a_stored_model_can_be_updated_in_place_of_itself(tmp_path, desk, stored):
    train(desk(20), tmp_path, TrainConfig(start_from=Path(__file__).parent / stored, epochs=1))
    first = train(desk(20, seed=1), tmp_path, TrainConfig(start_from=tmp_path, epochs=1, tuning="lora", overwrite=True))
    assert first.training_dialogues > 40
    assert len(set(Reranker.load(tmp_path).score(ASKED, REPLIES))) == 3


def test_an_update_cannot_change_the_architecture(flights, tmp_path, pair):
    status, printed = pair("train", flights / "logs.json", "--from", flights / "model", "-o", tmp_path, "--width", 64)
    assert status == 1
    assert "keeps its model's --width, which is 48" in printed
    with pytest.raises(PairError, match="not a PAIR model"):
        train(flights / "logs.json", tmp_path, TrainConfig(start_from=flights))
