"""Estimates with bootstrap intervals, and the comparison of the arms of an A/B test.

Turns of one dialogue or group are not independent, so whole clusters are resampled.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, stdtrit
from scipy.stats import rankdata

from pair_agent.reward.text import Floats

Clusters = NDArray[Any]

FEWEST_CLUSTERS = 10
"""With fewer, even the size of chance cannot be told, and a figure has no interval."""
_RESAMPLES = 2000
_MOST_CLUSTERS = 2500
"""More are pooled. Pools are as independent as their clusters, so the interval is the same."""
SUCCESS = "success"


@dataclass(frozen=True)
class Estimate:
    """This is a value with its interval. NaN is unknown, and is null in JSON."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def text(self, style: str = ".3f") -> str:
        if math.isnan(self.value):
            return "n/a"
        interval = f" ({self.low:{style}} to {self.high:{style}})" if self.has_interval else ""
        return f"{self.value:{style}}{interval}"


def bootstrap(
    statistic: Callable[..., Floats], columns: Sequence[NDArray[Any]], clusters: Clusters, level: float = 0.95
) -> Estimate:
    """Estimate a `statistic` that takes the sum of each column, and also works on arrays of such sums."""
    members = np.unique(clusters, return_inverse=True)[1] % _MOST_CLUSTERS
    sums = np.stack([np.bincount(members, column) for column in columns])
    count = sums.shape[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(*sums.sum(1, dtype=float)))
        if count < FEWEST_CLUSTERS or not math.isfinite(value):
            return Estimate(value if math.isfinite(value) else math.nan)
        draws = statistic(*(sums @ _resample_counts(count)))
    # Plain percentiles are too narrow on few clusters. These are widened as Student's t is.
    tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, (1 - level) / 2))
    low, high = np.quantile(draws[np.isfinite(draws)], [tail, 1 - tail]).tolist()
    return Estimate(value, low, high)


def mean(values: Floats, clusters: Clusters, level: float = 0.95) -> Estimate:
    return bootstrap(np.divide, [values, np.ones(len(values))], clusters, level)


def slope(x: Floats, y: Floats, clusters: Clusters) -> Estimate:
    x, y = centred(x), centred(y)
    return bootstrap(np.divide, [x * y, x * x], clusters)


def correlation(x: Floats, y: Floats, clusters: Clusters) -> Estimate:
    x, y = centred(x), centred(y)
    return bootstrap(lambda xy, xx, yy: xy / np.sqrt(xx * yy), [x * y, x * x, y * y], clusters)


def spearman(x: Floats, y: Floats, clusters: Clusters) -> Estimate:
    return correlation(rankdata(x), rankdata(y), clusters)


def sample_factor(estimate: Estimate, effect: float, level: float = 0.95) -> float:
    """Return how many times the sample of `estimate` finds this effect 80% of the time, by an interval at its level."""
    z = ndtri((1 + level) / 2)
    standard_error = (estimate.high - estimate.low) / (2 * z)
    return ((z + ndtri(0.8)) * standard_error / effect) ** 2


def successes(outcomes: Floats) -> Floats:
    """Return 1 for each outcome above the middle of their range, and 0 for the others. NaN is unknown.

    Outcomes that never differ are all unknown, unless they are 0 or 1.
    """
    known = outcomes[np.isfinite(outcomes)]
    if np.isin(known, (0, 1)).all():
        return outcomes
    if not np.ptp(known):
        return np.full(len(outcomes), np.nan)
    return np.where(np.isfinite(outcomes), outcomes > (known.min() + known.max()) / 2, np.nan)


def outcome_style(outcomes: Floats) -> str:
    """Return the format for a mean outcome: a percentage if all lie from 0 to 1."""
    return ".2f" if ((outcomes < 0) | (outcomes > 1)).any() else ".0%"


def centred(values: Floats) -> Floats:
    """Subtract the mean. A constant gives exact zeros, as rounding errors could correlate."""
    return values - values.mean() if len(values) and np.ptp(values) else np.zeros(values.shape)


@lru_cache(maxsize=4)
def _resample_counts(clusters: int) -> Floats:
    """Return how often each cluster is drawn in each resample: (clusters, resamples)."""
    draws = np.random.default_rng(0).integers(clusters, size=(_RESAMPLES, clusters))
    cells = draws + clusters * np.arange(_RESAMPLES)[:, None]
    return np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape).T.astype(float)


