"""What a network does on held-out dialogues: its losses for early stopping, and its calibration."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, stdtrit

from pair_agent.reward.advantages import Advantages
from pair_agent.reward.calibration import Calibration
from pair_agent.reward.encoded import Floats, Turns
from pair_agent.reward.losses import losses, negatives_of
from pair_agent.reward.network import TurnWise
from pair_agent.reward.novelty import Novelty
from pair_agent.reward.sampler import Sampler
from pair_agent.reward.texts import Index

_FEWEST_CLUSTERS = 10
"""With fewer held-out dialogues or groups, even the size of chance cannot be told."""


@dataclass(frozen=True)
class Validation:
    """Each array has an entry for each action, but `other_fit`."""

    actions: Index
    fit_loss: Floats
    targets: Floats
    fit: Floats
    other_fit: Floats
    """The logits of other logged replies, from similar dialogues."""
    selection: Floats
    """The chance that the logged reply beats nine of those."""
    advantage: Floats
    novelty: Floats

    @classmethod
    @torch.no_grad()
    def of(cls, network: TurnWise, novelty: Novelty, sampler: Sampler, targets: Floats) -> "Validation":
        columns = defaultdict(list)
        for dialogues in sampler.plan(0):
            batch, actions, _ = example = sampler.example(dialogues, 0)
            logged = np.arange(len(actions))[:, None]
            output = network(batch, logged)
            device = output.fit.device
            loss = losses(output, example, torch.as_tensor(targets[actions], device=device).float())
            fit, others = output.fit[:, : len(actions)], negatives_of(batch, device)[:, : len(actions)]
            beaten = ((fit < fit.diagonal()[:, None]) & others).sum(1, keepdim=True)
            drawn = torch.arange(9, device=device)
            chances = (beaten - drawn).clamp_min(0) / (others.sum(1, keepdim=True) - drawn).clamp_min(1)
            parts = {
                "actions": torch.from_numpy(actions),
                "fit_loss": loss.fit.expand(len(actions)),
                "targets": torch.from_numpy(targets[actions]),
                "fit": fit.diagonal(),
                "other_fit": fit[others][::7],
                "selection": chances.prod(1)[others.sum(1) >= 9],
                "advantage": output.advantage[:, 0],
                "novelty": novelty(batch, logged)[:, 0],
            }
            for name, part in parts.items():
                columns[name].append(part.cpu().numpy().astype(int if name == "actions" else float))
        return cls(**{name: np.concatenate(parts) for name, parts in columns.items()})

    @property
    def explained(self) -> float:
        """The share of the targets' variance that the best positive multiple of the advantage explains."""
        known = np.isfinite(self.targets)
        x, y = self.advantage[known], self.targets[known]
        return max(0.0, float(np.corrcoef(x, y)[0, 1])) ** 2 if known.any() and np.ptp(x) and np.ptp(y) else 0.0

    def calibration(self, turns: Turns, advantages: Advantages, held_out: bool) -> Calibration:
        """An advantage that was not checked on `held_out` dialogues is not trusted at all."""
        surprises = advantages.surprises[self.actions]
        known = np.isfinite(surprises)
        clusters = turns.logs.clusters[turns.dialogue_of[self.actions[known]]].astype(np.int64)
        dialogues = turns.dialogue_of[self.actions[known]]
        if len(np.unique(clusters)) < _FEWEST_CLUSTERS and len(np.unique(dialogues)) >= 5 * _FEWEST_CLUSTERS:
            clusters = dialogues  # a few large groups, such as customers, are no reason to ignore every outcome
        trust = trust_in(self.advantage[known], surprises[known], clusters) if held_out else 0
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
