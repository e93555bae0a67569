"""Every figure of the report, for PAIR and for each baseline.

Do replies predict outcomes beyond what their prefixes already do? And does a scorer put the right reply first?
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.stats import rankdata

from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.scoring import ScoredTurns, Scores
from pair_agent.evaluate.stats import Clusters, Estimate, bootstrap, centred, mean, slope, spearman
from pair_agent.logs.ratings import Rating
from pair_agent.reward.text import Floats, Index, Mask

LEVEL = 0.99
MARGIN = 0.01
"""A signal must clear this. No model of the prefix is perfect, and with enough logs any flaw in it is significant."""
_CALIBRATION_BINS = 8
_MOST_RIVALS = 500


@dataclass(frozen=True)
class Errors:
    """These measure V(prefix) plus a scorer's advantage as a prediction of the return."""

    mse: Estimate
    mae: Estimate
    calibration_slope: Estimate
    """The return moves by this much for each unit of advantage. 1 is calibrated."""


@dataclass(frozen=True)
class CalibrationBin:
    predicted: float
    observed: Estimate


@dataclass(frozen=True)
class Agreement:
    """These measure how scores agree with ratings of single turns."""

    spearman: Estimate
    """This is over all rated turns, where a scorer can also gain by telling good prefixes from bad."""
    spearman_within_prefix: Estimate
    pairwise_within_prefix: Estimate
    """This is how often the better rated of two replies scores higher. Each prefix counts once."""


@dataclass
class Figures:
    """Each dict is by scorer, and is empty where the logs have nothing to measure it on."""

    turns: int = 0
    open_turns: int = 0
    """These have an outcome, and do not close their dialogue."""
    open_clusters: int = 0
    """Those come from so many independent dialogues or groups."""
    rated_turns: int = 0
    rivalled_prefixes: int = 0
    beyond_prefix: dict[str, Estimate] = field(default_factory=dict)
    errors: dict[str, Errors] = field(default_factory=dict)
    calibration: list[CalibrationBin] = field(default_factory=list)
    selection: dict[str, Estimate] = field(default_factory=dict)
    agreement: dict[str, Agreement] = field(default_factory=dict)

    @property
    def has_signal(self) -> bool:
        return bool(self.beyond_prefix) and self.beyond_prefix["pair"].low > MARGIN


def measure(scored: ScoredTurns, shuffled: Scores, ratings: Floats, rated_scores: Floats) -> Figures:
    """Compute all the figures. `ratings`, for each action of the sample, meet PAIR's `rated_scores` of its turns."""
    sample, actions, is_open = scored.sample, scored.actions, scored.is_open
    clusters, keys, ratings = sample.clusters[actions], sample.keys[actions], ratings[actions]
    groups = rivals(sample.prefix_keys[actions], keys, ratings)
    figures = Figures(
        turns=len(actions),
        open_turns=int(is_open.sum()),
        open_clusters=len(np.unique(clusters[is_open])),
        rated_turns=int(np.isfinite(ratings).sum()),
        rivalled_prefixes=len(groups),
    )

    if len(np.unique(sample.targets[actions[is_open]])) > 1:
        advantages = {
            "pair": scored.pair.advantage[:, 0],
            "shuffled_prefixes": shuffled.advantage[:, 0],
            "prefix_blind": sample.blind_advantages_among(~sample.closing)[actions],
            "reply_length": sample.log_lengths[actions] * sample.length_slope,
        }
        predictors = advantages | {"pair": scored.pair.predictor[:, 0], "shuffled_prefixes": shuffled.predictor[:, 0]}
        advantages["prefix_only"] = np.zeros(len(actions))
        figures.errors = {name: _errors(scored, values) for name, values in advantages.items()}
        figures.calibration = _calibration(scored)
        if sample.has_outcomes:
            figures.beyond_prefix = {name: beyond_prefix(scored, x, is_open) for name, x in predictors.items()}

    scores = scores_by_scorer(scored, shuffled)
    if len(scored.dialogues) > 1:
        figures.selection = {name: selection(values, clusters) for name, values in scores.items()}
    if len(np.unique(ratings[np.isfinite(ratings)])) > 1:
        logged = {name: values[:, 0] for name, values in scores.items()} | {"pair": rated_scores}
        figures.agreement = {name: agreement(x, ratings, groups, keys, clusters) for name, x in logged.items()}
    return figures


def scores_by_scorer(scored: ScoredTurns, shuffled: Scores) -> dict[str, Floats]:
    """Return each scorer's scores, (turns, candidates). Length prefers short replies if outcomes do."""
    sample = scored.sample
    return {
        "pair": scored.pair.score,
        "shuffled_prefixes": shuffled.score,
        "prefix_blind": sample.blind_advantages[scored.candidates],
        "reply_length": sample.log_lengths[scored.candidates] * (-1 if sample.length_slope < 0 else 1),
    }


def beyond_prefix(scored: ScoredTurns, predictions: Floats, rows: Mask) -> Estimate:
    """Return the correlation of the return with that part of the predictions which the prefix does not explain.

    Both lose their regression on all that is known of the prefix. A false signal thus needs the same thing to be
    missed on both sides.
    """
    sample, actions = scored.sample, scored.actions[rows]
    controls = _prefix_controls(scored)[rows]
    if len(controls) <= 2 * controls.shape[1]:
        return Estimate()
    returns = centred(sample.targets[actions])
    both = np.column_stack([centred(predictions[rows]), returns])
    x, y = (both - controls @ np.linalg.lstsq(controls, both)[0]).T
    columns = [x * y, x * x, returns**2]
    return bootstrap(lambda xy, xx, yy: xy / np.sqrt(xx * yy), columns, sample.clusters[actions], LEVEL)


