"""What a model does on held-out dialogues: its loss for early stopping, and its calibration."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, stdtrit
from torch import Tensor

from pair_agent.processes import Processes
from pair_agent.reward.advantages import Advantages
from pair_agent.reward.losses import fit_losses, label_losses, negative_mask
from pair_agent.reward.model import PairModel
from pair_agent.reward.sampler import BatchSpec
from pair_agent.reward.scoring import Calibration
from pair_agent.reward.text import Floats, Index

_FEWEST_CLUSTERS = 10
"""With fewer held-out dialogues or groups, even the size of chance cannot be told."""
_EXPLAINED_WORTH = 10
"""In early stopping, a hundredth of the advantage's variance is worth a tenth of a nat of fit."""


@dataclass(frozen=True)
class Validation:
    """These are a model's results on held-out batches. An array has one entry for each action, unless it says so."""

    dialogues: Index
    clusters: Index
    targets: Floats
    return_residuals: Floats
    fit_loss: Floats
    fit: Floats
    other_fit: Floats  # a sample of the logits of other logged replies, from similar dialogues
    selection: Floats  # the chance that the logged reply beats nine of those, for actions that have nine
    advantage: Floats
    novelty: Floats
    label_loss: Floats  # (actions, labels)
    label_hits: Floats  # (actions, labels) NaN where a turn has no such label

    @classmethod
    def of(
        cls,
        model: PairModel,
        specs: Sequence[BatchSpec],
        recompute: bool,
        processes: Processes,
        seconds: float = math.inf,
    ) -> "Validation":
        """Each process measures its share of the batches, or as many as it can in `seconds`."""
        deadline = time.monotonic() + seconds
        measured = []
        for index in processes.shard(range(len(specs))):
            measured.append((index, _measure(model, specs[index], recompute)))
            if time.monotonic() > deadline:
                break
        batches = [batch for _, batch in sorted(chain.from_iterable(processes.gather(measured)))]
        return cls(**{name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]})

    @property
    def explained(self) -> float:
        """Return the share of the targets' variance that the best positive multiple of the advantage explains."""
        known = np.isfinite(self.targets)
        predictions, targets = self.advantage[known], self.targets[known]
        if not (known.any() and np.ptp(predictions) and np.ptp(targets)):
            return 0.0
        return max(0.0, float(np.corrcoef(predictions, targets)[0, 1])) ** 2

    @property
    def loss(self) -> float:
        """An advantage that overfits costs nothing here, as calibration will shrink it: the fit may go on learning."""
        labels = self.label_loss.sum() / max(1, np.isfinite(self.label_hits).any(1).sum())
        return float(self.fit_loss.mean() + labels - _EXPLAINED_WORTH * self.explained)

    @property
    def dialogues_with_outcomes(self) -> int:
        return len(np.unique(self.dialogues[np.isfinite(self.return_residuals)]))

    def label_accuracies(self, names: Iterable[str]) -> dict[str, float]:
        columns = zip(names, self.label_hits.T, strict=True)
        return {name: float(np.nanmean(hits)) for name, hits in columns if np.isfinite(hits).any()}

    def calibrate(self, advantages: Advantages, held_out: bool) -> Calibration:
        """Fit the numbers of the score's formula. An advantage that no `held_out` dialogue checked is not trusted."""
        known = np.isfinite(self.return_residuals)
        clusters = self.clusters[known]
        if len(np.unique(clusters)) < _FEWEST_CLUSTERS and self.dialogues_with_outcomes >= 5 * _FEWEST_CLUSTERS:
            clusters = self.dialogues[known]  # a few large groups, such as customers, are no reason to ignore outcomes
        trust = estimate_trust(self.advantage[known], self.return_residuals[known], clusters) if held_out else 0
        slope, intercept = fit_platt(self.fit, self.other_fit)
        return Calibration(
            fit_slope=slope,
            fit_intercept=intercept,
            typical_fit=slope * np.median(self.fit) + intercept,
            trust=trust,
            advantage_mean=advantages.mean if trust else 0,
            advantage_scale=advantages.scale,
            novelty_mean=self.novelty.mean(),
            novelty_deviation=self.novelty.std() + 1e-2,
        )


