import random

import numpy as np
import pytest

from pair_agent import BuildConfig, PairError, build_triples
from pair_agent.reward.advantages import step_rewards, winsorize
from pair_agent.reward.data import VectorCache, encode, read_turns
from pair_agent.reward.defaults import load_encoder
from pair_agent.reward.regression import FOLDS, PrefixFeatures, cross_fit


def record(number, outcome, replies=("first", "second"), opening="hello"):
    messages = [{"role": "user", "content": f"{opening} {number}"}]
    for reply in replies:
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "ok"}]
    return {"id": str(number), "reward": outcome, "messages": messages}


def decided_by_first_reply(count):
    """Hard cases fail more often whatever the agent does. Of three replies, only the first matters."""
    rng = random.Random(0)
    for number in range(count):
        hard, helps = rng.random() < 0.5, rng.random() < 0.5
        replies = ["refund offered" if helps else "complaint ignored", *rng.choices(["well", "right"], k=2)]
        outcome = int(rng.random() < 0.35 + 0.6 * helps - 0.3 * hard)
        yield record(number, outcome, replies, "angry furious lawyer" if hard else "small easy question")


def in_outcome_units(triples):
    return triples.advantages.targets * triples.advantages.scale + triples.advantages.mean


@pytest.mark.parametrize("estimator", ["gae", "monte-carlo", "moving-average", "fqe"])
def test_each_estimator_credits_the_reply_that_decided_the_outcome(tiny_encoder, estimator):
    triples = build_triples(decided_by_first_reply(1000), BuildConfig(encoder=tiny_encoder, estimator=estimator))
    rows, advantages = list(triples), in_outcome_units(triples)
    actions, training = np.array([row["action"] for row in rows]), np.array([row["split"] == "train" for row in rows])
    gain = advantages[actions == "refund offered"].mean() - advantages[actions == "complaint ignored"].mean()
    assert gain == pytest.approx(0.6, abs=0.1)
    assert abs(advantages[actions == "well"].mean() - advantages[actions == "right"].mean()) < 0.07
    assert triples.advantages.targets[training].mean() == pytest.approx(0, abs=1e-9)
    assert triples.advantages.targets[training].std() == pytest.approx(1)


def test_a_learned_baseline_does_not_blame_the_agent_for_hard_cases(tiny_encoder):
    def blame(estimator):
        triples = build_triples(decided_by_first_reply(1000), BuildConfig(encoder=tiny_encoder, estimator=estimator))
        hard = np.array(["angry" in row["prefix"] for row in triples])
        return in_outcome_units(triples)[~hard].mean() - in_outcome_units(triples)[hard].mean()

    assert blame("moving-average") > 0.2
    assert abs(blame("monte-carlo")) < 0.07


@pytest.mark.parametrize("q", [False, True])
def test_no_dialogue_is_judged_by_a_model_that_saw_its_group_or_a_held_out_outcome(tiny_encoder, q):
    config = BuildConfig(encoder=tiny_encoder)
    turns = read_turns([row | {"group": int(row["id"]) // 3} for row in decided_by_first_reply(300)], config)
    encoded = encode(turns, VectorCache(load_encoder(config, turns.logs), None))
    features = PrefixFeatures(encoded, np.random.default_rng(0))

    def values(flipped):
        returns = np.where(flipped, 1 - turns.logs.outcomes, turns.logs.outcomes)[turns.dialogue_of]
        return cross_fit(features, returns * (np.arange(len(returns)) % 3 == 2), returns, 1.0, q)

    group = turns.logs.clusters == turns.logs.clusters[turns.split("train")[0]]
    before, after, own = values(False), values(group), group[turns.dialogue_of]
    assert group.sum() == 3
    assert np.array_equal(before[own], after[own])
    assert (before != after).mean() > 0.5 * (FOLDS - 1) / FOLDS
    assert np.array_equal(before, values(turns.logs.splits != "train"))


def test_turn_rewards_and_the_discount_enter_the_return():
    logs = [record(0, 0), record(1, 1)]
    logs[1]["messages"][1]["reward"] = 0.25
    triples = build_triples(logs, BuildConfig(estimator="moving-average", gamma=0.5, validation_share=0, test_share=0))
    assert in_outcome_units(triples) == pytest.approx([0, 0, 0.25 + 0.5 * 1, 1])


def test_advantages_do_not_depend_on_the_scale_of_the_ratings(tiny_encoder):
    config, logs = BuildConfig(encoder=tiny_encoder, gamma=0.9), list(decided_by_first_reply(100))
    rated = [row | {"reward": 4 * row["reward"] - 2} for row in logs]
    assert build_triples(rated, config).advantages.targets == pytest.approx(
        build_triples(logs, config).advantages.targets, abs=1e-4
    )


def test_trimming_pulls_in_a_wild_value_and_leaves_the_rest():
    values = np.append(np.random.default_rng(0).normal(size=500), [1e6, np.nan])
    trimmed = winsorize(values)
    assert np.array_equal(trimmed[:500], values[:500])
    assert 3 < trimmed[500] < 10
    assert np.isnan(trimmed[501])


@pytest.mark.parametrize(("successes", "noise"), [(1, 0), (10, 0), (5, 0.01)])
def test_trimming_keeps_rare_successes_whole(successes, noise):
    values = np.append(np.random.default_rng(0).normal(size=2000) * noise, np.ones(successes))
    assert winsorize(values) == pytest.approx(values)


def test_dialogues_without_an_outcome_get_no_advantage(tiny_encoder, capsys):
    logs = [record(number, [0, 1, None][number % 3]) for number in range(60)]
    for row in build_triples(logs, BuildConfig(encoder=tiny_encoder)):
        assert (row["advantage"] is None) == (int(row["dialogue_id"]) % 3 == 2)
    assert "20 of 60 dialogues have no outcome" in capsys.readouterr().err


@pytest.mark.parametrize(("outcome", "expert"), [(1, False), (True, False), (None, True)])
def test_demonstrations_teach_the_fit_only_and_the_user_is_told(outcome, expert, capsys):
    triples = build_triples([record(number, outcome) for number in range(9)], BuildConfig(expert=expert))
    assert [row["advantage"] for row in triples] == [None] * 18
    assert "expert demonstrations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("outcome", "expert", "cause"), [(0, False, "failed"), (0, True, "failed"), (None, False, "--expert")]
)
def test_logs_that_show_no_good_reply_are_refused(outcome, expert, cause):
    config = BuildConfig(expert=expert)
    with pytest.raises(PairError, match=cause):
        step_rewards(read_turns([record(number, outcome) for number in range(9)], config), config)
