"""The small network from which policies, critics and RND are made."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn


def mlp(widths: Sequence[int], generator: torch.Generator, output_gain: float = 1.0) -> nn.Sequential:
    """ReLU layers from `widths[0]` inputs to `widths[-1]` outputs, initialised orthogonally from `generator` alone."""
    layers: list[nn.Module] = []
    for depth, (inputs, outputs) in enumerate(pairwise(widths), start=2):
        with torch.random.fork_rng(devices=[]):  # Linear's own initialisation would advance the global generator
            layer = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(layer.weight, output_gain if depth == len(widths) else math.sqrt(2), generator)
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])
