import pytest
import torch

from pair_agent.grid.config import GridConfig
from pair_agent.grid.trainer import Trainer
from pair_agent.rl.ppo import categorical_kl


def test_the_count_bonus_prefers_new_cells_sums_to_zero_and_fades():
    trainer = Trainer(GridConfig(count_weight=0.3, num_envs=32, rollout_steps=1))
    rollout = trainer.collector.collect(trainer.policy, 0, 0, trainer.generator)
    place = rollout.next_states[0, :1].expand(32, -1)
    stay_stay_move = torch.stack([place, place, place + 1])
    steps = rollout._replace(next_states=stay_stay_move, rewards=torch.zeros(3, 32), ends=torch.zeros(3, 32).bool())
    first, again, elsewhere = trainer.exploration.bonus(steps, share_done=0)[:, 0].tolist()
    assert first == elsewhere == pytest.approx(again + 0.3 * (1 - 0.5**0.5))
    assert first + again + elsewhere == pytest.approx(0, abs=1e-6)
    assert not trainer.exploration.bonus(steps, share_done=0.5).any()


def test_parameter_noise_comes_to_move_the_policy_by_its_target():
    trainer = Trainer(GridConfig(noise_kl=0.05, num_envs=32))
    states, divergences = torch.from_numpy(trainer.collector.states), []
    clean = trainer.policy.log_probs(states).detach()
    for _ in range(200):
        with trainer.exploration.noisy_weights(states):
            divergences.append(categorical_kl(clean, trainer.policy.log_probs(states)).mean().item())
    assert torch.tensor(divergences[100:]).median() == pytest.approx(0.05, rel=0.5)
