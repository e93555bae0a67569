"""Does a scorer put the right reply first? A tie counts as a share of a hit."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from pair_agent.evaluate.intervals import Clusters, Estimate, centred, mean, spearman
from pair_agent.evaluate.sample import Sample
from pair_agent.reward.ratings import Rating
from pair_agent.reward.text import Floats, Index

_MOST_RIVALS = 500


@dataclass(frozen=True)
class Agreement:
    """Of scores with ratings of single turns."""

    spearman: Estimate
    """Over all rated turns, where a scorer can also gain by telling good prefixes from bad."""
    spearman_within_prefix: Estimate
    pairwise_within_prefix: Estimate
    """How often the better rated of two replies scores higher. Each prefix counts once."""


def selection(scores: Floats, clusters: Clusters) -> Estimate:
    """How often the first of each row of `scores` is the highest."""
    best = scores == scores.max(1, keepdims=True)
    return mean(best[:, 0] / best.sum(1), clusters)


def ratings_of(sample: Sample, sheets: dict[int, Rating]) -> Floats:
    """Of each action, or NaN. They come from one source, the first that has any, as each has its own unit.

    Sheets; a triples file's advantages; turn rewards; the outcomes of dialogues that differ in their last reply only.
    """
    turns = sample.turns
    rated = np.array([sheets[key].value if key in sheets else np.nan for key in sample.keys.tolist()])
    for ratings in (rated, turns.given, turns.rewards):
        if np.isfinite(ratings).any():
            return ratings
    last = turns.action_starts[1:] - 1
    rated[last] = sample.logs.outcomes
    rivalled = rivals(sample.prefixes, sample.keys, rated)
    return np.where(np.isin(np.arange(len(rated)), np.concatenate([[], *rivalled])), rated, np.nan)


def rivals(prefixes: Clusters, replies: Clusters, ratings: Floats) -> list[Index]:
    """For each prefix that has different replies with different ratings, their rows."""
    rows = np.flatnonzero(np.isfinite(ratings))
    rows = rows[np.argsort(prefixes[rows], kind="stable")]
    groups = np.split(rows, np.unique(prefixes[rows], return_index=True)[1][1:])
    return [group[:_MOST_RIVALS] for group in groups if len(group) > 1 and _pairs(group, replies, ratings).any()]


def agreement(scores: Floats, ratings: Floats, groups: list[Index], replies: Clusters, clusters: Clusters) -> Agreement:
    """`groups` are the `rivals`."""
    correlations, accuracies = np.zeros((2, len(groups)))
    for index, group in enumerate(groups):
        x, y = centred(rankdata(scores[group])), centred(rankdata(ratings[group]))
        correlations[index] = x @ y / np.sqrt((x @ x) * (y @ y)) if x.any() else 0
        accuracies[index] = (1 + np.sign(x[:, None] - x)[_pairs(group, replies, ratings)].mean()) / 2
    rated, owners = np.isfinite(ratings), clusters[[group[0] for group in groups]]
    overall = spearman(scores[rated], ratings[rated], clusters[rated])
    return Agreement(overall, mean(correlations, owners), mean(accuracies, owners))


def _pairs(group: Index, replies: Clusters, ratings: Floats) -> np.ndarray:
    """(rivals, rivals) Whether the one is another reply than the other, and rated higher."""
    group = group[:_MOST_RIVALS]
    return (ratings[group, None] > ratings[group]) & (replies[group, None] != replies[group])
