"""Do replies predict outcomes beyond what their prefixes already do?"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from pair_agent.evaluate.intervals import Estimate, bootstrap, centred, mean, slope
from pair_agent.evaluate.scoring import Judged, Scored
from pair_agent.reward.text import Floats, Mask

LEVEL = 0.99
MARGIN = 0.01
"""What a signal must clear. No model of the prefix is perfect, and with enough logs any flaw in it is significant."""
_BINS = 8


@dataclass(frozen=True)
class Errors:
    """Of V(prefix) plus a scorer's advantage, as a prediction of the return."""

    mse: Estimate
    mae: Estimate
    calibration_slope: Estimate
    """How much the return moves for each unit of advantage. 1 is calibrated."""


@dataclass(frozen=True)
class Bin:
    predicted: float
    observed: Estimate


def predictor(judged: Judged) -> Floats:
    """(turns, candidates) The advantage; or for a model that has none, the rank of the score."""
    return judged.advantage if np.ptp(judged.advantage) else rankdata(judged.score).reshape(judged.score.shape)


def open_turns(scored: Scored) -> Mask:
    """Those with a known target that do not close their dialogue."""
    return (np.isfinite(scored.sample.targets) & ~scored.sample.closing)[scored.actions]


def beyond_prefix(scored: Scored, predictions: Floats, rows: Mask) -> Estimate:
    """The correlation of the return with that part of the predictions which the prefix does not explain.

    Both lose their regression on all that is known of the prefix: V, and what the model thinks of other replies
    there and of the earlier ones. A false signal thus needs the same thing to be missed on both sides.
    """
    sample, actions, pair = scored.sample, scored.actions, predictor(scored.pair)
    others, odds = pair[:, 1:], scored.pair.fit[:, 1:] / (1.001 - scored.pair.fit[:, 1:]) + 1e-9
    logged = np.zeros(len(sample.targets))
    logged[actions] = centred(pair[:, 0])
    earlier, values = sample.sum_before(logged)[actions], sample.values[actions]
    known = np.column_stack(
        [
            sample.prefix_evidence[actions],
            *(values**power for power in (1, 2, 3)),
            *(others.mean(1), np.average(others, 1, odds)),
            *(earlier, earlier / sample.numbers[actions].clip(1)),
        ]
    )[rows]
    if len(known) <= 2 * known.shape[1]:
        return Estimate(np.nan)
    both = np.column_stack([centred(predictions[rows]), centred(sample.targets[actions[rows]])])
    x, y = (both - known @ np.linalg.lstsq(known, both)[0]).T
    columns = [x * y, x * x, both[:, 1] ** 2]
    return bootstrap(lambda xy, xx, yy: xy / np.sqrt(xx * yy), columns, sample.clusters[actions[rows]], LEVEL)


def errors(scored: Scored, advantages: Floats) -> Errors:
    predicted, observed, clusters = _predicted_and_observed(scored, advantages)
    missed = observed - predicted
    return Errors(mean(missed**2, clusters), mean(abs(missed), clusters), slope(predicted, observed, clusters))


def calibration(scored: Scored) -> list[Bin]:
    """Turns in bins of equal size by their advantage, and how far their returns were above V(prefix)."""
    predicted, observed, clusters = _predicted_and_observed(scored, scored.pair.advantage[:, 0])
    bins = np.array_split(np.argsort(predicted), _BINS) if predicted.any() else []
    return [Bin(float(predicted[rows].mean()), mean(observed[rows], clusters[rows])) for rows in bins if len(rows)]


def _predicted_and_observed(scored: Scored, advantages: Floats) -> tuple[Floats, Floats, np.ndarray]:
    sample, rows = scored.sample, open_turns(scored)
    actions = scored.actions[rows]
    return centred(advantages[rows]), (sample.targets - sample.expected)[actions], sample.clusters[actions]
