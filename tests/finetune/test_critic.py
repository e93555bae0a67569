import pytest
import torch

from pair_agent.finetune.config import PpoConfig
from pair_agent.finetune.critic import Critic
from pair_agent.finetune.rollout import Rollout
from pair_agent.finetune.sampling import Turn


def rollout(*states):
    return Rollout([], [Turn(0, [], torch.eye(4)[state]) for state in states], None, False)


def test_credit_flows_back_across_turns_and_never_across_episodes():
    critic = Critic(4, PpoConfig(gamma=0.9, gae_lambda=0.5))
    critic.network[-1].weight.data.zero_()
    critic.network[-1].bias.data.fill_(0.5)
    advantages, _ = critic.learn([rollout(0, 1), rollout(2), rollout(3)], torch.tensor([0.0, 1, 0, 2]))
    assert advantages.tolist() == pytest.approx([(0.9 * 0.5 - 0.5) + 0.45 * 0.5, 0.5, -0.5, 1.5])


def test_it_learns_what_each_state_is_worth():
    critic = Critic(4, PpoConfig())
    episodes, rewards = [rollout(0, 1), rollout(2, 3)] * 4, torch.tensor([0.0, 1, 0, -1] * 4)
    results = [critic.learn(episodes, rewards) for _ in range(10)]
    assert results[0][0].abs().min() > 0.4
    assert results[-1][0].abs().max() < 0.05
