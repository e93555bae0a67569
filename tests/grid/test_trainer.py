from itertools import pairwise
from pathlib import Path

import pytest
import torch

from pair_agent.grid import trainer as trainer_module
from pair_agent.grid.config import GridConfig
from pair_agent.grid.evaluate import evaluate, evaluate_gym_env
from pair_agent.grid.trainer import Trainer

RECIPES = Path(__file__).parents[2] / "recipes"
SMALL = {"size": 5, "max_steps": 10, "num_envs": 16, "rollout_steps": 8, "steps": 1280, "fisher_samples": 8}
TWO_TASKS = {"controls": ["normal", "reversed"], "curriculum": False, "scheduler": "fixed"}
AIDS = [{"count_weight": 0.3}, {"rnd_weight": 0.3}, {"epsilon_greedy": True}, {"noise_kl": 0.05}]


def trained(config):
    trainer, metrics = Trainer(config), []
    while not trainer.finished:
        metrics.append(trainer.step())
    return trainer, metrics


def measure(trainer, level=-1, episodes=500):
    return evaluate(trainer.policy.act, trainer.config, trainer.levels[level], episodes, seed=11)


def test_it_climbs_the_curriculum_and_solves_most_dense_maps():
    trainer, metrics = trained(GridConfig(steps=200_000))
    assert measure(trainer)["success"] > 0.9
    assert sorted({row["level"] for row in metrics}) == list(range(7))
    switches = [row for row, after in pairwise(metrics) if row["level"] != after["level"]]
    assert [list(row["suite"]) for row in switches] == [list("012345"[: count + 1]) for count in range(6)]


@pytest.mark.parametrize("aid", [{}, *AIDS])
def test_the_ratio_is_one_before_the_first_gradient_step(aid):
    _, metrics = trained(GridConfig(**SMALL, **aid))  # one epoch of one batch, so every step is a first one
    assert max(row["kl"] for row in metrics) < 1e-9


@pytest.mark.parametrize("option", [{}, *AIDS, {"ewc": True, "ewc_strength": 1}, {"replay": True}, {"seed": 1}])
def test_each_option_changes_what_is_learned(option):
    plain, changed = Trainer(GridConfig(**SMALL, **TWO_TASKS)), Trainer(GridConfig(**SMALL, **TWO_TASKS, **option))
    changed.policy.load_state_dict(plain.policy.state_dict())
    while not plain.finished:
        changed.generator.set_state(plain.generator.get_state())
        plain.step(), changed.step()
    assert torch.allclose(plain.policy.actor[-1].weight, changed.policy.actor[-1].weight, atol=1e-5) == (not option)


def test_epsilon_falls_over_the_exploring_share_of_the_run():
    _, metrics = trained(GridConfig(**SMALL, epsilon_greedy=True))
    assert [row["epsilon"] for row in metrics] == pytest.approx([0.4, 0.33, 0.26, 0.19, 0.12] + [0.05] * 5)


def test_a_cut_off_episode_bootstraps_from_its_last_state_and_a_goal_does_not(monkeypatch):
    trainer = Trainer(GridConfig(**SMALL | {"max_steps": 3}))
    rollout = trainer.collector.collect(trainer.policy, 0, 0, trainer.generator)
    expected = trainer.policy.values(rollout.next_states).detach().masked_fill(rollout.terminated, 0)
    given = []
    monkeypatch.setattr(trainer.collector, "collect", lambda *_: rollout)
    monkeypatch.setattr(trainer_module, "gae", lambda *arguments: given.extend(arguments) or arguments[0])
    trainer.step()
    cut_off = (rollout.ends & ~rollout.terminated)[:-1]
    assert cut_off.any() and rollout.terminated.any()
    assert not torch.equal(rollout.next_states[:-1][cut_off], rollout.states[1:][cut_off])
    torch.testing.assert_close(given[2], expected)


def test_a_fifth_of_each_batch_is_replayed_from_the_earlier_task():
    trainer, _ = trained(GridConfig(**SMALL, **TWO_TASKS, replay=True, replay_priorities=True))
    (draw,) = trainer.retention.draw(1, new_steps=128, level=1)
    assert draw.steps["states"][:, -2:].tolist() == [[1, 0]] * 32
    assert draw.weights.std() > 0


@pytest.mark.parametrize(("action", "verdict"), [("rollback", "rolled back"), ("report", "accepted")])
def test_a_policy_that_has_lost_an_earlier_level_is_caught(action, verdict):
    config = GridConfig(size=5, density=0.1, max_steps=20, steps=30_000, scheduler="fixed", on_regression=action)
    trainer, _ = trained(config)
    with torch.no_grad():
        trainer.policy.actor[-1].weight.neg_()
    report = trainer.retention.check(level=1, leaving=None)
    assert (report["regression"], report["dropped"]) == (verdict, [0])
    assert (measure(trainer, 0)["success"] > 0.8) == (action == "rollback")


@pytest.mark.slow
def test_the_default_recipe_reaches_its_goal():
    report = measure(trained(GridConfig())[0], episodes=5000)
    assert report["success"] >= 0.995
    assert report["spl"] >= 0.80


@pytest.mark.slow
def test_the_continual_recipe_keeps_the_first_task_which_plain_ppo_forgets():
    recipe = RECIPES / "grid_continual.yaml"
    kept, _ = trained(GridConfig.load(recipe))
    plain, metrics = trained(GridConfig.load(recipe, replay=False, ewc=False, on_regression="report"))
    assert max(row["suite"]["0"] for row in metrics if "suite" in row) > 0.9
    assert measure(plain, 0)["success"] < 0.6
    assert min(measure(kept, level)["success"] for level in range(3)) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("protection", ["replay", "ewc"])
def test_protecting_half_learned_levels_does_not_hold_the_curriculum_back(protection):
    trainer, _ = trained(GridConfig(steps=600_000, **{protection: True}))
    assert measure(trainer, episodes=2000)["success"] >= 0.985


@pytest.mark.slow
def test_it_balances_cartpole():
    trainer, _ = trained(GridConfig(env="CartPole-v1"))
    assert evaluate_gym_env(trainer.policy.act, "CartPole-v1", 20, seed=0)["return"] >= 475
