"""What the logs teach about each action: `read_source` finds the signals, and `estimate_advantages` adds them up.

The signals are the outcome, what followed the action (a tool's error, or a user's objection), and ratings. They are
labels for training. They are never inputs, as nothing has followed a candidate when it is scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file
from scipy.special import expit

from pair_agent.dialogue import Message, answered_calls, turn_keys
from pair_agent.errors import PairError
from pair_agent.logs.corpus import Logs
from pair_agent.logs.ratings import BEST, WORST, ModelRating, Ratings
from pair_agent.progress import say
from pair_agent.reward.config import BuildConfig
from pair_agent.reward.data import EncodedLogs, Turns
from pair_agent.reward.regression import LinearModel, PrefixFeatures, cross_fit
from pair_agent.reward.text import SHAPE_BITS, Floats, Index, hash_grams
from pair_agent.rl.ppo import gae
from pair_agent.starter import REACTIONS

Purpose = Literal["main", "expert", "replay"]
SOURCES = ("outcome", "tool_error", "objection")
"""An advantage is the sum of what these say of an action."""
_MOVING_AVERAGE_DIALOGUES = 100
_ENOUGH_OUTCOMES = 100
_NEGLIGIBLE = 1e-12

_DEVIATIONS_A_POINT = 0.75
_HEAVIEST = 8
"""Ratings weigh as much in all as outcomes do, unless each would then outweigh this many unrated turns."""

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
        detectors = {"tool_error": _tool_errors, "objection": _objections}
        rows = [np.stack([mark(each.messages) for mark in detectors.values()])[:, each.actions] for each in logs]
        labels = dict(zip(detectors, np.concatenate(rows, axis=1), strict=True))
        errors, objections = int(np.nansum(labels["tool_error"])), int(np.nansum(labels["objection"]))
        if errors or objections:
            say(f"A tool's error followed {errors:,} turns, and a user's objection {objections:,}.")
        costs = {"tool_error": config.error_cost, "objection": config.objection_cost}
        # The advantages of a triples file hold the feedback already.
        usable = [kind for kind in costs if costs[kind] and _is_frequent(labels[kind]) and not logs.from_triples]
        return cls(labels, {kind: costs[kind] for kind in usable})


@dataclass(frozen=True)
class Source:
    """A source is one set of logs to train on: the main ones, or those of --expert-logs or --replay."""

    purpose: Purpose
    turns: Turns
    rewards: Floats  # (actions,) from `step_rewards`
    feedback: Feedback

    def needs_vectors(self, config: BuildConfig) -> bool:
        """Say whether the advantages take a model of the prefix, which reads encoded texts."""
        return config.estimator != "moving-average" and not np.isnan(self.rewards).all()

    @property
    def teaches_advantage(self) -> bool:
        return bool(np.isfinite(self.rewards).any() or np.isfinite(self.turns.given).any() or self.feedback.costs)


@dataclass(frozen=True)
class Advantages:
    targets: Floats
    """Each action's advantage is standardised over the training split, and NaN where it teaches the fit only."""
    return_residuals: Floats
    """Each action's return less its baseline is on the same scale. It is far noisier than a target, but free of V's
    own errors, which a network can predict as well as the rest. For a triples file it equals the target."""
    mean: float = 0.0
    scale: float = 0.0
    """`mean + scale * target` is in outcome units. Both are zero if there are no targets."""
    weights: Floats | None = None
    """Each target counts this much in the loss. With None, all count alike."""
    parts: dict[str, Floats] = field(default_factory=dict)
    """These add up to the targets: what came from each of the SOURCES that the logs have."""
    residual_parts: dict[str, Floats] = field(default_factory=dict)
    """These are the return residuals of each source alone, with NaN where it says nothing."""

    def residuals_by_source(self, actions: Index) -> Floats:
        """Return the `residual_parts` of some actions: (actions, SOURCES)."""
        parts, unknown = self.residual_parts, np.full(len(actions), np.nan)
        return np.column_stack([parts[name][actions] if name in parts else unknown for name in SOURCES])


