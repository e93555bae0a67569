"""From outcomes and feedback to an advantage for each action: `read_source`, then `estimate_advantages`.

V(prefix) and Q(prefix, action) are cross-fitted, so that no dialogue is judged by a model that saw its outcome. Both
are ridge regressions. Logs give one noisy label for a whole dialogue, which a linear model uses better than a network
does, and one pass gathers the sums that all folds need.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.signal import lfilter

from pair_agent.dialogue import ROLES
from pair_agent.errors import PairError
from pair_agent.progress import progress, say
from pair_agent.reward.config import BuildConfig
from pair_agent.reward.data import EncodedLogs, Purpose, Source, Turns
from pair_agent.reward.feedback import Feedback
from pair_agent.reward.text import Floats, Index, gather_segments
from pair_agent.rl.ppo import gae

FOLDS = 5
SOURCES = ("outcome", "tool_error", "objection")
"""An advantage is the sum of what these say of an action."""
_COMPONENTS = 64
_CROSSED = 20
"""Q multiplies this many components of the history with those of the action."""
_SLOW_DECAY, _FAST_DECAY = 0.98, 0.4
"""This much of a running sum is left after each message."""
_PENALTIES = np.logspace(1, 7, 13)
_CHUNK_ACTIONS = 4096
_MOVING_AVERAGE_DIALOGUES = 100
_ENOUGH_OUTCOMES = 100
_NEGLIGIBLE = 1e-12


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


def step_rewards(turns: Turns, config: BuildConfig, has_feedback: bool = False) -> Floats:
    """Return each action's reward, with the outcome added to a dialogue's last. NaN is unknown."""
    if turns.logs.from_triples or not _has_signal(turns, config, has_feedback):
        return np.full(len(turns.actions), np.nan)
    outcomes = winsorize(turns.logs.outcomes)
    if np.isfinite(outcomes).any():
        outcomes = outcomes - np.nanmin(outcomes)  # or a discount would reward putting off a negative outcome
    rewards = _rewards(turns, outcomes)
    if unknown := np.isnan(rewards[turns.action_starts[:-1]]).sum():
        say(f"{unknown:,} of {len(outcomes):,} dialogues have no outcome, and say nothing of what succeeds.")
    return rewards


def _lessons(has_feedback: bool) -> str:
    return "the fit, and what draws an error or an objection" if has_feedback else "the fit only"


def _has_signal(turns: Turns, config: BuildConfig, has_feedback: bool) -> bool:
    """Return whether rewards or outcomes vary. If they do not, say what the logs are taken for, or refuse them."""
    outcomes = turns.logs.outcomes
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
        say(f"{cause}: the logs are taken as expert demonstrations, which teach {_lessons(has_feedback)}.")
        if not len(known) and not config.expert:
            say("If the logs do have outcomes, name their field with --outcome-field.")
        return False
    if len(np.unique(outcomes[(turns.logs.splits == "train") & np.isfinite(outcomes)])) < 2:
        say(f"Outcomes do not vary within the training split, so the logs teach {_lessons(has_feedback)}.")
        return False
    return True


def returns_of(turns: Turns) -> Floats:
    """Return, for each action, the outcome plus the rewards from it on, in the logs' own units. NaN is unknown."""
    return _gae(turns, _rewards(turns, winsorize(turns.logs.outcomes)), np.zeros(len(turns.actions)), 1, 1)


def _rewards(turns: Turns, outcomes: Floats) -> Floats:
    """Add each outcome to its dialogue's last turn reward. Logs without any outcome have their turn rewards alone."""
    if np.isnan(outcomes).all():
        has_rewards = np.logical_or.reduceat(np.isfinite(turns.rewards), turns.action_starts[:-1])
        outcomes = np.where(has_rewards, 0, np.nan)
    rewards = np.nan_to_num(winsorize(turns.rewards))
    rewards[turns.action_starts[1:] - 1] += outcomes
    return np.where(np.isfinite(outcomes)[turns.dialogue_of], rewards, np.nan)


