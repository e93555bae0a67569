"""The training objective. Each loss is a weighted mean over a batch's P logged actions."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pair_agent.reward.batch import Batch, on
from pair_agent.reward.networks.base import UNSCORED, Output
from pair_agent.reward.training.sampler import Example

WEIGHTS = {"fit": 1, "advantage": 16, "anchor": 0.3, "swap": 1, "answer": 1, "labels": 1}
BETA = 3.0
"""Smooth L1 turns linear at this many deviations. Sooner, and it would take rare successes for outliers."""


def losses(output: Output, labels: list[Tensor], example: Example, kind: str) -> dict[str, Tensor]:
    """The parts that WEIGHTS adds up. `labels` are the label heads' logits, and `kind` is smooth-l1 or mse."""
    batch, device = example.batch, output.fit.device
    negatives, logged = negatives_of(output.fit, batch), output.fit.diagonal()
    # A softmax ignores an offset. This term pins it, so that one calibration serves every prefix.
    anchor = (functional.softplus(output.fit) * negatives).sum() / negatives.sum().clamp_min(1)

    swapped = on(device, example.swapped)
    swaps = output.fit[swapped, len(batch.candidates) - len(swapped) :].diagonal()
    parts = {
        "fit": (fit_losses(output.fit, negatives) * on(device, example.weights).float()).mean(),
        "advantage": advantage_loss(output.advantage[:, 0], example, kind),
        "anchor": functional.softplus(-logged).mean() + anchor,
        "swap": functional.softplus(swaps - logged[swapped]).sum() / (len(swaps) + 5),  # a lone one weighs less
    }
    if output.answers is not None:
        parts["answer"] = _answer_loss(output.answers, batch)
    if labels:
        parts["labels"] = label_losses(labels, example).sum() / max(1, (example.labels >= 0).any(1).sum())
    return parts


def negatives_of(fit: Tensor, batch: Batch) -> Tensor:
    """(P, A) Identical replies are never each other's negatives."""
    return on(fit.device, batch.candidates[: len(batch.ends), None] != batch.candidates) & (fit > UNSCORED)


def fit_losses(fit: Tensor, negatives: Tensor) -> Tensor:
    """(P,) Each prefix must pick its action, and each action its prefix."""
    others = fit.masked_fill(~negatives, UNSCORED)
    rivals = torch.stack([others.logsumexp(1), others[:, : len(fit)].logsumexp(0)])
    return functional.softplus(rivals - fit.diagonal()).mean(0)


def advantage_loss(predictions: Tensor, example: Example, kind: str) -> Tensor:
    """MSE is scaled to equal Smooth L1 on small errors, so that the choice changes nothing but what outliers weigh."""
    weights = example.target_weights * np.isfinite(example.targets)
    targets, shares = (
        on(predictions.device, x).float() for x in (np.nan_to_num(example.targets), weights / (weights.sum() or 1))
    )
    if kind == "mse":
        return functional.mse_loss(predictions, targets, reduction="none") @ shares / (2 * BETA)
    return functional.smooth_l1_loss(predictions, targets, reduction="none", beta=BETA) @ shares


def label_losses(labels: list[Tensor], example: Example) -> Tensor:
    """(P, labels) 0 where a turn has no such label."""
    classes = on(labels[0].device, example.labels).T
    pairs = zip(labels, classes, strict=True)
    return torch.stack([functional.cross_entropy(x[:, 0], y, ignore_index=-1, reduction="none") for x, y in pairs], 1)


def _answer_loss(answers: Tensor, batch: Batch) -> Tensor:
    """What was heard right after an action answers it: that action and no other, and better than anything before."""
    heard = np.flatnonzero(batch.heard)
    actions = np.flatnonzero(np.isin(batch.ends + 1, heard) & (batch.ends + 1 < batch.starts[batch.dialogues + 1]))
    after = batch.ends[actions] + 1
    outside = (heard[:, None] < batch.starts[batch.dialogues[actions]]) | (heard[:, None] > after)
    asked, replies, excluded = (on(answers.device, x) for x in (actions, np.searchsorted(heard, after), outside))
    other_actions = answers[replies, : len(batch.ends)].logsumexp(1)
    earlier = answers[:, asked].masked_fill(excluded, UNSCORED).logsumexp(0)
    right = answers[replies, asked]
    return (0.5 * (other_actions - right) + earlier - right).sum() / max(1, len(asked))
