"""Parameter-space noise (Plappert et al. 2018), whose scale adapts to its effect on the policy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class ParameterNoise(nn.Module):
    """Gaussian noise on weights, scaled so that the noisy policy stays about `target_kl` from the clean one."""

    scale: Tensor

    def __init__(self, parameters: Iterable[Tensor], target_kl: float) -> None:
        super().__init__()
        self._perturbed = list(parameters)
        self.target_kl = target_kl
        self.register_buffer("scale", torch.tensor(0.01))

    @contextmanager
    def applied(self, generator: torch.Generator) -> Iterator[None]:
        """Add one draw of noise for the length of the block, and keep whatever is learned inside it.

        Act and update in one block: the noisy policy is then on both sides of PPO's ratio.
        """
        draws = [self.scale * torch.randn(parameter.shape, generator=generator) for parameter in self._perturbed]
        self._shift(draws, 1)
        try:
            yield
        finally:
            self._shift(draws, -1)

    def adapt(self, kl: float) -> None:
        """Move the scale a little towards the target, given the divergence that the last draw caused."""
        self.scale *= 1.05 if kl < self.target_kl else 1 / 1.05

    @torch.no_grad()
    def _shift(self, draws: list[Tensor], sign: int) -> None:
        for parameter, draw in zip(self._perturbed, draws, strict=True):
            parameter.add_(draw, alpha=sign)
