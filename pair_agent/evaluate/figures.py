"""Every figure of the report, for PAIR and for each baseline."""

from dataclasses import dataclass, field

import numpy as np

from pair_agent.evaluate.intervals import Estimate
from pair_agent.evaluate.outcomes import Bin, Errors, beyond_prefix, calibration, errors, open_turns, predictor
from pair_agent.evaluate.ranking import Agreement, agreement, rivals, selection
from pair_agent.evaluate.scoring import Judged, Scored
from pair_agent.reward.text import Floats

TITLES = {
    "pair": "PAIR",
    "shuffled_prefixes": "PAIR, prefixes shuffled",
    "prefix_blind": "Prefix-blind model",
    "reply_length": "Reply length",
    "prefix_only": "V(prefix) alone",
}


@dataclass(frozen=True)
class Figures:
    """Each dict is by scorer, and is empty where the logs have nothing to measure it on."""

    turns: int = 0
    open_turns: int = 0
    """Those with an outcome that do not close their dialogue."""
    open_clusters: int = 0
    """How many independent dialogues or groups those come from."""
    rated_turns: int = 0
    rivalled_prefixes: int = 0
    beyond_prefix: dict[str, Estimate] = field(default_factory=dict)
    errors: dict[str, Errors] = field(default_factory=dict)
    calibration: list[Bin] = field(default_factory=list)
    selection: dict[str, Estimate] = field(default_factory=dict)
    agreement: dict[str, Agreement] = field(default_factory=dict)


def scores_of(scored: Scored, shuffled: Judged) -> dict[str, Floats]:
    """By scorer, (turns, candidates). Length prefers short replies if outcomes do."""
    sample = scored.sample
    return {
        "pair": scored.pair.score,
        "shuffled_prefixes": shuffled.score,
        "prefix_blind": sample.blind[scored.candidates],
        "reply_length": sample.lengths[scored.candidates] * (-1 if sample.length_slope < 0 else 1),
    }


def measure(scored: Scored, shuffled: Judged, ratings: Floats) -> Figures:
    """`ratings` has an entry for each action of the sample."""
    sample, actions, scores = scored.sample, scored.actions, scores_of(scored, shuffled)
    advantages = {
        "pair": scored.pair.advantage[:, 0],
        "shuffled_prefixes": shuffled.advantage[:, 0],
        "prefix_blind": sample.blind_among(~sample.closing)[actions],
        "reply_length": sample.lengths[actions] * sample.length_slope,
    }
    predictors = advantages | {"pair": predictor(scored.pair)[:, 0], "shuffled_prefixes": predictor(shuffled)[:, 0]}
    advantages["prefix_only"] = np.zeros(len(actions))
    rows, clusters, keys, ratings = open_turns(scored), sample.clusters[actions], sample.keys[actions], ratings[actions]
    groups, varies = rivals(sample.prefixes[actions], keys, ratings), len(np.unique(sample.targets[actions[rows]])) > 1
    rated = len(np.unique(ratings[np.isfinite(ratings)])) > 1
    return Figures(
        turns=len(actions),
        open_turns=int(rows.sum()),
        open_clusters=len(np.unique(clusters[rows])),
        rated_turns=int(np.isfinite(ratings).sum()),
        rivalled_prefixes=len(groups),
        beyond_prefix={
            n: beyond_prefix(scored, x, rows) for n, x in predictors.items() if varies and sample.has_outcomes
        },
        errors={name: errors(scored, x) for name, x in advantages.items() if varies},
        calibration=calibration(scored) if varies else [],
        selection={name: selection(x, clusters) for name, x in scores.items() if len(scored.dialogues) > 1},
        agreement={name: agreement(x[:, 0], ratings, groups, keys, clusters) for name, x in scores.items() if rated},
    )
