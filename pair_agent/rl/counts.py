"""The count-based exploration bonus 1 / sqrt(N(s)), over hashed states (Tang et al. 2017)."""

import torch
from torch import Tensor, nn

_PRIME = 2**31 - 1


class CountBonus(nn.Module):
    """Counts visits to integer vectors, over a whole run or, if `episodic`, within each environment's episode."""

    counts: Tensor
    multipliers: Tensor

    def __init__(self, features: int, num_envs: int, episodic: bool, generator: torch.Generator) -> None:
        super().__init__()
        self.episodic = episodic
        self.register_buffer("counts", torch.zeros((num_envs, 2**13) if episodic else (1, 2**21), dtype=torch.int32))
        self.register_buffer("multipliers", torch.randint(1, _PRIME, (features,), generator=generator))

    def forward(self, states: Tensor, ends: Tensor) -> Tensor:
        """Count ordered visits, and give their bonuses: (steps, envs, features), (steps, envs) -> (steps, envs)."""
        buckets = (states * self.multipliers).sum(-1) % _PRIME % self.counts.shape[1]
        tables = torch.arange(states.shape[1]) % len(self.counts)
        visits = torch.empty(buckets.shape)
        for step, bucket in enumerate(buckets):
            self.counts.index_put_((tables, bucket), self.counts.new_ones(()), accumulate=True)
            visits[step] = self.counts[tables, bucket]
            if self.episodic:
                self.counts.index_fill_(0, tables[ends[step]], 0)
        return visits.rsqrt()
