"""What followed each action: a tool's error, or a user's objection.

These are labels for training. They are never inputs, as nothing has followed a candidate when it is scored.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file
from scipy.special import expit

from pair_agent.dialogue import Message, answered_calls
from pair_agent.logs.corpus import Logs
from pair_agent.progress import say
from pair_agent.reward.config import BuildConfig
from pair_agent.reward.linear import LinearModel
from pair_agent.reward.text import SHAPE_BITS, Floats, Index, hash_grams
from pair_agent.starter import REACTIONS

OBJECTION_THRESHOLD = 0.5
_REPEATED_GRAMS, _REPEATED_SHARE = 9, 0.75
"""A message of about five words or more repeats the user's last one if they share this much of their grams."""
_MAX_CHARACTERS = 2000
_FEWEST_EVENTS, _LEAST_SHARE = 10, 0.01


class Feedback(NamedTuple):
    labels: dict[str, Floats]
    """By kind, each action has 1 for bad news, 0 for none, and NaN if no message of that kind followed it.

    A "tool_error" is a tool's failure. An "objection" is a user's correction, repeated request, complaint, or call for
    a person.
    """
    costs: dict[str, float]
    """These kinds count against an action, each by this share of the outcomes' range."""

    @classmethod
    def of(cls, logs: Logs, config: BuildConfig) -> "Feedback":
        rows = [np.stack([_tool_errors(each.messages), _objections(each.messages)])[:, each.actions] for each in logs]
        labels = dict(zip(("tool_error", "objection"), np.concatenate(rows, axis=1), strict=True))
        errors, objections = (int(np.nansum(values)) for values in labels.values())
        if errors or objections:
            say(f"A tool's error followed {errors:,} turns, and a user's objection {objections:,}.")
        costs = {"tool_error": config.error_cost, "objection": config.objection_cost}
        # The advantages of a triples file hold the feedback already.
        usable = [kind for kind in costs if costs[kind] and _is_frequent(labels[kind]) and not logs.from_triples]
        return cls(labels, {kind: costs[kind] for kind in usable})


def _is_frequent(labels: Floats) -> bool:
    """Rarer news could not be learned from, and would be mostly the false alarms of its detector."""
    bad, good = (labels == 1).sum(), (labels == 0).sum()
    return bool(min(bad, good) >= _FEWEST_EVENTS and bad >= _LEAST_SHARE * (bad + good))


def _tool_errors(messages: Sequence[Message]) -> Floats:
    """Mark each message whose tool failed. A result that answers no call, as of SQL sent as text, is the agent's."""
    errors = np.full(len(messages), np.nan)
    answered = answered_calls(messages)
    for index, message in enumerate(messages):
        if message.role == "tool" and index:
            caller = answered[index][0] if index in answered else index - 1
            errors[caller] = np.fmax(errors[caller], message.is_error)
    return errors


def _objections(messages: Sequence[Message]) -> Floats:
    """Mark each message that the user objected to. The user's opening states a problem, and objects to no reply."""
    objections = np.full(len(messages), np.nan)
    places = [index for index, message in enumerate(messages) if message.role == "user"]
    if len(places) > 1:
        grams = [reaction_features(messages[index].content) for index in places]
        sounds_like_one = expit(_reaction_model()(grams[1:])[:, 0]) > OBJECTION_THRESHOLD
        repeats = [_repeats(earlier, later) for earlier, later in pairwise(grams)]
        objections[np.array(places[1:]) - 1] = sounds_like_one | repeats
    return objections


def reaction_features(text: str) -> Index:
    """Return the hashes of a message's words and word pairs, after a 0 that stands for the intercept."""
    return np.append(0, hash_grams(text[:_MAX_CHARACTERS]) >> SHAPE_BITS)


def _repeats(earlier: Index, later: Index) -> bool:
    shared = len(np.intersect1d(earlier, later, assume_unique=True)) - 1
    return shared >= _REPEATED_GRAMS and shared >= _REPEATED_SHARE * (max(len(earlier), len(later)) - 1)


@cache
def _reaction_model() -> LinearModel:
    """Load the classifier of English objections that `recipes/starter` trains."""
    return LinearModel(**load_file(REACTIONS))
