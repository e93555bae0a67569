"""Three risks of a tool call, learned by logistic regression on the facts that `calls.py` states about it.

- `error`: its tool answers with an error.
- `harm`: it is a call that the better runs of its task did not make.
- `near_miss`: it has the wrong one of several values that the tools offered.

The model is linear, so it can be cross-validated by group in seconds. That decides how far each risk is trusted.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, logit
from xxhash import xxh3_64_intdigest

from pair_agent.dialogue import Message, ToolCall, answered_calls
from pair_agent.progress import progress
from pair_agent.reward.advantages import winsorize
from pair_agent.reward.calls import CallContext
from pair_agent.reward.data import Turns
from pair_agent.reward.regression import FOLDS, Evidence, LinearModel, design_matrix, fit_logistic, weigh_evidence
from pair_agent.reward.text import Floats, Index

RISKS = ("error", "harm", "near_miss")
_PENALTIES = (10.0, 30.0, 30.0)
"""These L2 penalties are in the order of RISKS. A tool's error is the least noisy label, so it gets the least."""
_MAX_CALLS, _MAX_PARALLEL_CALLS = 20_000, 32
_MIN_DIALOGUES = 3
"""A fact is kept only if this many dialogues have it, so that no customer's own details are stored."""


class CallModel(NamedTuple):
    tools: Index
    """These are the hashes of the tools' names that training saw."""
    linear: LinearModel
    typical: Floats
    """Each risk has this logit on average."""
    trust: Floats
    """Each risk held up this far, from 0 to 1, on other groups than it was learned from."""

    @classmethod
    def empty(cls) -> "CallModel":
        none, zeros = np.empty(0, np.int64), np.zeros(len(RISKS))
        return cls(none, LinearModel(none, np.empty((0, len(RISKS)))), zeros, zeros)

    def knows(self, action: Message) -> bool:
        """Say whether training saw each tool that the action calls."""
        return all(_hash(call.name) in self.tools for call in action.tool_calls)

    def excess_risks(self, prefix: Sequence[Message], candidates: Sequence[Message]) -> Floats:
        """Return each risk's logit less the typical one: (candidates, RISKS). Of several calls, the worst counts.

        A candidate without calls gets NaN.
        """
        risks = np.full((len(candidates), len(RISKS)), np.nan)
        if any(candidate.tool_calls for candidate in candidates):
            context = CallContext(prefix)
            for index, candidate in enumerate(candidates):
                if candidate.tool_calls:
                    rows = [_features(context, call) for call in candidate.tool_calls[:_MAX_PARALLEL_CALLS]]
                    risks[index] = self.linear(rows).max(0) - self.typical
        return risks


class _Example(NamedTuple):
    features: Index
    labels: tuple[float, float, float]  # in the order of RISKS; NaN teaches nothing
    dialogue: int
    cluster: int


