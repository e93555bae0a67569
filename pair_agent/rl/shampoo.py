"""AdamW, with the steps of large matrices whitened as in one-sided Shampoo (Gupta et al. 2018).

The details that matter most, such as whether a date was given, are faint directions of the gradient. Whitening
gives them steps as large as the topic's. torch's Muon has the same aim, but is slower on a CPU.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pair_agent.processes import eigh

_MOMENTUM = 0.9
_REFRESH_STEPS = 60


class WhitenedAdamW(torch.optim.AdamW):
    """Parameter groups with `whiten=True` hold matrices, and take whitened steps. The others are plain AdamW."""

    def __init__(self, groups: Iterable[dict[str, Any]], learning_rate: float, weight_decay: float) -> None:
        super().__init__(groups, learning_rate, betas=(0.9, 0.98), weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"] if group.get("whiten") else ():
                if matrix.grad is not None:
                    self._whitened_step(matrix, group["lr"], group["weight_decay"])
                    matrix.grad = None  # so that AdamW passes over it
        super().step()

    def _whitened_step(self, matrix: Tensor, learning_rate: float, weight_decay: float) -> None:
        assert matrix.grad is not None
        weights, gradient = (matrix.T, matrix.grad.T) if matrix.shape[0] > matrix.shape[1] else (matrix, matrix.grad)
        state = self.state[matrix]
        if not state:
            state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(gradient), "moments": gradient @ gradient.T}
        step = int(state["step"])
        state["step"] += 1
        early = step < 3 * _REFRESH_STEPS  # when the gradient's directions still change fast
        if step % (2 if early else 4) == 0:
            state["moments"].addmm_(gradient, gradient.T, beta=0.9)
        if step % (_REFRESH_STEPS // 3 if early else _REFRESH_STEPS) == 0 or step < 10:
            sizes, axes = eigh(state["moments"])
            state["whitener"] = (axes * (sizes.clamp_min(0) + 1e-3 * sizes.mean() + 1e-20).rsqrt()) @ axes.T
        update = state["whitener"] @ gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        # The step is scaled to the size of one with orthonormal columns.
        update *= len(matrix) ** 0.5 / (update.norm() + 1e-9)
        weights.mul_(1 - learning_rate * weight_decay).sub_(update, alpha=learning_rate)
