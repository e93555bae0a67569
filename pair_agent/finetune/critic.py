"""The critic, and the advantages of turns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from pair_agent.finetune.config import PpoConfig
from pair_agent.finetune.rollout import Rollout
from pair_agent.rl.gae import gae
from pair_agent.rl.mlp import mlp
from pair_agent.rl.ppo import value_loss

_WIDTH, _EPOCHS, _BATCHES = 128, 4, 8


class Critic:
    """An MLP on the policy's hidden state before a turn, and the turn's number. No gradient reaches the policy.

    It is small, so each process keeps an equal copy on the CPU and fits it to all the episodes.
    """

    def __init__(self, hidden_size: int, config: PpoConfig) -> None:
        self.config = config
        self.network = mlp([hidden_size + 1, _WIDTH, _WIDTH, 1], torch.Generator().manual_seed(config.seed), 0.01)
        self.optimiser = torch.optim.Adam(self.network.parameters(), config.critic_learning_rate)

    def learn(self, rollouts: Sequence[Rollout], rewards: Tensor) -> tuple[Tensor, float]:
        """The advantage of each of the rollouts' turns, (turns,), and the value loss. Then fit to their returns."""
        states = torch.stack([turn.state for rollout in rollouts for turn in rollout.turns])
        numbers = torch.cat([torch.arange(len(rollout.turns)) for rollout in rollouts])
        inputs = torch.cat([layer_norm(states, states.shape[1:]), numbers[:, None].log1p()], 1)
        ends = numbers.roll(-1) == 0  # the limit on turns is part of the task, so nothing follows it either
        with torch.no_grad():
            values = self.network(inputs).squeeze(1)
        advantages = gae(rewards, values, values.roll(-1) * ~ends, ends, self.config.gamma, self.config.gae_lambda)
        returns = values + advantages
        for _ in range(_EPOCHS):
            for batch in torch.randperm(len(inputs)).chunk(_BATCHES):
                self.optimiser.zero_grad()
                value_loss(self.network(inputs[batch]).squeeze(1), returns[batch]).mean().backward()
                self.optimiser.step()
        return advantages, value_loss(values, returns).mean().item()

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimiser": self.optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimiser.load_state_dict(state["optimiser"])
