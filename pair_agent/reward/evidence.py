"""How far held-out data bears a prediction out. The score's weights and the verdict both come from here."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pair_agent.reward.text import Floats, Index

FEWEST_GROUPS = 6
"""With fewer independent groups, even the size of chance cannot be told."""
_CONFIDENCE = 0.99
_MAX_SLOPE = 1.5


class Evidence(NamedTuple):
    trust: float
    """This is the slope of the labels on the predictions, shrunk by its doubt. It is 0 if chance could explain it."""
    correlation: float
    groups: int


def weigh_evidence(predictions: Floats, labels: Floats, clusters: Index) -> Evidence:
    """Regress held-out labels on predictions. Rows whose label is NaN are left out."""
    known = np.isfinite(labels)
    names, group_of = np.unique(clusters[known], return_inverse=True)
    groups = len(names)
    if groups < FEWEST_GROUPS or not np.ptp(predictions[known]) or not np.ptp(labels[known]):
        return Evidence(0.0, 0.0, groups)
    x, y = predictions[known] - predictions[known].mean(), labels[known] - labels[known].mean()
    slope = x @ y / (x @ x)
    correlation = float(x @ y / np.sqrt((x @ x) * (y @ y)))
    # Turns of one dialogue or group are not independent, so their errors are summed before they are squared.
    errors = np.bincount(group_of, x * (y - slope * x))
    variance = errors @ errors / (x @ x) ** 2 * groups / (groups - 1)
    if slope <= stdtrit(groups - 1, _CONFIDENCE) * np.sqrt(variance):
        return Evidence(0.0, correlation, groups)
    return Evidence(float(min(slope, _MAX_SLOPE) * (1 - variance / slope**2)), correlation, groups)