def read_source(purpose: Purpose, turns: Turns, config: BuildConfig) -> Source:
    """Find what the logs teach. This refuses logs that teach nothing, so it is called before anything slow."""
    feedback = Feedback.of(turns.logs, config)
    return Source(purpose, turns, step_rewards(turns, config, bool(feedback.costs)), feedback)


def estimate_advantages(source: Source, encoded: EncodedLogs | None, config: BuildConfig) -> Advantages:
    """Add up what the outcome and the feedback say of each action. `encoded` is needed only if `needs_vectors`."""
    turns = source.turns
    parts, residuals = {}, {}
    if turns.logs.from_triples:
        parts["given"] = residuals["given"] = winsorize(turns.given)
    elif np.isfinite(source.rewards).any():
        parts["outcome"], residuals["outcome"] = _outcome_advantages(turns, source.rewards, encoded, config)

    # Feedback is certain of its action, so none of it is passed back to earlier ones. It is measured against its
    # usual rate, or else never calling a tool would be the best policy.
    totals = turns.totals(source.rewards)
    has_outcome = np.isfinite(totals)
    outcome_range = np.ptp(totals[has_outcome]) if "outcome" in parts else 0
    # Beside enough outcomes, a dialogue without one has no targets, as it would pass for one that went as expected.
    counted = has_outcome[turns.dialogue_of] | (has_outcome.sum() < min(_ENOUGH_OUTCOMES, len(totals) / 2))
    for kind, cost in source.feedback.costs.items():
        labels = source.feedback.labels[kind]
        residuals[kind] = cost * (outcome_range or 1) * (np.nanmean(labels) - labels)
        parts[kind] = np.where(counted, np.nan_to_num(residuals[kind]), np.nan)
    return _standardised(turns, parts, residuals)


def _standardised(turns: Turns, parts: dict[str, Floats], residuals: dict[str, Floats]) -> Advantages:
    unknown = np.full(len(turns.actions), np.nan)
    known = np.isfinite([unknown, *parts.values()]).any(0)
    advantages = np.nansum([unknown, *parts.values()], axis=0)
    training = advantages[known & (turns.logs.splits == "train")[turns.dialogue_of]]
    if not len(training) or np.ptp(training) < _NEGLIGIBLE:
        if turns.logs.from_triples:
            say("The training triples have no advantages that differ, so they teach the fit only.")
        return Advantages(unknown, unknown)
    mean, scale = float(training.mean()), float(training.std())
    targets = np.where(known, advantages - mean, np.nan) / scale
    return_residuals = np.where(known, np.nansum(list(residuals.values()), axis=0) - mean, np.nan) / scale

    first, *others = parts  # the first part takes the mean, as feedback has next to none
    shares = {name: parts[name] / scale for name in others}
    shares = {first: targets - sum(shares.values())} | shares
    return Advantages(targets, return_residuals, mean, scale, None, shares, residuals)


def with_ratings(turns: Turns, advantages: Advantages, ratings: Ratings) -> Advantages:
    """Put each rated turn's rating in the place of the advantage that its dialogue's outcome suggested."""
    keys = [key for dialogue in turns.logs for _, key in turn_keys(dialogue)]
    values = np.array([ratings[key].value if key in ratings else np.nan for key in keys])
    rated, splits = np.isfinite(values), turns.logs.splits[turns.dialogue_of]
    if not rated.any():
        raise PairError("None of the rated turns is in these logs. Train on the logs that the sheet was made from.")
    counts = {split: int((rated & (splits == split)).sum()) for split in ("train", "validation", "test")}
    absent = len(ratings.keys() - keys)
    say(
        f"Rated turns: {counts['train']:,} to learn from, {counts['validation']:,} to validate on, {counts['test']:,} "
        f"kept for evaluation" + (f", and {absent:,} that are not in these logs." if absent else ".")
    )
    if by_model := sum(isinstance(ratings.get(key), ModelRating) for key in keys):
        say(f"{by_model:,} of those ratings are by a language model, and not by a person.")
    if not counts["train"]:
        return advantages
    values = (values - (WORST + BEST) / 2) * _DEVIATIONS_A_POINT
    weight = np.clip((np.isfinite(advantages.targets) & ~rated).sum() / rated.sum(), 1, _HEAVIEST)
    return replace(
        advantages,
        targets=np.where(rated, values, advantages.targets),
        return_residuals=np.where(rated, values, advantages.return_residuals),
        scale=advantages.scale or 1 / _DEVIATIONS_A_POINT,
        weights=np.where(rated, weight, 1.0),
    )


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


