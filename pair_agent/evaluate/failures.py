"""Why conversations fail: recurring kinds of badly credited actions, failing tool calls, and outcomes by any field."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist
from scipy.stats import rankdata

from pair_agent.dialogue import ROLES, Message, ToolCall, answered_calls, failed_calls
from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.scoring import ScoredTurns
from pair_agent.evaluate.stats import FEWEST_CLUSTERS, Estimate, mean, successes
from pair_agent.logs.corpus import Logs
from pair_agent.reward.text import Floats, Index, Mask

MOST_KINDS = 5
_WORST_SHARE = 0.5
"""This share of the actions, those with the lowest credit, is sorted into kinds."""
_USUALLY_SHARED = 0.8
_MOST_CLUSTERED = 3000
_CLUSTERS = 8
_TEXT_WEIGHT = 0.5
"""A reply's text counts this much in clustering, and its usual reaction 1."""
_SAME_COMPLAINT = 0.3
"""Clusters are joined within this cosine distance."""
_FALSE_ALARMS = 0.01
"""Where outcomes have nothing to do with the replies, this is about the chance that any kind is reported."""
_EXAMPLES, _CONTEXT_MESSAGES = 3, 2
_QUOTED_CHARACTERS = 100
_MOST_VALUES = 20
_VALUE = re.compile(r"\S*[\d@_]\S*|'[^']*'")
"""Ids, amounts and quoted names differ between errors of one kind."""


@dataclass(frozen=True)
class Example:
    where: str
    before: Sequence[Message]
    action: Message
    after: Message | None


@dataclass(frozen=True)
class Kind:
    """These actions are alike. The fields that begin with an underscore quote the logs, and stay out of the JSON."""

    tool: str | None
    count: int
    dialogues: int
    success: Estimate
    """This is the mean outcome of those dialogues."""
    success_elsewhere: Estimate
    shortfall: Estimate
    """Outcomes were this much lower than V(prefix) expected just before these actions."""
    _title: str
    _examples: list[Example]
    _actions: Index


@dataclass(frozen=True)
class Slice:
    value: str
    dialogues: int
    success: Estimate


@dataclass(frozen=True)
class Failures:
    dialogues: int
    has_outcomes: bool
    kinds: list[Kind]
    """These go with worse outcomes beyond chance. The one that goes with the most lost outcome comes first."""
    failing_calls: list[Kind]
    """These calls were answered with an error. The commonest comes first."""


def find_failures(scored: ScoredTurns, credit: Floats) -> Failures:
    sample = scored.sample
    errors = _tool_errors(sample, scored.dialogues)
    commonest = sorted(errors.items(), key=lambda item: -len(item[1]))[:MOST_KINDS]
    failing_calls = [
        _measure(scored, np.array(actions), f"{tool} fails: {error}", tool) for (tool, error), actions in commonest
    ]

    kinds = []
    if sample.has_outcomes:
        groups = _group_worst_actions(scored, credit)
        groups = [group for group in groups if len(np.unique(sample.clusters[group[2]])) >= FEWEST_CLUSTERS]
        # Each group gets its share of the false alarms. Only a shortfall counts, which is one tail of the interval.
        level = 1 - 2 * _FALSE_ALARMS / max(len(groups), 1)
        kinds = [_measure(scored, actions, title, tool, level) for title, tool, actions in groups]
        kinds = [kind for kind in kinds if kind.shortfall.low > 0]
        kinds.sort(key=lambda kind: -kind.dialogues * kind.shortfall.value)
    return Failures(len(scored.dialogues), sample.has_outcomes, kinds[:MOST_KINDS], failing_calls)


def _tool_errors(sample: Sample, dialogues: Index) -> dict[tuple[str, str], list[int]]:
    """Return the actions whose calls failed, by the tool and the error's wording."""
    errors = defaultdict(list)
    for index in dialogues.tolist():
        dialogue = sample.logs[index]
        actions = {message: sample.turns.action_starts[index] + turn for turn, message in enumerate(dialogue.actions)}
        for result, (caller, call) in answered_calls(dialogue.messages).items():
            if dialogue.messages[result].is_error and caller in actions:
                wording = _VALUE.sub("…", " ".join(dialogue.messages[result].content[:300].split()))
                errors[dialogue.messages[caller].tool_calls[call].name, wording].append(actions[caller])
    return errors


def credit_of(scored: ScoredTurns) -> Floats:
    """Return each scored turn's credit: the rank of its score, from 0 to 1, or less than 0 for a call that strays."""
    credit = (rankdata(scored.pair.score[:, 0]) - 0.5) / len(scored.actions)
    strays = _stray_calls(scored.sample, scored.dialogues)
    for row, action in enumerate(scored.actions.tolist()):
        if action in strays:
            credit[row] = -strays[action]
    return credit


def worst_credited(credit: Floats) -> list[int]:
    """Return the three turns of a dialogue that have the least credit."""
    return np.argsort(credit, kind="stable")[:3].tolist()


