"""The training objective."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pair_agent.reward.batch import Batch
from pair_agent.reward.network import Output
from pair_agent.reward.sampler import Example

_BETA = 3.0
"""Smooth L1 turns linear at this many deviations. Sooner, and it would take rare successes for outliers."""
_EXCLUDED = -1e4


class Losses(NamedTuple):
    fit: Tensor
    advantage: Tensor
    anchor: Tensor
    swap: Tensor
    answer: Tensor

    @property
    def total(self) -> Tensor:
        return self.fit + 16 * self.advantage + 0.3 * self.anchor + self.swap + self.answer


def negatives_of(batch: Batch, device: torch.device) -> Tensor:
    """(P, A) Identical replies are never each other's negatives."""
    return torch.as_tensor(batch.candidates[: len(batch.ends), None] != batch.candidates, device=device)


def losses(output: Output, example: Example, targets: Tensor) -> Losses:
    """Means over the batch's P logged actions. `targets`, (P,), is NaN for those that teach the fit only."""
    batch = example.batch
    negatives, logged = negatives_of(batch, targets.device), output.fit.diagonal()
    others = output.fit.masked_fill(~negatives, _EXCLUDED)
    # Each prefix must pick its action, and each action its prefix.
    rivals = torch.stack([others.logsumexp(1), others[:, : len(logged)].logsumexp(0)])
    fit = functional.softplus(rivals - logged).mean()

    errors = functional.smooth_l1_loss(output.advantage[:, 0], targets.nan_to_num(), reduction="none", beta=_BETA)
    advantage = (errors * targets.isfinite()).sum() / targets.isfinite().sum().clamp_min(1)

    # A softmax ignores an offset. This term pins it, so that one calibration serves every prefix.
    anchor = functional.softplus(-logged).mean() + functional.softplus(others).sum() / negatives.sum().clamp_min(1)

    swaps = output.fit[example.swapped, len(batch.candidates) - len(example.swapped) :].diagonal()
    swap = functional.softplus(swaps - logged[example.swapped]).sum() / (len(swaps) + 5)  # a lone one weighs less

    return Losses(fit, advantage, anchor, swap, _answer_loss(output.answers, batch))


def _answer_loss(answers: Tensor, batch: Batch) -> Tensor:
    """What was heard right after an action answers it: that action and no other, and better than anything before."""
    heard = np.flatnonzero(batch.heard)
    asked = np.flatnonzero(np.isin(batch.ends + 1, heard) & (batch.ends + 1 < batch.starts[batch.dialogues + 1]))
    replies = np.searchsorted(heard, batch.ends[asked] + 1)
    so_far = (heard[:, None] >= batch.starts[batch.dialogues[asked]]) & (heard[:, None] <= batch.ends[asked] + 1)
    other_actions = answers[replies, : len(batch.ends)].logsumexp(1)
    earlier = answers[:, asked].masked_fill(~torch.as_tensor(so_far, device=answers.device), _EXCLUDED).logsumexp(0)
    right = answers[replies, asked]
    return (0.5 * (other_actions - right) + earlier - right).sum() / max(1, len(asked))