def _prefix_controls(scored: ScoredTurns) -> Floats:
    """Return what is known of each prefix, (turns, k): V, and what the model thinks of other and earlier replies."""
    sample, actions, predictor = scored.sample, scored.actions, scored.pair.predictor
    values = sample.values[actions]
    other_replies, other_fits = predictor[:, 1:], scored.pair.fit[:, 1:]
    odds_of_fitting = other_fits / (1.001 - other_fits) + 1e-9
    logged = np.zeros(len(sample.targets))
    logged[actions] = centred(predictor[:, 0])
    earlier = sample.sum_before(logged)[actions]
    return np.column_stack(
        [
            sample.prefix_features[actions],
            *(values**power for power in (1, 2, 3)),
            other_replies.mean(1),
            np.average(other_replies, 1, odds_of_fitting),
            earlier,
            earlier / sample.turn_numbers[actions].clip(1),
        ]
    )


def _errors(scored: ScoredTurns, advantages: Floats) -> Errors:
    predicted, observed, clusters = _predicted_and_observed(scored, advantages)
    missed = observed - predicted
    return Errors(mean(missed**2, clusters), mean(abs(missed), clusters), slope(predicted, observed, clusters))


def _calibration(scored: ScoredTurns) -> list[CalibrationBin]:
    """Sort turns into bins of equal size by their advantage, and say how far their returns were above V(prefix)."""
    predicted, observed, clusters = _predicted_and_observed(scored, scored.pair.advantage[:, 0])
    if not predicted.any():
        return []
    bins = [rows for rows in np.array_split(np.argsort(predicted), _CALIBRATION_BINS) if len(rows)]
    return [CalibrationBin(float(predicted[rows].mean()), mean(observed[rows], clusters[rows])) for rows in bins]


def _predicted_and_observed(scored: ScoredTurns, advantages: Floats) -> tuple[Floats, Floats, Clusters]:
    sample, actions = scored.sample, scored.actions[scored.is_open]
    observed = (sample.targets - sample.open_values)[actions]
    return centred(advantages[scored.is_open]), observed, sample.clusters[actions]


def selection(scores: Floats, clusters: Clusters) -> Estimate:
    """Return how often the first of each row of `scores` is the highest. A tie counts as a share of a hit."""
    best = scores == scores.max(1, keepdims=True)
    return mean(best[:, 0] / best.sum(1), clusters)


def ratings_of(sample: Sample, sheets: dict[int, Rating]) -> Floats:
    """Return each action's rating, or NaN. They come from the first source that has any, as each has its own unit.

    The sources are sheets, a triples file's advantages, turn rewards, and the outcomes of dialogues that differ only in
    their last reply.
    """
    turns = sample.turns
    from_sheets = np.array([sheets[key].value if key in sheets else np.nan for key in sample.keys.tolist()])
    for ratings in (from_sheets, turns.given, turns.rewards):
        if np.isfinite(ratings).any():
            return ratings
    outcomes = np.full(len(sample.keys), np.nan)
    outcomes[turns.last_actions] = sample.logs.outcomes
    rivalled = np.concatenate([[], *rivals(sample.prefix_keys, sample.keys, outcomes)])
    return np.where(np.isin(np.arange(len(outcomes)), rivalled), outcomes, np.nan)


def rivals(prefixes: Clusters, replies: Clusters, ratings: Floats) -> list[Index]:
    """Return the rows of each prefix that has different replies with different ratings."""
    rows = np.flatnonzero(np.isfinite(ratings))
    rows = rows[np.argsort(prefixes[rows], kind="stable")]
    _, starts = np.unique(prefixes[rows], return_index=True)
    groups = [group[:_MOST_RIVALS] for group in np.split(rows, starts[1:])]
    return [group for group in groups if len(group) > 1 and _ordered_pairs(group, replies, ratings).any()]


def agreement(scores: Floats, ratings: Floats, groups: list[Index], replies: Clusters, clusters: Clusters) -> Agreement:
    """Compare scores with ratings, overall and within the `groups` that `rivals` found."""
    correlations, accuracies = np.zeros((2, len(groups)))
    for index, group in enumerate(groups):
        x, y = centred(rankdata(scores[group])), centred(rankdata(ratings[group]))
        correlations[index] = x @ y / np.sqrt((x @ x) * (y @ y)) if x.any() else 0
        signs = np.sign(x[:, None] - x)[_ordered_pairs(group, replies, ratings)]
        accuracies[index] = (1 + signs.mean()) / 2
    rated = np.isfinite(ratings)
    overall = spearman(scores[rated], ratings[rated], clusters[rated])
    group_clusters = clusters[[group[0] for group in groups]]
    return Agreement(overall, mean(correlations, group_clusters), mean(accuracies, group_clusters))


def _ordered_pairs(group: Index, replies: Clusters, ratings: Floats) -> Mask:
    """Return whether the row's reply differs from the column's, and is rated higher: (rivals, rivals)."""
    return (ratings[group, None] > ratings[group]) & (replies[group, None] != replies[group])