def needs_vectors(rewards: Floats, config: BuildConfig) -> bool:
    return config.estimator != "moving-average" and not np.isnan(rewards).all()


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
    totals = np.add.reduceat(source.rewards, turns.action_starts[:-1])
    outcome_range = np.ptp(totals[np.isfinite(totals)]) if "outcome" in parts else 0
    # Beside enough outcomes, a dialogue without one has no targets, as it would pass for one that went as expected.
    has_outcome = np.isfinite(totals)
    counted = has_outcome[turns.dialogue_of] | (has_outcome.sum() < min(_ENOUGH_OUTCOMES, len(totals) / 2))
    for kind, cost in source.feedback.costs.items():
        labels = source.feedback.labels[kind]
        residuals[kind] = cost * (outcome_range or 1) * (np.nanmean(labels) - labels)
        parts[kind] = np.where(counted, np.nan_to_num(residuals[kind]), np.nan)
    return _standardised(turns, parts, residuals)


def _outcome_advantages(
    turns: Turns, rewards: Floats, encoded: EncodedLogs | None, config: BuildConfig
) -> tuple[Floats, Floats]:
    """Apply the configured estimator. Also return each action's return less its baseline."""
    rewards = rewards.copy()
    rewards[turns.action_starts[1:] - 1] -= peer_baselines(turns, np.add.reduceat(rewards, turns.action_starts[:-1]))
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
    starts, lengths = turns.action_starts[:-1], np.diff(turns.action_starts)
    for length in np.unique(lengths):
        steps = starts[lengths == length] + np.arange(length)[:, None]
        now = torch.from_numpy(values[steps])
        ends = (torch.arange(length) == length - 1)[:, None].expand_as(now)
        after = now.roll(-1, 0).masked_fill(ends, 0)
        advantages[steps] = gae(torch.from_numpy(rewards[steps]), now, after, ends, gamma, lam).numpy()
    return advantages


def _moving_average(turns: Turns, returns: Floats) -> Floats:
    """Return, for each action, the mean return of the training dialogues before it, which follows an agent's drift."""
    means = np.add.reduceat(returns, turns.action_starts[:-1]) / np.diff(turns.action_starts)
    counted = np.isfinite(means) & (turns.logs.splits == "train")
    baselines, average, seen = np.zeros(len(means)), 0.0, 0
    for dialogue, mean in enumerate(means):
        baselines[dialogue] = average
        if counted[dialogue]:
            seen += 1
            average += (mean - average) / min(seen, _MOVING_AVERAGE_DIALOGUES)
    return baselines[turns.dialogue_of]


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


class PrefixFeatures:
    """The features of a prefix are running sums of its messages' principal components. They know no outcome."""

    def __init__(self, encoded: EncodedLogs, rng: np.random.Generator) -> None:
        self.encoded, self.turns = encoded, encoded.turns
        sample = encoded.table.vectors[encoded.training_rows(20_000, rng)].astype(np.float32)
        self._mean = sample.mean(0)
        variances, axes = np.linalg.eigh((sample - self._mean).T @ (sample - self._mean) / len(sample))
        variances, axes = variances[::-1][:_COMPONENTS].clip(0), axes[:, ::-1][:, :_COMPONENTS]
        self._axes = axes / np.sqrt(variances.mean() + 1e-12)  # not whitened: the main axes deserve less shrinking

    def chunks(self, dialogues: Index, with_action: bool) -> Iterator[tuple[Index, NDArray[np.float32]]]:
        """Yield the actions of whole dialogues, and their features: (actions, features). The first feature is 1."""
        counts = np.diff(self.turns.action_starts)[dialogues]
        chunk_of = np.cumsum(counts) // _CHUNK_ACTIONS
        for chunk in np.split(dialogues, np.flatnonzero(np.diff(chunk_of)) + 1):
            if len(chunk):
                rows = [self._dialogue_features(dialogue, with_action) for dialogue in chunk]
                yield gather_segments(self.turns.action_starts, chunk)[0], np.concatenate(rows, dtype=np.float32)

    def _dialogue_features(self, dialogue: int, with_action: bool) -> Floats:
        turns = self.turns
        start, end = turns.starts[dialogue : dialogue + 2]
        actions = turns.actions[slice(*turns.action_starts[dialogue : dialogue + 2])] - start
        roles = turns.roles[start:end, None]
        texts = (self.encoded.table.vectors[self.encoded.rows[start:end]] - self._mean) @ self._axes
        texts = np.hstack([np.full((end - start, 1), 3.0), texts])
        agent, user = roles == ROLES.index("agent"), roles == ROLES.index("user")
        sides = np.hstack([texts * ~agent, texts * agent])
        # The leading zero delays each sum by a message: a prefix does not hold its action.
        slow, fast = (lfilter([0, 1], [1, -rate], sides, axis=0)[actions] for rate in (_SLOW_DECAY, _FAST_DECAY))
        opening = texts[user.argmax()] * (actions[:, None] > user.argmax()) * user.any()
        blocks = [np.ones((len(actions), 1)), slow, fast, opening]
        if with_action:
            history, action = slow[:, :_CROSSED], texts[actions]
            crossed = history[:, :, None] * action[:, None, :_CROSSED] / 3
            blocks += [action, crossed.reshape(len(actions), -1)]
        return np.hstack(blocks)


