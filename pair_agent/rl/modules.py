"""The small MLP from which policies and critics are made, and standardising by batch or running statistics."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

_EPSILON = 1e-8
_CLIP = 5.0


def mlp(widths: Sequence[int], generator: torch.Generator, output_gain: float = 1.0) -> nn.Sequential:
    """Make ReLU layers from `widths[0]` inputs to `widths[-1]` outputs, initialised orthogonally by `generator`."""
    layers: list[nn.Module] = []
    for depth, (inputs, outputs) in enumerate(pairwise(widths), start=2):
        with torch.random.fork_rng(devices=[]):  # Linear's own initialisation would advance the global generator
            layer = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(layer.weight, output_gain if depth == len(widths) else math.sqrt(2), generator)
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def standardise(values: Tensor) -> Tensor:
    """Shift and scale to mean 0 and deviation 1. Equal values, or a single one, become zeros."""
    return (values - values.mean()) / (values.std(correction=0) + _EPSILON)


class RunningNorm(nn.Module):
    """This standardises by the mean and variance of everything given to `update`. Until then it only clips."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Merge in a batch of (..., *shape), by the formula of Chan et al."""
        batch = values.reshape(-1, *self.mean.shape).double()
        if not len(batch):
            return
        self.count += len(batch)
        share = len(batch) / self.count
        shift = batch.mean(0) - self.mean
        self.mean += share * shift
        self.variance.lerp_(batch.var(0, correction=0), share).add_(share * (1 - share) * shift.square())

    def forward(self, values: Tensor) -> Tensor:
        scale = (self.variance + _EPSILON).rsqrt()
        return ((values - self.mean.to(values.dtype)) * scale.to(values.dtype)).clamp(-_CLIP, _CLIP)