def step_rewards(turns: Turns, config: BuildConfig, has_feedback: bool = False) -> Floats:
    """Return each action's reward, with the outcome added to a dialogue's last. NaN is unknown."""
    if turns.logs.from_triples or not _has_signal(turns, config, has_feedback):
        return np.full(len(turns.actions), np.nan)
    outcomes = winsorize(turns.logs.outcomes)
    if np.isfinite(outcomes).any():
        outcomes = outcomes - np.nanmin(outcomes)  # or a discount would reward putting off a negative outcome
    rewards = _rewards(turns, outcomes)
    if unknown := np.isnan(turns.totals(rewards)).sum():
        say(f"{unknown:,} of {len(outcomes):,} dialogues have no outcome, and say nothing of what succeeds.")
    return rewards


def _has_signal(turns: Turns, config: BuildConfig, has_feedback: bool) -> bool:
    """Return whether rewards or outcomes vary. If they do not, say what the logs are taken for, or refuse them."""
    outcomes = turns.logs.outcomes
    lessons = "the fit, and what draws an error or an objection" if has_feedback else "the fit only"
    known = np.unique(outcomes[np.isfinite(outcomes)])
    if len(known) == 1 and known[0] <= 0:
        raise PairError(
            f"Every dialogue with an outcome failed ({known[0]:g}), so nothing shows what a good reply is. Add "
            "successful dialogues, or check --outcome-field and --outcome-map."
        )
    if np.ptp(np.nan_to_num(winsorize(turns.rewards))):
        return True
    if not len(known) and not config.expert and not has_feedback:
        raise PairError(
            "No dialogue has an outcome. Name its field with --outcome-field, or pass --expert to take the logs "
            "as demonstrations."
        )
    if len(known) < 2:
        cause = f"Every dialogue with an outcome succeeded ({known[0]:g})" if len(known) else "There are no outcomes"
        if len(known) and turns.logs.low_outcome:
            cause = f"Every dialogue has the same low outcome ({turns.logs.low_outcome})"
            if not config.expert:
                raise PairError(
                    f"{cause}, so nothing shows what a good reply is. Add successful dialogues or, if that value "
                    "means success, pass --expert."
                )
        say(f"{cause}: the logs are taken as expert demonstrations, which teach {lessons}.")
        if not len(known) and not config.expert:
            say("If the logs do have outcomes, name their field with --outcome-field.")
        return False
    if len(np.unique(outcomes[(turns.logs.splits == "train") & np.isfinite(outcomes)])) < 2:
        say(f"Outcomes do not vary within the training split, so the logs teach {lessons}.")
        return False
    return True


def returns_of(turns: Turns) -> Floats:
    """Return, for each action, the outcome plus the rewards from it on, in the logs' own units. NaN is unknown."""
    return _gae(turns, _rewards(turns, winsorize(turns.logs.outcomes)), np.zeros(len(turns.actions)), 1, 1)


def _rewards(turns: Turns, outcomes: Floats) -> Floats:
    """Add each outcome to its dialogue's last turn reward. Logs without any outcome have their turn rewards alone."""
    if np.isnan(outcomes).all():
        outcomes = np.where(turns.totals(np.isfinite(turns.rewards)), 0, np.nan)
    rewards = np.nan_to_num(winsorize(turns.rewards))
    rewards[turns.last_actions] += outcomes
    return np.where(np.isfinite(outcomes)[turns.dialogue_of], rewards, np.nan)