@dataclass
class _FoldSums:
    """A regression needs only these sums over a fold's actions, whose features are x."""

    squares: Floats  # x x^T
    returns: Floats  # x * return
    system: Floats  # the fold's share of the equations `system @ weights = target`
    target: Floats


def cross_fit(features: PrefixFeatures, rewards: Floats, returns: Floats, gamma: float, q: bool = False) -> Floats:
    """Predict V of each action's prefix, or with `q`, Q of prefix and action. NaN `returns` give NaN.

    V is regressed on returns. Q is the fixed point of fitted Q evaluation, Q <- reward + gamma * Q(next), which for a
    linear model is one system of equations.
    """
    turns = features.turns
    labelled = np.isfinite(returns[turns.action_starts[:-1]])
    folds = np.where(turns.logs.splits == "train", (turns.logs.clusters % FOLDS).astype(int), FOLDS)
    members = [np.flatnonzero(labelled & (folds == fold)) for fold in range(FOLDS + 1)]
    values = np.full(len(returns), np.nan)
    with progress("Fitting Q" if q else "Fitting V(prefix)", 2 * FOLDS + 1) as advance:
        sums = {}
        for fold in range(FOLDS):
            if len(members[fold]):
                sums[fold] = _sum_fold(features, members[fold], rewards, returns, gamma, q)
            advance()
        for fold, dialogues in enumerate(members):
            others = [total for other, total in sums.items() if other != fold]
            fitted_on = labelled & (folds != fold) & (folds < FOLDS)
            seen = returns[fitted_on[turns.dialogue_of]]
            weights = _solve(others, _best_penalty(others)) if others else None
            for actions, x in features.chunks(dialogues, q):
                values[actions] = 0 if weights is None else (x @ weights).clip(seen.min(), seen.max())
            advance()
    return values


def _sum_fold(
    features: PrefixFeatures, dialogues: Index, rewards: Floats, returns: Floats, gamma: float, q: bool
) -> _FoldSums:
    totals: list[Floats] = []
    for actions, x in features.chunks(dialogues, q):
        squares, moments = (x.T @ x).astype(float), x.T @ returns[actions]
        parts = [squares, moments, squares, moments]
        if q:
            goes_on = np.diff(features.turns.dialogue_of[actions]) == 0
            parts[2:] = squares - gamma * (x[:-1][goes_on].T @ x[1:][goes_on]), x.T @ rewards[actions]
        totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
    return _FoldSums(*totals)


def _solve(folds: list[_FoldSums], penalty: float) -> Floats:
    system = np.sum([fold.system for fold in folds], axis=0)
    ridge = np.full(len(system), penalty)
    ridge[0] = 0
    return np.linalg.solve(system + np.diag(ridge), np.sum([fold.target for fold in folds], axis=0))


def _best_penalty(folds: list[_FoldSums]) -> float:
    """Choose the ridge penalty by an inner cross-validation, which sees no outcome of the fold to be judged."""
    if len(folds) < 2:
        return _PENALTIES[-1]
    errors = np.zeros(len(_PENALTIES))
    for turn, held_out in enumerate(folds):
        rest = folds[turn + 1 :] + folds[:turn]
        for index, penalty in enumerate(_PENALTIES):
            weights = _solve(rest, penalty)
            errors[index] += weights @ held_out.squares @ weights - 2 * weights @ held_out.returns
    return _PENALTIES[errors.argmin()]