class Conversation(NamedTuple):
    outcome: float | None
    turns: int
    measures: dict[str, float]
    weight: float = 1.0


class Arm(NamedTuple):
    name: str
    conversations: Sequence[Conversation]


@dataclass(frozen=True)
class ArmFigures:
    name: str
    conversations: int
    figures: dict[str, Estimate]
    less_a: dict[str, Estimate]
    """This holds each figure less that of the first arm."""


def compare(arms: Sequence[Arm], paired: bool) -> list[ArmFigures]:
    """Compare every arm with the first. If `paired`, the arms' conversations are with the same users, in one order."""
    conversations = [each for arm in arms for each in arm.conversations]
    outcomes = [each.outcome for each in conversations if each.outcome is not None]
    worst, best = (0, 1) if set(outcomes) <= {0, 1} else (min(outcomes), max(outcomes))
    measures = list(dict.fromkeys(name for each in conversations for name in each.measures))
    some_unknown = len(outcomes) < len(conversations)
    tables = [_weighted_columns(arm, measures, (worst + best) / 2, some_unknown) for arm in arms]
    results = []
    for arm, table in zip(arms, tables, strict=True):
        figures, differences = {}, {}
        for name, column in table.items():
            # A sample of all successes must not pass for certainty, so each arm gets a pseudo-success and -failure.
            pseudo = (worst, best) if name == SUCCESS else ()
            figures[name] = _weighted_estimate([column], [pseudo], paired)
            if table is not tables[0]:
                differences[name] = _weighted_estimate([column, tables[0][name]], [pseudo, pseudo[::-1]], paired)
        results.append(ArmFigures(arm.name, len(arm.conversations), figures, differences))
    return results


def still_needed(gain: Estimate, sample: int, smallest: float) -> int | None:
    """Return how much more of a `sample` finds this gain, or `smallest` if that is larger, with 80% power at 5%.

    It is 0 once the interval leaves out 0, and None if there is no interval to reckon from.
    """
    if not gain.has_interval:
        return None
    needed = math.ceil(sample * sample_factor(gain, max(abs(gain.value), smallest)))
    return 0 if gain.excludes_zero else max(0, needed - sample)


def _weighted_columns(arm: Arm, measures: list[str], pass_mark: float, with_coverage: bool) -> dict[str, Floats]:
    """Return each figure as (2, conversations): the weighted value, and the weight, which is 0 where it is unknown."""
    rows = arm.conversations
    outcomes = np.array([each.outcome for each in rows], float)
    turns = np.array([each.turns for each in rows], float)
    columns = {SUCCESS: outcomes, "turns": turns, "turns_per_success": np.where(outcomes > pass_mark, turns, np.nan)}
    if with_coverage:
        columns["outcome_known"] = np.isfinite(outcomes) * 1.0
    for name in measures:
        columns.setdefault(name, np.array([each.measures.get(name) for each in rows], float))
    weights = np.array([each.weight for each in rows])
    return {name: np.stack([np.nan_to_num(column), np.isfinite(column)]) * weights for name, column in columns.items()}


def _weighted_estimate(sides: list[Floats], pseudo: list[tuple[float, ...]], paired: bool) -> Estimate:
    """Estimate the mean of one side, or that less the mean of a second. `pseudo` values widen the interval only."""

    def statistic(total: Floats, weight: Floats, *other: Floats) -> Floats:
        return total / weight - (other[0] / other[1] if other else 0)

    known = min(np.count_nonzero(weights) for _, weights in sides)
    value = float(statistic(*np.concatenate([side.sum(1) for side in sides]))) if known else math.nan
    if known < FEWEST_CLUSTERS:
        return Estimate(value)
    sides = [
        np.hstack([side, np.array([values, np.ones(len(values))]) * side[1].max()])
        for side, values in zip(sides, pseudo, strict=True)
    ]
    if not paired and len(sides) == 2:  # then no conversation shares a cluster with one of the other arm
        first, second = sides
        sides = [np.hstack([first, 0 * second]), np.hstack([0 * first, second])]
    interval = bootstrap(statistic, list(np.vstack(sides)), np.arange(sides[0].shape[1]))
    return Estimate(value, interval.low, interval.high)