def fit_call_model(sources: Sequence[Turns], earlier: CallModel, seed: int) -> tuple[CallModel, dict[str, Evidence]]:
    """Learn from the calls of the training and validation splits. An update starts from the `earlier` model."""
    rng = random.Random(seed)
    examples, tools = [], set(earlier.tools.tolist())
    for turns in sources:
        harms, names = _harms(turns)
        examples += _examples(turns, harms, _MAX_CALLS // len(sources), rng)
        tools |= set(map(_hash, names))
    if not examples:
        return earlier, {}

    hashes = np.union1d(_common_hashes(examples), earlier.linear.hashes)
    weights = np.zeros((len(hashes), len(RISKS)))
    weights[np.searchsorted(hashes, earlier.linear.hashes)] = earlier.linear.weights
    features = design_matrix([example.features for example in examples], hashes)
    labels = np.array([example.labels for example in examples])
    clusters = np.array([example.cluster for example in examples], np.uint64).astype(np.int64)
    typical, trust, evidence = earlier.typical.copy(), earlier.trust.copy(), {}
    for risk, name in enumerate(RISKS):
        rows = np.flatnonzero(np.isfinite(labels[:, risk]))
        x, y, prior = features[rows], labels[rows, risk], weights[:, risk].copy()
        if len(rows) and np.ptp(y):
            chances = _cross_validated(x, y, clusters[rows], _PENALTIES[risk])
            evidence[name] = weigh_evidence(chances, y, clusters[rows])
            if evidence[name].trust or not trust[risk]:  # a few new calls are no reason to forget the earlier ones
                weights[:, risk] = fit_logistic(x, y, _PENALTIES[risk], prior)
                typical[risk], trust[risk] = logit(y.mean()), min(evidence[name].trust, 1)
    return CallModel(np.array(sorted(tools), np.int64), LinearModel(hashes, weights), typical, trust), evidence


def _cross_validated(features: csr_array, labels: Floats, clusters: Index, penalty: float) -> Floats:
    """Predict each label by a model that saw none of its cluster, and so starts from no earlier one."""
    folds = np.unique(clusters, return_inverse=True)[1] % FOLDS
    chances = np.empty(len(labels))
    for fold in np.unique(folds):
        held_out, others = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        chances[held_out] = expit(features[held_out] @ fit_logistic(features[others], labels[others], penalty))
    return chances


def _harms(turns: Turns) -> tuple[dict[tuple[int, ToolCall], float], set[str]]:
    """Rate each dialogue's calls from 0 to 1 by outcome, and also return the names of the tools.

    A call's harm is how far the best run that made it fell short of the best run of its group. So a call that a
    successful run made too is never blamed. A dialogue without other runs is compared with the best outcome of all.
    """
    outcomes = winsorize(turns.logs.outcomes)
    known = outcomes[np.isfinite(outcomes)]
    lowest, highest = (known.min(), known.max()) if len(known) else (0, 0)
    runs: dict[int, dict[int, set[ToolCall]]] = defaultdict(dict)
    names = set()
    for dialogue in np.flatnonzero(turns.logs.splits != "test").tolist():
        calls = {call for message in turns.logs[dialogue].messages for call in message.tool_calls}
        names |= {call.name for call in calls}
        if np.isfinite(outcomes[dialogue]):
            runs[turns.groups[dialogue]][dialogue] = calls

    harms: dict[tuple[int, ToolCall], float] = {}
    for group in runs.values():
        best_with: dict[ToolCall, float] = {}
        for dialogue in sorted(group, key=outcomes.__getitem__):
            best_with |= dict.fromkeys(group[dialogue], outcomes[dialogue])
        best = outcomes[list(group)].max() if len(group) > 1 else highest
        if best > lowest:  # where every run failed, nothing shows which call was to blame
            for dialogue, calls in group.items():
                harms |= {(dialogue, call): (best - best_with[call]) / (highest - lowest) for call in calls}
    return harms, names


def _examples(turns: Turns, harms: dict[tuple[int, ToolCall], float], most: int, rng: random.Random) -> list[_Example]:
    """Describe up to `most` logged calls, and a near miss of each that went well."""
    dialogues = np.flatnonzero(turns.logs.splits != "test").tolist()
    rng.shuffle(dialogues)
    examples: list[_Example] = []
    with progress("Reading tool calls", len(dialogues)) as advance:
        for number in dialogues:
            dialogue, cluster = turns.logs[number], int(turns.logs.clusters[number])
            messages = dialogue.messages
            errors = {call: messages[result].is_error for result, call in answered_calls(messages).items()}
            for index in (index for index in dialogue.actions if messages[index].tool_calls and most > 0):
                context = CallContext(messages[:index])
                for place, call in enumerate(messages[index].tool_calls[:_MAX_PARALLEL_CALLS]):
                    error, harm = errors.get((index, place), np.nan), harms.get((number, call), np.nan)
                    near_miss = None if error is True or harm > 0 else context.near_miss(call, rng)
                    labels = (error, harm, 0 if near_miss else np.nan)
                    examples.append(_Example(_features(context, call), labels, number, cluster))
                    if near_miss and near_miss not in messages[index].tool_calls:
                        examples.append(_Example(_features(context, near_miss), (np.nan, np.nan, 1), number, cluster))
                    most -= 1
            advance()
    return examples


def _common_hashes(examples: Iterable[_Example]) -> Index:
    by_dialogue = defaultdict(list)
    for example in examples:
        by_dialogue[example.dialogue].append(example.features)
    once_each = [np.unique(np.concatenate(rows)) for rows in by_dialogue.values()]
    hashes, counts = np.unique(np.concatenate(once_each), return_counts=True)
    return hashes[counts >= _MIN_DIALOGUES]


def _features(context: CallContext, call: ToolCall) -> Index:
    return np.array(sorted(map(_hash, context.features(call))), np.int64)


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="replace")) >> 1
