"""From outcomes to an advantage for each action."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from pair_agent.errors import PairError
from pair_agent.progress import say
from pair_agent.reward.config import BuildConfig
from pair_agent.reward.encoded import Encoded, Floats, Turns
from pair_agent.reward.values import Features, cross_fit
from pair_agent.rl.gae import gae

_MOVING_AVERAGE_DIALOGUES = 100


@dataclass(frozen=True)
class Advantages:
    targets: Floats
    """For each action, standardised over the training split. NaN where an action teaches the fit only."""
    surprises: Floats
    """On the same scale, the return less the baseline. Far noisier than a target, but free of the part of it that
    is only V's error, which a network can predict as well as the rest. A triples file has only the targets."""
    mean: float = 0.0
    scale: float = 0.0
    """`mean + scale * target` is in outcome units. Zero if there are no targets."""
    weights: Floats | None = None
    """How much each target counts in the loss. None is all alike."""


def step_rewards(turns: Turns, config: BuildConfig) -> Floats:
    """Each action's reward, the last of a dialogue including its outcome. NaN in dialogues that teach the fit only.

    This decides whether logs can be learned from, so it is called before anything slow.
    """
    outcomes, training = turns.logs.outcomes, turns.logs.splits == "train"
    known = outcomes[np.isfinite(outcomes)]
    nothing = np.full(len(turns.actions), np.nan)
    if turns.logs.from_triples:
        return nothing
    if len(known) and not np.ptp(known) and known[0] <= 0:
        raise PairError(
            f"Every dialogue with an outcome failed ({known[0]:g}), so nothing shows what a good reply is. Add "
            "successful dialogues, or check --outcome-field and --outcome-map."
        )
    if not np.ptp(np.nan_to_num(trim(turns.rewards))):
        if not len(known) and not config.expert:
            raise PairError(
                "No dialogue has an outcome. Name its field with --outcome-field, or pass --expert to take the logs "
                "as demonstrations."
            )
        if not len(known) or not np.ptp(known):
            cause = (
                f"Every dialogue with an outcome succeeded ({known[0]:g})" if len(known) else "There are no outcomes"
            )
            if len(known) and turns.logs.low_outcome:
                cause = f"Every dialogue has the same low outcome ({turns.logs.low_outcome})"
                if not config.expert:
                    raise PairError(
                        f"{cause}, so nothing shows what a good reply is. Add successful dialogues or, if that value "
                        "means success, pass --expert."
                    )
            say(f"{cause}: the logs are taken as expert demonstrations, which teach the fit only.")
            return nothing
        if len(np.unique(outcomes[training & np.isfinite(outcomes)])) < 2:
            say("Outcomes do not vary within the training split, so the logs teach the fit only.")
            return nothing
    # The worst outcome is worth 0, or else a discount would reward putting off a negative one.
    rewards = _rewards(turns, trim(outcomes) - (np.nanmin(trim(outcomes)) if len(known) else 0))
    if unknown := np.isnan(rewards[turns.action_starts[:-1]]).sum():
        say(f"{unknown:,} of {len(outcomes):,} dialogues have no outcome, and teach the fit only.")
    return rewards


def returns_of(turns: Turns) -> Floats:
    """For each action, the outcome plus the rewards from it on, in the logs' own units. NaN is unknown."""
    return _gae(turns, _rewards(turns, trim(turns.logs.outcomes)), np.zeros(len(turns.actions)), 1, 1)


def _rewards(turns: Turns, outcomes: Floats) -> Floats:
    """Logs without any outcome are judged by their turn rewards alone."""
    if np.isnan(outcomes).all():
        outcomes = np.where(np.logical_or.reduceat(np.isfinite(turns.rewards), turns.action_starts[:-1]), 0, np.nan)
    rewards = np.nan_to_num(trim(turns.rewards))
    rewards[turns.action_starts[1:] - 1] += outcomes
    return np.where(np.isfinite(outcomes)[turns.dialogue_of], rewards, np.nan)


def estimate(turns: Turns, rewards: Floats, encoded: Callable[[], Encoded], config: BuildConfig) -> Advantages:
    """Advantages by the configured estimator. `encoded` is called only if the estimator needs vectors."""
    if np.isnan(rewards).all():
        return _standardised(turns, trim(turns.given))
    returns = _gae(turns, rewards, np.zeros(len(rewards)), config.gamma, 1)
    if config.estimator == "moving-average":
        return _standardised(turns, returns - _moving_average(turns, returns))
    features = Features(encoded(), np.random.default_rng(config.seed))
    values = cross_fit(features, rewards, returns, config.gamma)
    if config.estimator == "fqe":
        advantages = cross_fit(features, rewards, returns, config.gamma, q=True) - values
    else:
        advantages = _gae(turns, rewards, values, config.gamma, config.gae_lambda if config.estimator == "gae" else 1)
    return _standardised(turns, advantages, returns - values)


def trim(values: Floats) -> Floats:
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
    """With zero values and `lam` 1, these are the discounted returns."""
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
    """For each action, the mean return of the training dialogues before its own. It follows an agent that drifts."""
    means = np.add.reduceat(returns, turns.action_starts[:-1]) / np.diff(turns.action_starts)
    counted = np.isfinite(means) & (turns.logs.splits == "train")
    baselines, average, seen = np.zeros(len(means)), 0.0, 0
    for dialogue, mean in enumerate(means):
        baselines[dialogue] = average
        if counted[dialogue]:
            seen += 1
            average += (mean - average) / min(seen, _MOVING_AVERAGE_DIALOGUES)
    return baselines[turns.dialogue_of]


def _standardised(turns: Turns, advantages: Floats, surprises: Floats | None = None) -> Advantages:
    training = advantages[np.isfinite(advantages) & (turns.logs.splits == "train")[turns.dialogue_of]]
    if not len(training) or not np.ptp(training):
        if turns.logs.from_triples:
            say("The training triples have no advantages that differ, so they teach the fit only.")
        return Advantages(np.full(len(advantages), np.nan), np.full(len(advantages), np.nan))
    mean, scale = float(training.mean()), float(training.std())
    return Advantages(
        (advantages - mean) / scale, ((advantages if surprises is None else surprises) - mean) / scale, mean, scale
    )
