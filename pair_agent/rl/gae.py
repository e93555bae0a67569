"""Generalised advantage estimation (Schulman et al. 2016)."""

import torch
from torch import Tensor


def gae(rewards: Tensor, values: Tensor, next_values: Tensor, ends: Tensor, gamma: float, lam: float) -> Tensor:
    """Return the advantages of ordered steps. Every tensor is (steps, ...), time first.

    `next_values` is the value of the state that each step reached: zero after a termination, the critic's estimate
    after a truncation. `ends` is true on an episode's last step, where credit stops flowing backwards.
    """
    advantages = rewards + gamma * next_values - values
    carry = gamma * lam * torch.logical_not(ends).to(advantages.dtype)
    for step in range(len(advantages) - 2, -1, -1):
        advantages[step] += carry[step] * advantages[step + 1]
    return advantages
