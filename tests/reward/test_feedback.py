import numpy as np
import pytest

from pair_agent import BuildConfig, build_triples, load_logs, train
from pair_agent.reward import trainer
from pair_agent.reward.advantages import Feedback, peer_baselines, read_source
from pair_agent.reward.data import Turns
from tests.reward.shop import call, episode

WITHOUT_VECTORS = BuildConfig(estimator="moving-average")


def labels(*messages):
    return Feedback.of(load_logs([{"messages": list(messages)}]), BuildConfig()).labels


def user(text):
    return {"role": "user", "content": text}


def agent(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("reaction", "is_objection"),
    [
        ("No, that's wrong. I said the 14th.", 1),
        ("I already told you my postcode.", 1),
        ("This is useless, you are not helping at all.", 1),
        ("Let me speak to a human.", 1),
        ("Quiero cambiar mi vuelo del martes al jueves", 1),  # a repeated request, in any language
        ("Great, thank you.", 0),
        ("No thanks, that's all for today.", 0),
        ("It's the 14th, and my postcode is 10115.", 0),
    ],
)
def test_the_next_message_labels_the_reply_before_it(reaction, is_objection):
    opening = user("Quiero cambiar mi vuelo del martes al jueves")
    assert labels(opening, agent("Which day?"), user(reaction))["objection"].tolist() == [is_objection]


def test_a_complaint_that_opens_a_dialogue_is_not_the_greetings_fault():
    assert np.isnan(
        labels(agent("Hello!"), user("This is useless. Get me a human."), agent("Sorry."))["objection"]
    ).all()


def test_an_error_is_charged_to_its_call_or_to_the_text_that_a_tool_ran():
    error, result = {"role": "tool", "content": "Error: no"}, {"role": "tool", "content": "3"}
    found = labels(user("Go"), call("f"), error, call("g"), result, agent("SELEC 1"), error, agent("Done"))
    np.testing.assert_array_equal(found["tool_error"], [1, 0, 1, np.nan])


def test_triples_say_where_each_advantage_came_from():
    records = [episode(number) for number in range(60)]
    rows = list(build_triples([record | {"reward": record["id"] % 3 > 0} for record in records], WITHOUT_VECTORS))
    for row in rows:
        sources = row["advantage_sources"]
        assert sum(sources.values()) == pytest.approx(row["advantage"])
        assert (sources["tool_error"] < 0) == bool(row["failed_calls"])  # none of it goes back to earlier turns
    assert np.mean([row["advantage_sources"]["tool_error"] for row in rows]) == pytest.approx(0, abs=1e-6)


def test_a_failed_call_does_not_teach_the_fit(quick, tmp_path, monkeypatch):
    seen, compute_losses = [], trainer.compute_losses

    def watch(output, batch, kind):
        seen.extend(zip(batch.weights.tolist(), batch.targets.tolist(), strict=True))
        return compute_losses(output, batch, kind)

    monkeypatch.setattr(trainer, "compute_losses", watch)
    train([episode(number) for number in range(40)], tmp_path / "model", quick(epochs=1))
    assert {(weight, target < -1) for weight, target in seen} == {(0, True), (1, False)}


def test_costs_of_zero_leave_logs_without_outcomes_nothing_to_teach():
    turns = Turns.of(load_logs([episode(number) for number in range(40)]))
    assert read_source("main", turns, BuildConfig()).teaches_advantage
    assert not read_source("main", turns, BuildConfig(expert=True, error_cost=0)).teaches_advantage


def surprises(outcome_of):
    """Each run's outcome less its baseline, where every task is played twice by each of two models."""
    runs = [(task, model, trial) for task in range(30) for model in ("weak", "strong") for trial in range(2)]
    records = [{"group": f"t{t}", "model": m, "messages": [user(f"{t} {m} {n}"), agent("ok")]} for t, m, n in runs]
    outcomes = np.array([outcome_of(*run) for run in runs], float)
    return outcomes - outcomes.mean() - peer_baselines(Turns.of(load_logs(records)), outcomes)


def test_an_easy_task_and_a_strong_model_earn_nothing():
    assert np.abs(surprises(lambda task, model, trial: task % 2)).max() < 0.01
    assert np.abs(surprises(lambda task, model, trial: task % 2 + (model == "strong"))).max() < 0.05


def test_a_run_that_beats_its_peers_keeps_its_credit():
    left = surprises(lambda task, model, trial: task % 2 + 0.2 * trial)
    assert (left[1::2] - left[::2]).min() >= 0.2


@pytest.mark.parametrize(("with_outcomes", "with_targets"), [(40, 40), (4, 60)])
def test_dialogues_without_outcomes_do_not_dilute_enough_that_have_them(with_outcomes, with_targets):
    records = [episode(n, tasks=60) | ({"reward": n % 2} if n < with_outcomes else {}) for n in range(60)]
    rows = build_triples(records, WITHOUT_VECTORS)
    assert len({row["dialogue_id"] for row in rows if row["advantage"] is not None}) == with_targets
