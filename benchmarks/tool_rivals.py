"""The simplest scorers of tool calls that PAIR must beat. Each is made from training dialogues, and scores requests.

A reply without a call gets the score of an average call.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from pair_agent.dialogue import Message, ToolCall, failed_calls
from pair_agent.rerank.reranker import Request

Dialogues = Sequence[Sequence[Message]]
Scorer = Callable[[Sequence[Request]], list[list[float]]]


def agreement_alone(training: Dialogues) -> Scorer:
    """Every candidate ties, which leaves the choice of an episode to the commonest set of writes."""
    return lambda requests: [[0.0] * len(request.candidates) for request in requests]


def tool_name(training: Dialogues) -> Scorer:
    """Score a call by how often its tool works."""
    works = defaultdict(list)
    for _, call, failed in _calls(training):
        works[call.name].append(not failed)
    average = float(np.mean([flag for flags in works.values() for flag in flags]))
    rates = {name: float(np.mean(flags)) for name, flags in works.items()}
    return _scorer(lambda pairs: [rates.get(call.name, average) for _, call in pairs], average)


def formula(training: Dialogues) -> Scorer:
    """Add the shares of a call's values found in user or tool text and in the last four messages, less repeats."""

    def score(pairs: list[tuple[Sequence[Message], ToolCall]]) -> list[float]:
        return [facts[0] + facts[1] - facts[2] for facts in (_facts(*pair) for pair in pairs)]

    return _scorer(score, float(np.mean(score([(prefix, call) for prefix, call, _ in _calls(training[:100])]))))


def boosted_trees(training: Dialogues) -> Scorer:
    """Predict whether a call works, from its tool's name and where its values can be found."""
    calls = list(_calls(training))
    names = {name: number for number, name in enumerate(sorted({call.name for _, call, _ in calls}))}

    def table(pairs: Sequence[tuple[Any, ...]]) -> np.ndarray:
        return np.array([[names.get(call.name, -1), *_facts(prefix, call)] for prefix, call, *_ in pairs])

    works = [not failed for _, _, failed in calls]
    trees = HistGradientBoostingClassifier(learning_rate=0.05, categorical_features=[0], random_state=0)
    trees.fit(table(calls), works)
    return _scorer(lambda pairs: trees.predict_proba(table(pairs))[:, 1], float(np.mean(works)))


RIVALS = {scorer.__name__: scorer for scorer in (agreement_alone, tool_name, formula, boosted_trees)}


def _scorer(score_calls: Callable[[list[Any]], Any], without_call: float) -> Scorer:
    def score(requests: Sequence[Request]) -> list[list[float]]:
        pairs = [(prefix, x.tool_calls[0]) for prefix, candidates in requests for x in candidates if x.tool_calls]
        scores = iter(score_calls(pairs))
        return [[next(scores) if x.tool_calls else without_call for x in candidates] for _, candidates in requests]

    return score


def _calls(dialogues: Dialogues) -> Iterator[tuple[Sequence[Message], ToolCall, bool]]:
    for messages in dialogues:
        for index, flags in enumerate(failed_calls(messages)):
            for call, failed in zip(messages[index].tool_calls, flags, strict=True):
                yield messages[:index], call, failed


def _facts(prefix: Sequence[Message], call: ToolCall) -> list[float]:
    try:
        arguments = list(json.loads(call.arguments).values())
    except (ValueError, AttributeError):
        arguments = [call.arguments]
    values = [str(item).lower() for value in arguments for item in (value if isinstance(value, list) else [value])]

    def share(messages: Sequence[Message]) -> float:
        text = " ".join(message.content for message in messages).lower()
        return sum(value in text for value in values) / len(values) if values else 1.0

    users, results = ([message for message in prefix if message.role == role] for role in ("user", "tool"))
    earlier = [(made, failed) for _, made, failed in _calls([prefix])]
    return [
        share(users + results),
        share(prefix[-4:]),
        len(values) - len(set(values)),
        *map(share, (users, results, prefix[-1:], users[-1:], results[-1:])),
        max((share([result]) for result in results), default=0),
        len(values),
        len(results),
        (call, False) in earlier,
        (call, True) in earlier,
        sum(failed for _, failed in earlier),
    ]
