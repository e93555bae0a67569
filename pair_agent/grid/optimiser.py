"""Adam for small networks, where calling an operation costs more than its arithmetic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


class Optimiser:
    """Gives each network its own learning rate and gradient clip.

    A network's weights become views of one vector, and their gradients of another, so that a step costs a few
    operations for each network, not for each layer.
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

    def set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._adam.param_groups, rates, strict=True):
            group["lr"] = rate

    def descend(self, loss: Tensor) -> None:
        for gradient in self._gradients:
            gradient.zero_()
        loss.backward()
        for gradient in self._gradients:  # clipped apart, or a critic with large errors would stall the policy
            if (norm := gradient.norm().item()) > self.max_grad_norm:
                gradient.mul_(self.max_grad_norm / norm)
        self._adam.step()

    def state_dict(self) -> dict[str, Any]:
        return self._adam.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state)
