import json

import pytest

from pair_agent import PairError, Reranker, TrainConfig, build_triples, load_logs, train
from pair_agent.envs.agents import customers, oracle_choice, play, reranked_by
from pair_agent.envs.config import SimulateConfig
from pair_agent.reward.trainer import Trainer

ASKED = [{"role": "user", "content": "I need to book a flight. I'm flying to Oslo."}]
REPLIES = ["What date do you fly?", "Where are you flying to?", "Glad I could help, bye!"]


def share_of_gain(reranker, agent, **test):
    config = SimulateConfig(dialogues=300, seed=9, **test)
    first, ours, oracle = (
        play(list(customers(config)), agent, choose, n)
        for choose, n in ((oracle_choice, 1), (reranked_by(reranker), 5), (oracle_choice, 5))
    )
    return (ours - first) / (oracle - first)


def test_reranking_gains_most_of_what_an_oracle_does(reranker):
    assert share_of_gain(reranker, "flawed") > 0.7


@pytest.mark.slow
def test_5000_random_logs_give_three_quarters_of_the_oracles_gain_in_unseen_phrasings(tmp_path, desk):
    train(desk(5000, agent="random"), tmp_path / "model")
    assert share_of_gain(Reranker.load(tmp_path / "model"), "random", unseen=True) >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["random", "flawed"])
def test_200_logs_do_no_harm(tmp_path, desk, agent):
    train(desk(200, agent=agent), tmp_path / "model")
    assert share_of_gain(Reranker.load(tmp_path / "model"), agent, unseen=True) > -0.02


def test_equal_seeds_give_equal_models(tmp_path, desk, quick):
    for name, seed in (("one", 1), ("same", 1), ("other", 2)):
        train(desk(40), tmp_path / name, quick(seed=seed))
    one, same, other = ((tmp_path / name / "pair.safetensors").read_bytes() for name in ("one", "same", "other"))
    assert one == same != other


def test_training_on_built_triples_equals_training_on_their_logs(tmp_path, desk, quick):
    logs = [row | {"messages": row["messages"][:-1]} for row in desk(60)]  # triples hold nothing after the last action
    build_triples(logs, quick()).write(tmp_path / "triples.jsonl")
    train(logs, tmp_path / "logs", quick())
    train(tmp_path / "triples.jsonl", tmp_path / "triples", quick())
    one, two = (Reranker.load(tmp_path / name).details(ASKED, REPLIES) for name in ("logs", "triples"))
    assert [row.fit for row in one] == pytest.approx([row.fit for row in two], abs=0.01)


def test_a_users_own_triples_teach_a_preference_in_their_units(tmp_path, quick):
    rows = [
        {
            "prefix": f"[User]: Parcel {number} is {state}.",
            "action": action,
            "advantage": 10 * (action == right),
            "split": "train",
        }
        for number in range(150)
        for state, right in (("lost", "I will refund you."), ("late", "Please wait a day."))
        for action in ("I will refund you.", "Please wait a day.")
    ]
    train(rows, tmp_path / "model", quick(epochs=10))
    reranker = Reranker.load(tmp_path / "model")
    for state, sign in (("lost", 1), ("late", -1)):
        prefix = [{"role": "user", "content": f"Parcel 999 is {state}."}]
        refund, wait = reranker.details(prefix, ["I will refund you.", "Please wait a day."])
        assert sign * (refund.score - wait.score) > 0
        assert sign * (refund.advantage - wait.advantage) == pytest.approx(10, abs=2)


def test_demonstrations_give_a_model_that_ranks_by_fit(tmp_path, desk, quick):
    summary = train(desk(600, agent="oracle"), tmp_path / "model", quick(epochs=10, width=64))
    details = Reranker.load(tmp_path / "model").details(ASKED, REPLIES[:2])
    assert summary.trust is None
    assert [row.advantage for row in details] == [0, 0]
    assert details[0].score > details[1].score


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_handful_of_dialogues_gives_a_model_that_claims_no_advantage(tmp_path, desk, quick, count):
    logs = [row | {"reward": 1 - number % 2} for number, row in enumerate(desk(count))]
    assert not train(logs, tmp_path / "model", quick()).trust
    assert len(set(Reranker.load(tmp_path / "model").score(ASKED, REPLIES))) == 3


def test_training_stops_early_and_keeps_its_best_epoch(tmp_path, desk, quick, monkeypatch):
    validated, validate = [], Trainer.validate

    def spy(self, specs, recompute):
        validation = validate(self, specs, recompute)
        validated.append((validation.half(chooses_epoch=True).loss, self.model.network.role.detach().clone()))
        return validation

    monkeypatch.setattr(Trainer, "validate", spy)
    train(desk(60, agent="random"), tmp_path, quick(epochs=60, patience=2, learning_rate=0.02))
    losses, weights = zip(*validated[:-1], strict=True)  # the last validation is for the calibration
    best, saved = losses.index(min(losses)), Reranker.load(tmp_path, "cpu").model.network.role
    assert best + 1 + 2 == len(losses) < 60
    assert saved.equal(weights[best].cpu())
    assert not saved.equal(weights[-1].cpu())


def test_a_model_folder_holds_no_pickle_and_no_text_from_the_logs(tmp_path, desk, quick):
    logs = desk(30)
    for row in logs:
        row["id"] += "zyxwell"
        row["messages"][0]["content"] += " My name is Zyxwell."
    train(logs, tmp_path / "model", quick())
    files = [path for path in (tmp_path / "model").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} <= {".json", ".jsonl", ".md", ".safetensors", ".yaml"}
    assert not any(b"zyxwell" in path.read_bytes().lower() for path in files)


def test_nothing_is_overwritten_unasked(tmp_path, desk, quick):
    train(desk(20), tmp_path / "model", quick())
    with pytest.raises(PairError, match="--overwrite"):
        train(desk(20), tmp_path / "model", quick())
    (tmp_path / "model" / "notes.txt").write_text("mine")
    train(desk(20), tmp_path / "model", quick(overwrite=True, seed=5))
    assert TrainConfig.load(tmp_path / "model" / "settings.yaml").seed == 5
    assert (tmp_path / "model" / "notes.txt").read_text() == "mine"
    with pytest.raises(PairError, match="not a PAIR model"):
        train(desk(20), tmp_path, quick(overwrite=True))


def test_a_model_can_be_saved_in_the_working_directory_or_among_its_logs(tmp_path, desk, quick, monkeypatch):
    (tmp_path / "logs.json").write_text(json.dumps(desk(20)))
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path / "model")
    train(tmp_path, ".", quick())
    assert len(Reranker.load(".").score(ASKED, REPLIES)) == 3
    assert len(load_logs(tmp_path)) == 20
    assert len({path.stat().st_mode for path in (tmp_path / "model").rglob("*.*")}) == 1
