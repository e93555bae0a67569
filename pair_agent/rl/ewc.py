"""Elastic weight consolidation (Kirkpatrick et al. 2017), in its online form: one anchor and a summed Fisher."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class EWC(nn.Module):
    """This pulls each trainable parameter towards its value at the last `consolidate`, as hard as old tasks need.

    Frozen parameters are ignored, so with LoRA it costs two copies of the adapters. `state_dict` holds the Fisher,
    the anchor and the strength, and none of the model.
    """

    fisher: Tensor
    anchor: Tensor
    strength: Tensor

    def __init__(self, parameters: Iterable[Tensor], strength: float) -> None:
        super().__init__()
        self._guarded = [parameter for parameter in parameters if parameter.requires_grad]
        self.register_buffer("anchor", _flatten(self._guarded).detach())
        self.register_buffer("fisher", torch.zeros_like(self.anchor))
        self.register_buffer("strength", self.anchor.new_tensor(strength))

    def consolidate(self, log_likelihoods: Iterable[Tensor], decay: float = 1.0) -> None:
        """Add a task's diagonal Fisher to `decay` times the earlier ones, and anchor at the present weights.

        Each item belongs to ONE sample, as the square of a batch's gradient is not the mean of its samples' squares.
        Pass a generator, so that one graph is alive at a time. For the true Fisher, an item is one of:

        - the log-probability of an output drawn from the model itself, such as a sampled reply;
        - `categorical_terms` of a policy's distribution, which takes that expectation exactly;
        - the prediction of a regression model, whose unit Gaussian has the Fisher (d prediction / d weight)^2.
        """
        total, samples = torch.zeros_like(self.fisher), 0
        with torch.enable_grad():
            for terms in log_likelihoods:
                samples += 1
                for term in terms.reshape(-1):
                    gradients = torch.autograd.grad(term, self._guarded, retain_graph=True, materialize_grads=True)
                    total += _flatten(gradients).square()
        self.fisher.mul_(decay).add_(total / max(samples, 1))
        self.anchor.copy_(_flatten(self._guarded).detach())

    def penalty(self) -> Tensor:
        """Return the scalar to add to the loss: strength / 2 * sum of Fisher * (weight - anchor)^2."""
        return 0.5 * self.strength * (self.fisher * (_flatten(self._guarded) - self.anchor).square()).sum()


def categorical_terms(log_probs: Tensor) -> Tensor:
    """Return terms whose squared gradients sum to the Fisher of one distribution, E_a[(d log p(a))^2]: (actions,)."""
    return (0.5 * log_probs.detach()).exp() * log_probs


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1).float() for tensor in tensors])
