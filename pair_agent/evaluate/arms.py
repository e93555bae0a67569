"""The statistics of an A/B test: each arm's figures, their differences, and the sample size still needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pair_agent.evaluate.intervals import FEWEST_CLUSTERS, Estimate, bootstrap
from pair_agent.reward.text import Floats

SUCCESS = "success"
_Z, _Z_POWER = ndtri(0.975), ndtri(0.8)


class Conversation(NamedTuple):
    outcome: float | None
    turns: int
    measures: dict[str, float]
    weight: float = 1.0


class Arm(NamedTuple):
    name: str
    conversations: Sequence[Conversation]


@dataclass(frozen=True)
class ArmFigures:
    name: str
    conversations: int
    figures: dict[str, Estimate]
    less_a: dict[str, Estimate]
    """Each figure less that of the first arm."""


def compare(arms: Sequence[Arm], paired: bool) -> list[ArmFigures]:
    """Every arm against the first. If `paired`, the arms' conversations are with the same users, in one order."""
    everyone = [each for arm in arms for each in arm.conversations]
    outcomes = [each.outcome for each in everyone if each.outcome is not None]
    ends = (0, 1) if set(outcomes) <= {0, 1} else (min(outcomes), max(outcomes))
    names = list(dict.fromkeys(name for each in everyone for name in each.measures))
    tables = [_table(arm, names, sum(ends) / 2, len(outcomes) < len(everyone)) for arm in arms]
    results = []
    for arm, table in zip(arms, tables, strict=True):
        figures, differences = {}, {}
        for name, own in table.items():
            # A sample of all successes must not pass for certainty, so each arm is lent a success and a failure.
            lent = ends if name == SUCCESS else ()
            figures[name] = _estimate([own], [lent], paired)
            if table is not tables[0]:
                differences[name] = _estimate([own, tables[0][name]], [lent, lent[::-1]], paired)
        results.append(ArmFigures(arm.name, len(arm.conversations), figures, differences))
    return results


def still_needed(gain: Estimate, sample: int, smallest: float) -> int | None:
    """How much more of a `sample` finds this gain, or `smallest` if that is larger, 80% of the time at the 5% level.

    0 once the interval leaves out 0. None if there is no interval to reckon from.
    """
    if math.isnan(gain.low):
        return None
    if gain.low > 0 or gain.high < 0:
        return 0
    error = (gain.high - gain.low) / (2 * _Z)
    return max(0, math.ceil(sample * ((_Z + _Z_POWER) * error / max(abs(gain.value), smallest)) ** 2) - sample)


def _table(arm: Arm, measures: list[str], pass_mark: float, with_coverage: bool) -> dict[str, Floats]:
    """For each figure, (2, conversations): the weighted value, and the weight, which is 0 where it is unknown."""
    rows = arm.conversations
    outcomes, turns = np.array([each.outcome for each in rows], float), np.array([each.turns for each in rows], float)
    columns = {
        SUCCESS: outcomes,
        "turns": turns,
        "turns_per_success": np.where(outcomes > pass_mark, turns, np.nan),
        **({"outcome_known": np.isfinite(outcomes) * 1.0} if with_coverage else {}),
    }
    columns |= {n: np.array([each.measures.get(n) for each in rows], float) for n in measures if n not in columns}
    weights = np.array([each.weight for each in rows])
    return {name: np.stack([np.nan_to_num(x), np.isfinite(x)]) * weights for name, x in columns.items()}


def _estimate(sides: list[Floats], lent: list[tuple[float, ...]], paired: bool) -> Estimate:
    """The mean of one side, or that less the mean of a second. The `lent` values widen its interval only."""

    def statistic(total: Floats, weight: Floats, *other: Floats) -> Floats:
        return total / weight - (other[0] / other[1] if other else 0)

    known = min(np.count_nonzero(side[1]) for side in sides)
    value = float(statistic(*np.concatenate([side.sum(1) for side in sides]))) if known else math.nan
    if known < FEWEST_CLUSTERS:
        return Estimate(value)
    sides = [
        np.hstack([side, np.array([values, np.ones(len(values))]) * side[1].max()])
        for side, values in zip(sides, lent, strict=True)
    ]
    if not paired and len(sides) == 2:
        first, second = sides
        sides = [np.hstack([first, 0 * second]), np.hstack([0 * first, second])]
    interval = bootstrap(statistic, list(np.vstack(sides)), np.arange(sides[0].shape[1]))
    return Estimate(value, interval.low, interval.high)
