"""Tell refusals from answers, by a small classifier that is fitted to the examples in refusals.yaml.

The choice needs this only to count votes: refusals rarely repeat word for word, yet they all say one thing.
"""

import math
import re
from collections.abc import Sequence
from functools import cache
from importlib import resources
from itertools import pairwise

import numpy as np
import yaml

_OPENING_CHARACTERS = 160
"""A refusal comes at the start of a reply."""
_NEGATION = re.compile(r"\b(?:\w+n't|cannot|can not|will not|unable|never|no|non|não|ne|nicht|niet|не)\b")
_RIDGE = 0.3
_THRESHOLD = 0.1
"""Refusals are fitted to +1 and answers to -1. Text that is like neither counts as an answer."""


def is_refusal(text: str) -> bool:
    """Say whether a reply declines to help. Bad news, apologies and questions are answers."""
    return predict(_shipped_weights(), text)


def predict(weights: dict[str, float], text: str) -> bool:
    return sum(weights.get(feature, 0) * value for feature, value in _features(text).items()) > _THRESHOLD


def fit(refusals: Sequence[str], answers: Sequence[str]) -> dict[str, float]:
    """Fit a ridge regression in its dual form, and return the weight of each feature."""
    rows = [_features(text) for text in (*refusals, *answers)]
    columns = {feature: index for index, feature in enumerate(sorted(set().union(*rows)))}
    inputs = np.zeros((len(rows), len(columns)))
    for vector, row in zip(inputs, rows, strict=True):
        vector[[columns[feature] for feature in row]] = list(row.values())
    targets = [1.0] * len(refusals) + [-1.0] * len(answers)
    weights = np.linalg.solve(inputs @ inputs.T + _RIDGE * np.eye(len(rows)), targets) @ inputs
    return dict(zip(columns, weights.tolist(), strict=True))


def examples() -> dict[str, list[str]]:
    return yaml.safe_load(resources.files(__package__).joinpath("refusals.yaml").read_text(encoding="utf-8"))


@cache
def _shipped_weights() -> dict[str, float]:
    return fit(**examples())


def _features(text: str) -> dict[str, float]:
    """Return the words, word pairs and word stems of a text's opening, as a vector of length 1.

    Words that follow a negation in their clause are marked, so that "can help" and "cannot help" share nothing.
    """
    opening = _NEGATION.sub("not", text[:_OPENING_CHARACTERS].casefold().replace("’", "'"))
    words, is_negated = [], False
    for token in re.findall(r"[\u3040-\u9fff]|[\w']+|[.,;:!?]", opening):
        is_negated = token == "not" or (is_negated and token[0].isalnum())
        if token[0].isalnum() or token == "?":
            words.append(f"not_{token}" if is_negated else token)
    found = {"(bias)", *words, *(f"{first} {second}" for first, second in pairwise(words))}
    found |= {f"{word[: 9 if word.startswith('not_') else 5]}-" for word in words}
    return dict.fromkeys(found, 1 / math.sqrt(len(found)))