def _stray_calls(sample: Sample, dialogues: Index) -> dict[int, float]:
    """Find the calls that no other successful dialogue of their group made, where groups are runs of one task.

    Each comes with the share of successful dialogues' calls of that tool that another did make. Where that share is
    low, as when groups are customers, a call of its own is nothing strange. No call is judged by its own outcome.
    """
    succeeded = successes(sample.logs.outcomes) == 1
    winners: dict[str, set[int]] = defaultdict(set)
    made_by: dict[tuple[str, ToolCall], set[int]] = defaultdict(set)
    calls = []
    for index in dialogues.tolist():
        dialogue = sample.logs[index]
        if dialogue.group is None:
            continue
        failed = failed_calls(dialogue.messages)
        if succeeded[index]:
            winners[dialogue.group].add(index)
        for action, place in enumerate(dialogue.actions, int(sample.turns.action_starts[index])):
            for call, has_failed in zip(dialogue.messages[place].tool_calls, failed[place], strict=True):
                if not has_failed:  # which changed nothing, and is reported as a failing call
                    calls.append((index, action, dialogue.group, call))
                    made_by[dialogue.group, call].add(index)

    shared_in_successes = defaultdict(list)
    unshared = []
    for index, action, group, call in calls:
        others = winners[group] - {index}
        if others:
            is_shared = not others.isdisjoint(made_by[group, call])
            if succeeded[index]:
                shared_in_successes[call.name].append(is_shared)
            if not is_shared:
                unshared.append((action, call.name))
    shares = {tool: sum(shared) / (len(shared) + 1) for tool, shared in shared_in_successes.items()}
    return {action: shares[tool] for action, tool in unshared if shares.get(tool, 0) >= _USUALLY_SHARED}


def _group_worst_actions(scored: ScoredTurns, credit: Floats) -> list[tuple[str, str | None, Index]]:
    """Return a title, any tool, and the actions of each group. Calls go by their tool, and replies by `_cluster`."""
    sample = scored.sample
    is_worst = (credit < _WORST_SHARE) & np.isfinite(sample.targets[scored.actions])
    by_type = defaultdict(list)
    order = np.argsort(credit, kind="stable")
    for row in order[is_worst[order]]:
        calls = sample.replies[scored.actions[row]].tool_calls
        by_type[calls[0].name if calls else None, bool(credit[row] < 0)].append(scored.actions[row])
    groups: list[tuple[str, str | None, Index]] = []
    clusters = _cluster(sample, np.array(by_type.pop((None, False), []), int))
    for actions in _merge_by_complaint(sample, clusters, scored.actions[credit >= _WORST_SHARE]):
        groups.append((_describe_replies(sample, actions), None, actions))
    for (tool, strays), callers in by_type.items():
        title = f"Calls of {tool} that no successful run of the task made" if strays else f"Low-scoring calls of {tool}"
        groups.append((title, tool, np.array(callers)))
    return groups


def _cluster(sample: Sample, actions: Index) -> list[Index]:
    """Group replies by their text and by the reaction that such a text usually gets. Typical replies come first.

    The reaction tells what is wrong with a reply, whatever its topic. It is predicted from the reply, because the
    real one may give the outcome away.
    """
    if len(actions) < 2:
        return []
    messages = sample.turns.actions[actions]
    has_reaction = _has_reaction(sample, actions)
    replies = _normalised(sample.message_vectors(messages))
    features = replies
    if has_reaction.sum() > 1:
        x, y = replies[has_reaction], _normalised(sample.message_vectors(messages[has_reaction] + 1))
        features = np.hstack([_TEXT_WEIGHT * replies, _normalised(replies @ _ridge(x, y))])
    known = features[:: math.ceil(len(features) / _MOST_CLUSTERED)]
    labels = fcluster(linkage(known, "ward"), _CLUSTERS, "maxclust")
    centres = np.stack([known[labels == label].mean(0) for label in np.unique(labels)])
    distances = (features**2).sum(1)[:, None] - 2 * features @ centres.T + (centres**2).sum(1)
    order = np.argsort(distances.min(1), kind="stable")
    nearest = distances.argmin(1)[order]
    return [actions[order[nearest == label]] for label in np.unique(nearest)]


def _merge_by_complaint(sample: Sample, clusters: list[Index], well_credited: Index) -> list[Index]:
    """Join clusters that differ only in topic: their reactions depart in the same way from those of good replies."""

    def replies_and_reactions(actions: Index) -> tuple[Floats, Floats]:
        messages = sample.turns.actions[actions[_has_reaction(sample, actions)][:_MOST_CLUSTERED]]
        return sample.message_vectors(messages), sample.message_vectors(messages + 1)

    x, y = replies_and_reactions(well_credited)
    answered = [replies_and_reactions(actions) for actions in clusters]
    if len(clusters) < 2 or not len(x) or not all(len(replies) for replies, _ in answered):
        return clusters
    scale = np.linalg.norm(x, axis=1).mean()
    weights = _ridge((x - x.mean(0)) / scale, y - y.mean(0))
    complaints = [
        reactions.mean(0) - y.mean(0) - (replies.mean(0) - x.mean(0)) / scale @ weights
        for replies, reactions in answered
    ]
    distances = np.nan_to_num(pdist(np.stack(complaints), "cosine"), nan=1)
    labels = fcluster(linkage(distances, "average"), _SAME_COMPLAINT, "distance")
    merged = []
    for label in np.unique(labels):
        parts = [actions for actions, own in zip(clusters, labels, strict=True) if own == label]
        # Each part's typical replies stay in front.
        places = np.concatenate([np.linspace(0, 1, len(part)) for part in parts])
        merged.append(np.concatenate(parts)[np.argsort(places, kind="stable")])
    return merged


