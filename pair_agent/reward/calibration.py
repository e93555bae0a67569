"""From the network's raw outputs to numbers that mean the same for every prefix."""

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from pair_agent.reward.encoded import Floats
from pair_agent.reward.texts import Index

FIT_WEIGHT = 0.3
FIT_SLACK = 1.0


class Details(dict[str, float]):
    """What the model makes of one candidate. It is a plain dict, whose keys are attributes too."""

    score: float
    """What candidates are ranked by. It compares the candidates of one prefix, and has no unit."""
    advantage: float
    """How much the reply is expected to change the outcome, in outcome units. 0 if the logs showed nothing."""
    fit: float
    """From 0 to 1. Above 0.5, it is more like what the logs say here than what they say in similar dialogues."""
    uncertainty: float
    """From 0 to 1. Near 0.1 for text like the logs', and above 0.5 for text that is unlike them."""

    FIELDS = ("score", "advantage", "fit", "uncertainty")

    def __getattr__(self, name: str) -> float:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Calibration(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    fit_slope: float
    fit_intercept: float
    trust: float
    """How much of the predicted advantage held up on held-out dialogues."""
    advantage_mean: float
    advantage_scale: float
    novelty_mean: float
    novelty_deviation: float

    def apply(self, fit: Tensor, advantage: Tensor, novelty: Tensor) -> Tensor:
        """The fields of `Details`, stacked on a new last axis."""
        logit, advantage = self.fit_slope * fit + self.fit_intercept, self.trust * advantage
        # The advantage was only ever shown logged replies, so its praise for a reply that is out of place is
        # discounted. A good fit earns next to nothing, as it would copy the logs' bad habits; a poor one costs.
        in_place = functional.logsigmoid(logit + FIT_SLACK)
        score = torch.minimum(advantage, advantage * in_place.exp()) + FIT_WEIGHT * in_place
        uncertainty = torch.sigmoid((novelty - self.novelty_mean) / self.novelty_deviation - 2)
        return torch.stack(
            [score, self.advantage_mean + self.advantage_scale * advantage, logit.sigmoid(), uncertainty], -1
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
    if len(np.unique(clusters)) < 3 or not np.ptp(predictions):
        return 0.0
    x, y = predictions - predictions.mean(), targets - targets.mean()
    slope = x @ y / (x @ x)
    # Turns of one dialogue or group are not independent, so their errors are summed before they are squared.
    errors = np.bincount(np.unique(clusters, return_inverse=True)[1], x * (y - slope * x))
    variance = errors @ errors / (x @ x) ** 2 * len(errors) / (len(errors) - 1)
    return float(min(slope, 1.5) * max(0, 1 - 2 * variance / slope**2)) if slope > 0 else 0.0