@torch.no_grad()
def _measure(model: PairModel, spec: BatchSpec, recompute: bool) -> dict[str, NDArray[Any]]:
    """Return the fields of `Validation` for one batch."""
    batch, dataset = spec.build(), spec.sampler.dataset
    inputs, vectors = model.vectors_of(batch.inputs, recompute)
    output = model(inputs, batch.choices, vectors)
    negatives, labels = negative_mask(output.fit, inputs), model.labels(output)
    logged = slice(len(batch.actions))
    fit, others = output.fit[:, logged], negatives[:, logged]
    measured = {
        "fit_loss": fit_losses(output.fit, negatives),
        "fit": fit.diagonal(),
        "other_fit": fit[others][::7],
        "selection": _chance_to_beat_nine(fit, others),
        "advantage": output.advantage[:, 0],
        "novelty": model.novelty(inputs, batch.choices[:, :1], vectors)[:, 0],
        "label_loss": label_losses(labels, batch) if labels else fit[:, :0],
    }
    guesses = np.array([logits[:, 0].argmax(1).tolist() for logits in labels]).reshape(batch.labels.T.shape).T
    dialogues = dataset.turns.dialogue_of[batch.actions]
    return {name: values.double().cpu().numpy() for name, values in measured.items()} | {
        "dialogues": dataset.turns.logs.digests[dialogues].astype(np.int64),
        "clusters": dataset.turns.logs.clusters[dialogues].astype(np.int64),
        "targets": batch.targets,
        "return_residuals": dataset.advantages.return_residuals[batch.actions],
        "label_hits": np.where(batch.labels < 0, np.nan, guesses == batch.labels),
    }


def _chance_to_beat_nine(fit: Tensor, others: Tensor) -> Tensor:
    """Return the chance that nine of a row's `others`, drawn without replacement, are all below its diagonal."""
    beaten = ((fit < fit.diagonal()[:, None]) & others).sum(1, keepdim=True)
    rivals = others.sum(1, keepdim=True)
    drawn = torch.arange(9, device=fit.device)
    chances = ((beaten - drawn).clamp_min(0) / (rivals - drawn).clamp_min(1)).prod(1)
    return chances[rivals[:, 0] >= 9]


def fit_platt(logged: Floats, others: Floats) -> tuple[float, float]:
    """Return the slope and intercept that turn logits into the chance of being the logged reply, at even odds."""
    logits = np.concatenate([logged, others])
    labels = np.arange(len(logits)) < len(logged)
    weights = np.where(labels, 1, len(logged) / max(1, len(others)))

    def loss(line: Floats) -> tuple[float, Floats]:
        z = line[0] * logits + line[1]
        prior = line - (1, 0)  # it steadies a handful of turns
        residuals = weights * (expit(z) - labels)
        value = weights @ (np.logaddexp(0, z) - labels * z) + prior @ prior
        return value, np.array([residuals @ logits, residuals.sum()]) + 2 * prior

    slope, intercept = minimize(loss, (1.0, 0.0), jac=True, bounds=[(0.1, 3), (None, None)]).x
    return float(slope), float(intercept)


def estimate_trust(predictions: Floats, targets: Floats, clusters: Index) -> float:
    """Return the slope of held-out targets on predictions, shrunk to 0 as it comes within chance of 0."""
    if len(np.unique(clusters)) < _FEWEST_CLUSTERS or not np.ptp(predictions):
        return 0.0
    x, y = predictions - predictions.mean(), targets - targets.mean()
    slope = x @ y / (x @ x)
    if slope <= 0:
        return 0.0
    # Turns of one dialogue or group are not independent, so their errors are summed before they are squared.
    errors = np.bincount(np.unique(clusters, return_inverse=True)[1], x * (y - slope * x))
    variance = errors @ errors / (x @ x) ** 2 * len(errors) / (len(errors) - 1)
    critical_t = stdtrit(len(errors) - 1, 0.95)
    return float(min(slope, 1.5) * max(0, 1 - critical_t**2 * variance / slope**2))
