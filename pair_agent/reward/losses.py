"""The training objective. Each loss is a weighted mean over a batch's P logged actions."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pair_agent.processes import to_device
from pair_agent.reward.data import Batch
from pair_agent.reward.networks import MASKED_LOGIT, NetworkOutput
from pair_agent.reward.sampler import TrainingBatch
from pair_agent.reward.text import Index

LOSS_WEIGHTS = {"fit": 1, "advantage": 16, "anchor": 0.3, "swap": 1, "answer": 1, "labels": 1}
BETA = 3.0
"""Smooth L1 turns linear at this many deviations. Sooner, and it would take rare successes for outliers."""


def compute_losses(output: NetworkOutput, labels: list[Tensor], batch: TrainingBatch, kind: str) -> dict[str, Tensor]:
    """Return the terms that LOSS_WEIGHTS adds up. `labels` are the heads' logits, and `kind` is smooth-l1 or mse."""
    negatives = negative_mask(output.fit, batch.inputs)
    weights = to_device(output.fit.device, batch.weights).float()
    terms = {
        "fit": (fit_losses(output.fit, negatives) * weights).mean(),
        "advantage": advantage_loss(output.advantage[:, 0], batch, kind),
        "anchor": _anchor_loss(output.fit, negatives, weights > 0),
        "swap": _swap_loss(output.fit, batch.swapped),
    }
    if output.answers is not None:
        terms["answer"] = _answer_loss(output.answers, batch.inputs)
    if labels:
        labelled = (batch.labels >= 0).any(1).sum()
        terms["labels"] = label_losses(labels, batch).sum() / max(1, labelled)
    return terms


def negative_mask(fit: Tensor, batch: Batch) -> Tensor:
    """Mark each prefix's negatives: (P, A). Identical replies are never each other's negatives."""
    return to_device(fit.device, batch.candidates[: len(batch.ends), None] != batch.candidates) & (fit > MASKED_LOGIT)


def fit_losses(fit: Tensor, negatives: Tensor) -> Tensor:
    """Return the contrastive losses, (P,): each prefix must pick its action, and each action its prefix."""
    others = fit.masked_fill(~negatives, MASKED_LOGIT)
    rivals = torch.stack([others.logsumexp(1), others[:, : len(fit)].logsumexp(0)])
    return functional.softplus(rivals - fit.diagonal()).mean(0)


def advantage_loss(predictions: Tensor, batch: TrainingBatch, kind: str) -> Tensor:
    """MSE is scaled to equal Smooth L1 on small errors, so that the choice changes nothing but what outliers weigh."""
    weights = batch.target_weights * np.isfinite(batch.targets)
    shares = to_device(predictions.device, weights / (weights.sum() or 1)).float()
    targets = to_device(predictions.device, np.nan_to_num(batch.targets)).float()
    if kind == "mse":
        return functional.mse_loss(predictions, targets, reduction="none") @ shares / (2 * BETA)
    return functional.smooth_l1_loss(predictions, targets, reduction="none", beta=BETA) @ shares


def label_losses(labels: list[Tensor], batch: TrainingBatch) -> Tensor:
    """Return the cross-entropies, (P, labels), which are 0 where a turn has no such label."""
    classes = to_device(labels[0].device, batch.labels).T
    pairs = zip(labels, classes, strict=True)
    return torch.stack([functional.cross_entropy(x[:, 0], y, ignore_index=-1, reduction="none") for x, y in pairs], 1)


def _anchor_loss(fit: Tensor, negatives: Tensor, belongs: Tensor) -> Tensor:
    """A softmax ignores an offset. This term pins it, so that one calibration serves every prefix."""
    of_negatives = (functional.softplus(fit) * negatives).sum() / negatives.sum().clamp_min(1)
    return (functional.softplus(-fit.diagonal()) * belongs).mean() + of_negatives


def _swap_loss(fit: Tensor, swapped: Index) -> Tensor:
    """Each logged action must beat its own near miss, which is among the last candidates."""
    prefixes = to_device(fit.device, swapped)
    near_misses = fit[prefixes, fit.shape[1] - len(prefixes) :].diagonal()
    losses = functional.softplus(near_misses - fit.diagonal()[prefixes])
    return losses.sum() / (len(losses) + 5)  # a lone one weighs less


def _answer_loss(answers: Tensor, batch: Batch) -> Tensor:
    """The observation right after an action answers that action and no other, and better than anything before."""
    observations = np.flatnonzero(batch.is_observation)
    following = batch.ends + 1
    answered = np.flatnonzero(np.isin(following, observations) & (following < batch.starts[batch.dialogues + 1]))
    following = following[answered]
    outside = (observations[:, None] < batch.starts[batch.dialogues[answered]]) | (observations[:, None] > following)

    actions = to_device(answers.device, answered)
    replies = to_device(answers.device, np.searchsorted(observations, following))
    over_actions = answers[replies, : len(batch.ends)].logsumexp(1)
    over_messages = answers[:, actions].masked_fill(to_device(answers.device, outside), MASKED_LOGIT).logsumexp(0)
    right = answers[replies, actions]
    return (0.5 * (over_actions - right) + over_messages - right).sum() / max(1, len(actions))
