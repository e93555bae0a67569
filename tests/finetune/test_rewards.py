import random
import re
from dataclasses import replace
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pair_agent import load_logs
from pair_agent.dialogue import Dialogue, Message
from pair_agent.envs.agents import customers, phrase, simulate
from pair_agent.envs.config import SimulateConfig
from pair_agent.finetune.config import PpoConfig
from pair_agent.finetune.rewards import HackingGuard, PairReward, turn_rewards, turn_scores
from pair_agent.finetune.run import ppo
from pair_agent.rl.modules import RunningNorm


def returns(reranker, policy, moves):
    """Of 40 customers who get `moves` and then the best ones, where the running statistics are those of `policy`."""
    norm = RunningNorm()
    seen = turn_scores(reranker, list(simulate(SimulateConfig(dialogues=40, agent=policy, seed=5))))
    norm.update(torch.tensor([score for row in seen for score in row]))
    bookings, rng = list(customers(SimulateConfig(dialogues=40, seed=6))), random.Random(0)
    for booking in bookings:
        script = iter(moves)
        while not booking.done:
            move = next(script, "best")
            booking.step(phrase(move, booking, random.Random(str(booking.missing)) if move == "best" else rng))
    scores = turn_scores(reranker, [booking.dialogue() for booking in bookings])
    paid = [turn_rewards(torch.zeros(len(row)), torch.tensor(row), norm, PpoConfig().pair_weight) for row in scores]
    return np.array([rewards.sum() + booking.success for rewards, booking in zip(paid, bookings, strict=True)])


@pytest.mark.parametrize("policy", ["random", "flawed", "oracle"])
def test_padding_a_dialogue_with_idle_turns_does_not_raise_its_return(reranker, policy):
    plain = returns(reranker, policy, [])
    for padding in (["idle"], ["best", "idle", "idle"], ["idle"] * 5):  # too little to lose any customer
        gains = returns(reranker, policy, padding) - plain
        # The later turns follow another prefix, so their scores move a little either way.
        assert gains.mean() < -0.05 and np.quantile(gains, 0.9) < 0


@pytest.mark.parametrize("move", ["farewell", "hand_off"])
def test_leaving_early_does_not_raise_the_return(reranker, move):
    assert (returns(reranker, "flawed", [move]) < returns(reranker, "flawed", [])).all()


@hypothesis.settings(max_examples=30, deadline=None, derandomize=True)
@given(*[st.lists(st.floats(-5, 5), min_size=1, max_size=20)] * 2)
def test_whatever_pair_thinks_of_them_further_turns_earn_nothing(seen, padding):
    (norm := RunningNorm()).update(torch.tensor(seen))
    assert (turn_rewards(torch.zeros(len(padding)), torch.tensor(padding), norm, 0.3) <= 0).all()


def test_the_reward_is_external_plus_lambda_times_pair_in_running_deviations():
    (norm := RunningNorm()).update(torch.tensor([-1.0, 3.0]))
    arguments = (torch.tensor([0.0, 1.0]), torch.tensor([3.0, -3.0]), norm, 0.25)
    assert turn_rewards(*arguments).tolist() == pytest.approx([0, 0.5])
    assert turn_rewards(*arguments, praise=True).tolist() == pytest.approx([0.25, 0.5])


def test_the_reward_function_takes_messages_or_text(taste):
    reward, order = PairReward(taste()), "A hot drink, please."
    as_text = reward([f"[User]: {order}", order], ["Some tea", "Some coffee"], completion_ids=None)
    replies = [[{"role": "assistant", "content": text}] for text in ("Some tea", "Some coffee")]
    assert reward([[{"role": "user", "content": order}]] * 2, replies) == pytest.approx(as_text)
    assert as_text[0] > as_text[1]


def test_the_documented_example_trains_trls_own_trainer(taste, waiter, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/ppo.md").read_text()
    (example,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "GRPOTrainer(" in block]
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/model").symlink_to(taste())
    (tmp_path / "runs/sft").symlink_to(waiter)
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    logged = names["trainer"].state.log_history[0]
    assert logged["rewards/pair/std"] > 0 and logged["grad_norm"] > 0


def test_a_deliberately_wrong_reward_model_trips_the_guard(settings, taste, history, tmp_path, capsys):
    summary = ppo(tmp_path, settings(pair=taste(wrong=True), pair_weight=2, pair_final_share=1, check_episodes=96))
    rows = history(tmp_path)
    tripped = next(row for row in rows if "guard" in row)
    assert (tripped["lambda"], rows[tripped["iteration"] + 1]["lambda"]) == (2, 1)
    assert "while true success fell" in tripped["guard"] and tripped["guard"] in capsys.readouterr().err
    assert rows[-1]["held_out"]["pair_score"] > rows[0]["held_out"]["pair_score"]
    # True success picks the checkpoint, so the hacked policy is not the result.
    assert summary.chosen_at_episodes == 0 and summary.success_after == summary.success_before > 0.15


def check(successes, scores):
    """100 dialogues whose turns each say their own score."""
    return [Dialogue("", tuple(Message("agent", str(s)) for s in scores), float(i < successes)) for i in range(100)]


def score(dialogues):
    return [[float(message.content) for message in dialogue.messages] for dialogue in dialogues]


@pytest.mark.parametrize(
    ("successes", "scores", "share"),
    [
        pytest.param(30, [0, 0], 0.5, id="higher scores, less success"),
        pytest.param(30, [-1.5], 0.5, id="a higher total by leaving early"),
        pytest.param(30, [-2, -2], 1, id="PAIR agrees that it is worse"),
        pytest.param(55, [0, 0], 1, id="a fall within chance"),
        pytest.param(90, [0, 0], 1, id="both rise"),
    ],
)
def test_it_trips_only_when_pair_and_success_part_ways(successes, scores, share):
    guard = HackingGuard()
    guard.check(check(60, [-1, -1]), score)
    assert bool(guard.check(check(successes, scores), score)) == (share < 1)
    assert guard.share == share


def test_the_best_checks_stalls_count_as_the_worst_outcome_known_by_now():
    guard, resumed = HackingGuard(), HackingGuard()
    guard.check(check(50, [-1]), score, range(50, 100))
    resumed.load_state_dict(guard.state_dict())
    failing = [replace(each, outcome=each.outcome or -1.0) for each in check(50, [0])]
    assert resumed.check(failing, score, (), -1.0) is None


def test_a_slow_decline_is_caught():
    guard = HackingGuard()
    reasons = [guard.check(check(80 - 5 * step, [step]), score) for step in range(4)]
    assert [bool(reason) for reason in reasons] == [False, False, False, True]


@pytest.mark.parametrize("is_noise", [True, False])
def test_a_refresh_must_hold_up_by_itself_however_good_the_old_model_was(is_noise, learner, taste, shop_logs):
    shaper, rng = learner(pair=taste(), pair_weight=1).shaper, random.Random(0)
    assert shaper.reranker.model.calibration.trust > 0
    logs = list(load_logs(shop_logs))
    shaper.recent = [replace(each, outcome=float(rng.random() < 0.5)) for each in logs] if is_noise else logs
    assert ("stays as it was" in shaper.refresh(1)) == is_noise
    assert (shaper.model == taste()) == is_noise