def _ridge(x: Floats, y: Floats) -> Floats:
    return np.asarray(np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y), float)


def _has_reaction(sample: Sample, actions: Index) -> Mask:
    turns = sample.turns
    following = turns.actions[actions] + 1
    in_dialogue = following < turns.starts[turns.dialogue_of[actions] + 1]
    return in_dialogue & (turns.roles[following.clip(max=len(turns.roles) - 1)] == ROLES.index("user"))


def _describe_replies(sample: Sample, actions: Index) -> str:
    """Quote one of the more typical replies, which come first, and the user's answer: the most typical of those."""

    def quoted(message: Message) -> str:
        text = " ".join(message.content[:1000].split())
        return f"“{text[:_QUOTED_CHARACTERS]}{'…' * (len(text) > _QUOTED_CHARACTERS)}”"

    typical = actions[: math.ceil(len(actions) / 2)]
    answered = typical[_has_reaction(sample, typical)]
    if not len(answered):
        return f"Replies like {quoted(sample.replies[actions[0]])}"
    reactions = sample.message_vectors(sample.turns.actions[answered] + 1)
    example = _example(sample, answered[np.linalg.norm(reactions - reactions.mean(0), axis=1).argmin()])
    assert example.after
    return f"Replies like {quoted(example.action)}, to which users say {quoted(example.after)}"


def _normalised(vectors: Floats) -> Floats:
    centred = vectors - vectors.mean(0)
    return centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-9)


def _measure(scored: ScoredTurns, actions: Index, title: str, tool: str | None, level: float = 0.95) -> Kind:
    sample, logs = scored.sample, scored.sample.logs
    dialogues, places = np.unique(sample.turns.dialogue_of[actions], return_index=True)
    known = actions[np.isfinite(sample.targets[actions])]
    shortfall = mean(-sample.residuals[known], sample.clusters[known], level) if sample.has_outcomes else Estimate()
    return Kind(
        tool=tool,
        count=len(actions),
        dialogues=len(dialogues),
        success=_success(logs, dialogues),
        success_elsewhere=_success(logs, np.setdiff1d(scored.dialogues, dialogues)),
        shortfall=shortfall,
        _title=title,
        _examples=[_example(sample, action) for action in _varied(sample, actions[np.sort(places)])],
        _actions=actions,
    )


def _varied(sample: Sample, actions: Index) -> list[int]:
    """Take the first actions that differ in their text, and then any others."""
    seen: Counter[str] = Counter()
    repeats = []
    for action in actions.tolist():
        repeats.append(seen[sample.replies[action].text])
        seen[sample.replies[action].text] += 1
    return actions[np.argsort(repeats, kind="stable")[:_EXAMPLES]].tolist()


def _example(sample: Sample, action: int) -> Example:
    messages, index = sample.turns.locate(action)
    after = messages[index + 1] if index + 1 < len(messages) else None
    before = [message for message in messages[:index] if message.role != "system"][-_CONTEXT_MESSAGES:]
    return Example(sample.describe(action), before, messages[index], after)


def _success(logs: Logs, dialogues: Index) -> Estimate:
    """Estimate the mean outcome. A pseudo-success and -failure widen the interval, so that none claims certainty."""
    known = dialogues[np.isfinite(logs.outcomes[dialogues])]
    if not len(known):
        return Estimate()
    outcomes = logs.outcomes[known]
    names, clusters = np.unique(logs.clusters[known], return_inverse=True)
    if len(names) < FEWEST_CLUSTERS:
        return Estimate(float(outcomes.mean()))
    extremes = [np.nanmin(logs.outcomes), np.nanmax(logs.outcomes)]
    widened = mean(np.append(outcomes, extremes), np.append(clusters, [-1, -2]))
    return Estimate(float(outcomes.mean()), widened.low, widened.high)


def break_down(logs: Logs, values: Sequence[str | None]) -> list[Slice]:
    """Return the success for each of a field's `values`, which has one for each dialogue. Rare values are pooled."""
    common = {value for value, _ in Counter(values).most_common(_MOST_VALUES)}
    members = defaultdict(list)
    for index, value in enumerate(values):
        members["(others)" if value not in common else value or "(none)"].append(index)
    ordered = sorted(members.items(), key=lambda item: (item[0] == "(others)", -len(item[1]), item[0]))
    return [Slice(value, len(indices), _success(logs, np.array(indices))) for value, indices in ordered]
