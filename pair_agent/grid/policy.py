"""The networks that GridWorld trains, and their optimiser."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from pair_agent.grid.config import GridConfig
from pair_agent.rl.modules import RunningNorm, mlp


class Policy(nn.Module):
    """The actor and the critic share no weights, so that each has its own learning rate."""

    def __init__(self, config: GridConfig, features: int, actions: int, generator: torch.Generator) -> None:
        super().__init__()
        self.features = features
        self.actions = actions
        widths = [features, *[config.width] * config.depth]
        # GridWorld's states are well scaled, and statistics that moved with the level would be one more way to forget.
        self.inputs = RunningNorm((features,)) if config.env else nn.Identity()
        self.actor = mlp([*widths, actions], generator, output_gain=0.01)
        self.critic = mlp([*widths, 1], generator)

    def log_probs(self, states: Tensor) -> Tensor:
        """Return each action's log-probability: (..., features) -> (..., actions)."""
        logits = self.actor(self.inputs(states))
        # With few actions, torch's softmax is many times faster along the first dimension than along the last.
        return logits.movedim(-1, 0).log_softmax(0).movedim(0, -1)

    def values(self, states: Tensor) -> Tensor:
        """Return each state's value: (..., features) -> (...)."""
        return self.critic(self.inputs(states)).squeeze(-1)

    @torch.inference_mode()
    def act(self, states: np.ndarray) -> np.ndarray:
        """Return the likeliest action in each state: (..., features) -> (...)."""
        return self.actor(self.inputs(torch.as_tensor(states, dtype=torch.float32))).numpy().argmax(-1)


class Optimiser:
    """This is torch's Adam, with each network's own learning rate and gradient clip.

    A network's weights become views of one vector, and their gradients of another, so that a step costs a few
    operations for each network, not for each layer. With plain Adam and `clip_grad_norm_`,
    training takes 11 to 14% longer.
    """

    def __init__(self, networks: Sequence[nn.Module], max_grad_norm: float) -> None:
        self.max_grad_norm = max_grad_norm
        self._gradients: list[Tensor] = []
        groups = []
        for network in networks:
            parameters = list(network.parameters())
            weights = parameters_to_vector(parameters).detach()
            vector_to_parameters(weights, parameters)
            weights.grad = gradient = torch.zeros_like(weights)
            for parameter, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = part.view_as(parameter)
            self._gradients.append(gradient)
            groups.append({"params": [weights]})
        self._adam = torch.optim.Adam(groups, eps=1e-5, fused=True)

    def set_learning_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._adam.param_groups, rates, strict=True):
            group["lr"] = rate

    def step(self, loss: Tensor) -> None:
        for gradient in self._gradients:
            gradient.zero_()
        loss.backward()
        for gradient in self._gradients:  # clipped apart, or a critic with large errors would stall the policy
            norm = gradient.norm().item()
            if norm > self.max_grad_norm:
                gradient.mul_(self.max_grad_norm / norm)
        self._adam.step()

    def state_dict(self) -> dict[str, Any]:
        return self._adam.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state)
