"""What a model does on held-out dialogues: its losses for early stopping, and its calibration."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, stdtrit

from pair_agent.processes import Processes
from pair_agent.reward.advantages import Advantages
from pair_agent.reward.calibration import Calibration
from pair_agent.reward.encoded import Floats
from pair_agent.reward.model import PairModel
from pair_agent.reward.texts import Index
from pair_agent.reward.training.losses import fit_losses, label_losses, negatives_of
from pair_agent.reward.training.sampler import Lesson

_FEWEST_CLUSTERS = 10
"""With fewer held-out dialogues or groups, even the size of chance cannot be told."""
_EXPLAINED_WORTH = 10
"""In early stopping, a hundredth of the advantage's variance is worth a tenth of a nat of fit."""


@dataclass(frozen=True)
class Validation:
    """Each array has an entry for each action, but `other_fit` and `selection`."""

    dialogues: Index
    clusters: Index
    targets: Floats
    surprises: Floats
    fit_loss: Floats
    fit: Floats
    other_fit: Floats
    """The logits of other logged replies, from similar dialogues."""
    selection: Floats
    """The chance that the logged reply beats nine of those."""
    advantage: Floats
    novelty: Floats
    label_loss: Floats
    label_hits: Floats
    """(actions, labels) NaN where a turn has no such label."""

    @classmethod
    def of(
        cls, model: PairModel, lessons: Sequence[Lesson], afresh: bool, processes: Processes, seconds: float = math.inf
    ) -> "Validation":
        """Each process takes its share of the lessons, or as many as it can in `seconds`."""
        deadline, parts = time.monotonic() + seconds, []
        for index in processes.shard(range(len(lessons))):
            parts.append((index, _measure(model, lessons[index], afresh)))
            if time.monotonic() > deadline:
                break
        rows = [row for _, row in sorted(part for parts in processes.gather(parts) for part in parts)]
        return cls(**{name: np.concatenate([row[name] for row in rows]) for name in rows[0]})

    @property
    def explained(self) -> float:
        """The share of the targets' variance that the best positive multiple of the advantage explains."""
        known = np.isfinite(self.targets)
        x, y = self.advantage[known], self.targets[known]
        return max(0.0, float(np.corrcoef(x, y)[0, 1])) ** 2 if known.any() and np.ptp(x) and np.ptp(y) else 0.0

    @property
    def loss(self) -> float:
        """An advantage that overfits costs nothing here, as calibration will shrink it: the fit may go on learning."""
        labels = self.label_loss.sum() / max(1, np.isfinite(self.label_hits).any(1).sum())
        return float(self.fit_loss.mean() + labels - _EXPLAINED_WORTH * self.explained)

    def calibration(self, advantages: Advantages, held_out: bool) -> Calibration:
        """An advantage that was not checked on `held_out` dialogues is not trusted at all."""
        known = np.isfinite(self.surprises)
        clusters, dialogues = self.clusters[known], self.dialogues[known]
        if len(np.unique(clusters)) < _FEWEST_CLUSTERS and len(np.unique(dialogues)) >= 5 * _FEWEST_CLUSTERS:
            clusters = dialogues  # a few large groups, such as customers, are no reason to ignore every outcome
        trust = trust_in(self.advantage[known], self.surprises[known], clusters) if held_out else 0
        slope, intercept = platt(self.fit, self.other_fit)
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
def _measure(model: PairModel, lesson: Lesson, afresh: bool) -> dict[str, NDArray[Any]]:
    example, course = lesson.example(), lesson.sampler.course
    batch, vectors = model.vectors_of(example.batch, afresh)
    output = model(batch, example.choices, vectors)
    negatives, labels = negatives_of(output.fit, batch), model.labels(output)
    fit, others = output.fit[:, : len(example.actions)], negatives[:, : len(example.actions)]
    beaten, rivals = ((fit < fit.diagonal()[:, None]) & others).sum(1, keepdim=True), others.sum(1, keepdim=True)
    drawn = torch.arange(9, device=fit.device)
    measured = {
        "fit_loss": fit_losses(output.fit, negatives),
        "fit": fit.diagonal(),
        "other_fit": fit[others][::7],
        "selection": ((beaten - drawn).clamp_min(0) / (rivals - drawn).clamp_min(1)).prod(1)[rivals[:, 0] >= 9],
        "advantage": output.advantage[:, 0],
        "novelty": model.novelty(batch, example.choices[:, :1], vectors)[:, 0],
        "label_loss": label_losses(labels, example) if labels else fit[:, :0],
    }
    guesses = np.array([logits[:, 0].argmax(1).tolist() for logits in labels]).reshape(example.labels.T.shape).T
    dialogues = course.turns.dialogue_of[example.actions]
    return {name: values.double().cpu().numpy() for name, values in measured.items()} | {
        "dialogues": course.turns.logs.digests[dialogues].astype(np.int64),
        "clusters": course.turns.logs.clusters[dialogues].astype(np.int64),
        "targets": example.targets,
        "surprises": course.advantages.surprises[example.actions],
        "label_hits": np.where(example.labels < 0, np.nan, guesses == example.labels),
    }


def platt(logged: Floats, others: Floats) -> tuple[float, float]:
    """The slope and intercept that turn logits into the chance of being the logged reply, at even odds."""
    logits = np.concatenate([logged, others])
    labels = np.arange(len(logits)) < len(logged)
    weights = np.where(labels, 1, len(logged) / max(1, len(others)))

    def loss(line: Floats) -> tuple[float, Floats]:
        z, prior = line[0] * logits + line[1], line - (1, 0)  # the prior steadies a handful of turns
        residuals = weights * (expit(z) - labels)
        value = weights @ (np.logaddexp(0, z) - labels * z) + prior @ prior
        return value, np.array([residuals @ logits, residuals.sum()]) + 2 * prior

    slope, intercept = minimize(loss, (1.0, 0.0), jac=True, bounds=[(0.1, 3), (None, None)]).x
    return float(slope), float(intercept)


def trust_in(predictions: Floats, targets: Floats, clusters: Index) -> float:
    """The slope of held-out targets on predictions, shrunk to 0 as it comes within chance of 0."""
    if len(np.unique(clusters)) < _FEWEST_CLUSTERS or not np.ptp(predictions):
        return 0.0
    x, y = predictions - predictions.mean(), targets - targets.mean()
    slope = x @ y / (x @ x)
    # Turns of one dialogue or group are not independent, so their errors are summed before they are squared.
    errors = np.bincount(np.unique(clusters, return_inverse=True)[1], x * (y - slope * x))
    variance = errors @ errors / (x @ x) ** 2 * len(errors) / (len(errors) - 1)
    return (
        float(min(slope, 1.5) * max(0, 1 - stdtrit(len(errors) - 1, 0.95) ** 2 * variance / slope**2))
        if slope > 0
        else 0.0
    )
