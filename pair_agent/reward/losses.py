"""The training objective."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pair_agent.reward.batch import Batch
from pair_agent.reward.network import Output

_ANSWER_WEIGHT, _ANCHOR_WEIGHT = 0.5, 0.3
_EXCLUDED = -1e4


class Losses(NamedTuple):
    fit: Tensor
    advantage: Tensor
    auxiliary: Tensor


def negatives_of(batch: Batch, device: torch.device) -> Tensor:
    """(P, A) Identical replies are never each other's negatives."""
    return torch.as_tensor(batch.candidates[: len(batch.ends), None] != batch.candidates, device=device)


def losses(output: Output, batch: Batch, targets: Tensor) -> Losses:
    """Means over the batch's P logged actions. `targets`, (P,), is NaN for those that teach the fit only."""
    negatives, logged = negatives_of(batch, targets.device), output.fit.diagonal()
    others = output.fit.masked_fill(~negatives, _EXCLUDED)
    # Each prefix must pick its action, and each action its prefix.
    rivals = torch.stack([others.logsumexp(1), others[:, : len(logged)].logsumexp(0)])
    fit = functional.softplus(rivals - logged).mean()

    errors = functional.smooth_l1_loss(output.advantage[:, 0], targets.nan_to_num(), reduction="none", beta=BETA)
    advantage = (errors * targets.isfinite()).sum() / targets.isfinite().sum().clamp_min(1)

    # A softmax ignores each prefix's offset. This term pins it, so that one calibration serves every prefix.
    anchor = functional.softplus(-logged).mean() + functional.softplus(others).sum() / negatives.sum().clamp_min(1)

    # What was heard right after an action answers it.
    heard = np.flatnonzero(batch.heard)
    followed = np.flatnonzero(np.isin(batch.ends + 1, heard) & (batch.ends + 1 < batch.starts[batch.dialogues + 1]))
    logits = output.answers[np.searchsorted(heard, batch.ends[followed] + 1), : len(batch.ends)]
    asked = torch.as_tensor(followed, device=targets.device)
    answer = functional.cross_entropy(logits, asked, reduction="sum") / max(1, len(followed))
    return Losses(fit, advantage, _ANCHOR_WEIGHT * anchor + _ANSWER_WEIGHT * answer)


BETA = 2.0
