"""One source of logs, with all that it teaches about each action."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from pair_agent.reward.advantages import Advantages, estimate
from pair_agent.reward.cache import VectorCache
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.encoded import Encoded, Floats, Turns, encode
from pair_agent.reward.grams import SHAPE_BITS
from pair_agent.reward.labels import Classes, class_indices
from pair_agent.reward.ratings import with_ratings
from pair_agent.reward.texts import Index, owners
from pair_agent.reward.training.negatives import Negatives

Purpose = Literal["main", "expert", "replay"]


@dataclass(frozen=True)
class Source:
    purpose: Purpose
    turns: Turns
    rewards: Floats


@dataclass(frozen=True)
class Course:
    purpose: Purpose
    encoded: Encoded
    negatives: Negatives
    advantages: Advantages
    weights: Floats
    labels: Index
    """(actions, labels)"""

    @classmethod
    def of(cls, source: Source, cache: VectorCache, classes: Classes, with_tokens: bool, config: TrainConfig) -> Self:
        turns, negatives = source.turns, Negatives.of(source.turns, config.seed)
        encoded = encode(turns, cache, negatives.junk + negatives.swaps, with_tokens)
        advantages = estimate(turns, source.rewards, lambda: encoded, config)
        if source.purpose == "main":
            advantages = with_ratings(turns, advantages, config.ratings)
        weights, labels = template_weights(encoded, config.template_damping), class_indices(turns, classes)
        return cls(source.purpose, encoded, negatives, advantages, weights, labels)

    @property
    def turns(self) -> Turns:
        return self.encoded.turns


def template_weights(encoded: Encoded, damping: float) -> Floats:
    """For each action, how often its template occurs, to the power of -damping, with a mean of 1.

    Replies have one template if they have the same words, numbers and names apart.
    """
    if not damping:
        return np.ones(len(encoded.turns.actions))
    texts, text_of = np.unique(encoded.rows[encoded.turns.actions], return_inverse=True)
    table, templates = encoded.table.take(texts), np.zeros(len(texts), np.int64)
    plain = table.grams % (1 << SHAPE_BITS) == 0
    np.add.at(templates, owners(table.offsets)[plain], table.grams[plain])
    _, template_of, counts = np.unique(templates[text_of], return_inverse=True, return_counts=True)
    weights = counts[template_of] ** -damping
    return weights / weights.mean()
