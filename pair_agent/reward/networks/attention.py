"""Fusion by cross-attention: each candidate draws on the parts of its prefix that bear on it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEADS = 4


class CrossAttention(nn.Module):
    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, size) for _ in range(3))
        self.nothing = nn.Parameter(torch.zeros(1, 1, width))
        """Always there to attend to, as a prefix may be empty."""

    def forward(self, actions: Tensor, memory: Tensor, held: Tensor) -> Tensor:
        """(P, K, width), (P or 1, T, width), and which of the memory each prefix holds, (P, T) -> (P, K, size)."""
        memory = torch.cat([self.nothing.expand(len(memory), -1, -1), memory], 1)
        held = functional.pad(held, (1, 0), value=True).repeat_interleave(actions.shape[1], 0)
        # With one memory for all prefixes, their candidates are one long row of queries.
        queries, keys, values = (
            x.unflatten(2, (_HEADS, -1)).transpose(1, 2)
            for x in (
                self.query(actions.reshape(len(memory), -1, actions.shape[2])),
                self.key(memory),
                self.value(memory),
            )
        )
        mask = held.view(len(memory), 1, -1, memory.shape[1])
        drawn = functional.scaled_dot_product_attention(queries, keys, values, mask)
        return drawn.transpose(1, 2).reshape(*actions.shape[:2], -1)