def _outcome_advantages(
    turns: Turns, rewards: Floats, encoded: EncodedLogs | None, config: BuildConfig
) -> tuple[Floats, Floats]:
    """Apply the configured estimator. Also return each action's return less its baseline."""
    rewards = rewards.copy()
    rewards[turns.last_actions] -= peer_baselines(turns, turns.totals(rewards))
    returns = _gae(turns, rewards, np.zeros(len(rewards)), config.gamma, 1)
    if config.estimator == "moving-average":
        advantages = returns - _moving_average(turns, returns)
        return advantages, advantages
    assert encoded is not None
    features = PrefixFeatures(encoded, np.random.default_rng(config.seed))
    values = cross_fit(features, rewards, returns, config.gamma)
    if config.estimator == "fqe":
        advantages = cross_fit(features, rewards, returns, config.gamma, q=True) - values
    else:
        advantages = _gae(turns, rewards, values, config.gamma, config.gae_lambda if config.estimator == "gae" else 1)
    return advantages, returns - values


def peer_baselines(turns: Turns, totals: Floats) -> Floats:
    """Return how much better than average each dialogue should do, by the other runs of its task and of its model.

    With this taken off, an easy task earns nothing, and nor does the style of a strong model.
    """
    of_task = of_model = np.zeros(len(totals))
    for _ in range(3):  # each effect is clearer once the other is taken out
        of_task = _peer_effect(totals - of_model, turns.groups)
        of_model = _peer_effect(totals - of_task, turns.models)
    return of_task + of_model


def _peer_effect(values: Floats, sets: Index) -> Floats:
    """Estimate each set's difference from the mean by its other members, shrunk as far as sets are alike."""
    known = np.isfinite(values)
    deviations = np.where(known, values - values[known].mean(), 0)
    sizes, sums = np.bincount(sets, known)[sets], np.bincount(sets, deviations)[sets]
    has_peers = known & (sizes > 1)
    if len(np.unique(sets[known])) < 2 or not has_peers.any():
        return np.zeros(len(values))
    peer_sums, peers = sums - deviations, np.maximum(sizes - 1, 1)
    between = np.mean((deviations * peer_sums / peers)[has_peers])  # the covariance of two members of one set
    within = max(np.mean(deviations[has_peers] ** 2) - between, 0)
    return np.where(has_peers, peer_sums / (peers + within / between), 0) if between > 0 else np.zeros(len(values))


def winsorize(values: Floats) -> Floats:
    """Pull isolated extremes in to five times a large deviation. NaN stays NaN.

    Only values that differ from the median count as deviations, and a size that three values or one in a thousand
    reach is never an outlier. So rare successes stay whole, where a rule in standard deviations would flatten them.
    """
    known = values[np.isfinite(values)]
    if not len(known) or not np.ptp(known):
        return values
    median = np.median(known)
    deviations = np.sort(np.abs(known[known != median] - median))
    shared = deviations[-min(len(deviations), max(3, len(known) // 1000))]
    reach = max(5 * np.quantile(deviations, 0.9, method="lower"), shared)
    return values.clip(median - reach, median + reach)


def _gae(turns: Turns, rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Compute GAE for every dialogue. With zero values and `lam` 1, the result is the discounted returns."""
    advantages = np.full(len(rewards), np.nan)
    starts, lengths = turns.action_starts[:-1], turns.action_counts
    for length in np.unique(lengths):
        steps = starts[lengths == length] + np.arange(length)[:, None]
        now = torch.from_numpy(values[steps])
        ends = (torch.arange(length) == length - 1)[:, None].expand_as(now)
        after = now.roll(-1, 0).masked_fill(ends, 0)
        advantages[steps] = gae(torch.from_numpy(rewards[steps]), now, after, ends, gamma, lam).numpy()
    return advantages


def _moving_average(turns: Turns, returns: Floats) -> Floats:
    """Return, for each action, the mean return of the training dialogues before it, which follows an agent's drift."""
    means = turns.totals(returns) / turns.action_counts
    counted = np.isfinite(means) & (turns.logs.splits == "train")
    baselines, average, seen = np.zeros(len(means)), 0.0, 0
    for dialogue, mean in enumerate(means):
        baselines[dialogue] = average
        if counted[dialogue]:
            seen += 1
            average += (mean - average) / min(seen, _MOVING_AVERAGE_DIALOGUES)
    return baselines[turns.dialogue_of]
