"""Figures with intervals. Turns of one dialogue or group are not independent, so whole clusters are resampled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit
from scipy.stats import rankdata

from pair_agent.reward.text import Floats

FEWEST_CLUSTERS = 10
"""With fewer, even the size of chance cannot be told, and a figure has no interval."""
_RESAMPLES = 2000
_MOST_CLUSTERS = 2500
"""More are pooled. Pools are as independent as their clusters, so the interval is the same."""
Clusters = NDArray[Any]


@dataclass(frozen=True)
class Estimate:
    """NaN is unknown, and is null in JSON."""

    value: float
    low: float = math.nan
    high: float = math.nan

    def text(self, style: str = ".3f") -> str:
        if math.isnan(self.value):
            return "n/a"
        interval = "" if math.isnan(self.low) else f" ({self.low:{style}} to {self.high:{style}})"
        return f"{self.value:{style}}{interval}"


def bootstrap(
    statistic: Callable[..., Floats], columns: Sequence[NDArray[Any]], clusters: Clusters, level: float = 0.95
) -> Estimate:
    """`statistic` takes the sum of each column, and works on arrays of such sums."""
    members = np.unique(clusters, return_inverse=True)[1] % _MOST_CLUSTERS
    sums = np.stack([np.bincount(members, column) for column in columns])
    count = sums.shape[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(*sums.sum(1, dtype=float)))
        if count < FEWEST_CLUSTERS or not math.isfinite(value):
            return Estimate(value if math.isfinite(value) else math.nan)
        draws = statistic(*(sums @ _resamples(count)))
    # Plain percentiles are too narrow on few clusters. These are widened as Student's t is.
    tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, (1 - level) / 2))
    return Estimate(value, *np.quantile(draws[np.isfinite(draws)], [tail, 1 - tail]).tolist())


def mean(values: Floats, clusters: Clusters) -> Estimate:
    return bootstrap(np.divide, [values, np.ones(len(values))], clusters)


def slope(x: Floats, y: Floats, clusters: Clusters) -> Estimate:
    x, y = centred(x), centred(y)
    return bootstrap(np.divide, [x * y, x * x], clusters)


def correlation(x: Floats, y: Floats, clusters: Clusters) -> Estimate:
    x, y = centred(x), centred(y)
    return bootstrap(lambda xy, xx, yy: xy / np.sqrt(xx * yy), [x * y, x * x, y * y], clusters)


def spearman(x: Floats, y: Floats, clusters: Clusters) -> Estimate:
    return correlation(rankdata(x), rankdata(y), clusters)


def centred(values: Floats) -> Floats:
    """Exactly 0 for a constant, where subtracting the mean would leave rounding errors to correlate."""
    return values - values.mean() if len(values) and np.ptp(values) else np.zeros(values.shape)


@lru_cache(maxsize=4)
def _resamples(clusters: int) -> Floats:
    """(clusters, resamples) How often each is drawn."""
    draws = np.random.default_rng(0).integers(clusters, size=(_RESAMPLES, clusters))
    cells = draws + clusters * np.arange(_RESAMPLES)[:, None]
    return np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape).T.astype(float)
