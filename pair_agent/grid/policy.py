"""The networks that GridWorld trains."""

import numpy as np
import torch
from torch import Tensor, nn

from pair_agent.grid.config import GridConfig
from pair_agent.rl.mlp import mlp
from pair_agent.rl.normalise import RunningNorm


class Policy(nn.Module):
    """An actor and a critic that share no weights, so that each has its own learning rate."""

    def __init__(self, config: GridConfig, features: int, actions: int, generator: torch.Generator) -> None:
        super().__init__()
        self.features, self.actions = features, actions
        widths = [features, *[config.width] * config.depth]
        # GridWorld's states are well scaled, and statistics that moved with the level would be one more way to forget.
        self.inputs = RunningNorm((features,)) if config.env else nn.Identity()
        self.actor = mlp([*widths, actions], generator, output_gain=0.01)
        self.critic = mlp([*widths, 1], generator)

    def log_probs(self, states: Tensor) -> Tensor:
        """(..., features) -> (..., actions)."""
        logits = self.actor(self.inputs(states))
        # With few actions, torch's softmax is many times faster along the first dimension than along the last.
        return logits.movedim(-1, 0).log_softmax(0).movedim(0, -1)

    def values(self, states: Tensor) -> Tensor:
        """(..., features) -> (...)."""
        return self.critic(self.inputs(states)).squeeze(-1)

    @torch.inference_mode()
    def act(self, states: np.ndarray) -> np.ndarray:
        """The likeliest action in each state: (..., features) -> (...)."""
        return self.actor(self.inputs(torch.as_tensor(states, dtype=torch.float32))).numpy().argmax(-1)
