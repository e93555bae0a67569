"""`pair review`: which turns a person should rate, and how the model agrees with their ratings."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from pair_agent.errors import PairError
from pair_agent.evaluate.config import ReviewConfig
from pair_agent.evaluate.examples import at_odds
from pair_agent.evaluate.held_out import HeldOut
from pair_agent.evaluate.intervals import Estimate, spearman
from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.scoring import Scored, prefixes_of
from pair_agent.evaluate.sheet import Row, cell, plain
from pair_agent.logs.corpus import Logs
from pair_agent.progress import say
from pair_agent.rerank.reranker import Reranker
from pair_agent.reward.ratings import Rating, row_id
from pair_agent.reward.seen import turn_keys
from pair_agent.reward.text import Mask, gather_segments

_MOST_OF_A_DIALOGUE = 2


@dataclass(frozen=True)
class Check:
    """Spearman's correlations with ratings."""

    turns: int
    pair: Estimate
    reply_length: Estimate
    fair_turns: int
    fair: Estimate
    """PAIR's, on the turns that were drawn at random from dialogues new to the model."""
    absent: int
    """Ratings of turns that are not in the logs."""

    def describe(self) -> str:
        lines = [
            f"On {self.turns:,} rated turns, scores and ratings have a rank correlation of {self.pair.text('.2f')}. "
            f"For reply length it is {self.reply_length.text('.2f')}."
        ]
        if not self.fair_turns:
            lines.append("These turns were chosen or trained on, so that is biased. For a fair check, pick at random.")
        elif self.fair_turns < self.turns:
            lines.append(
                f"The fair figure is {self.fair.text('.2f')}, on the {self.fair_turns:,} random held-out turns."
            )
        if self.absent:
            lines.append(f"{self.absent:,} more rated turns are not in these logs.")
        return "\n".join(lines)


def choose_turns(
    reranker: Reranker, logs: Logs, config: ReviewConfig, rated: dict[int, Rating], among: Mask | None = None
) -> list[Row]:
    """Turns that are not `rated` yet, in random order.

    Unless `among` names the dialogues, a random sample is of those new to the model, so that it can check it, and the
    others are from outside the test split, so that training will learn from them.
    """
    if among is None:
        among = HeldOut.of(logs, reranker.folder, config).new if config.pick == "random" else logs.splits != "test"
    if not among.any():
        raise PairError("No dialogue is new to the model, so none can check it. Use newer logs, or another --pick.")
    rng, pick = np.random.default_rng(config.seed), config.pick
    most = max(config.max_dialogues, config.turns)
    if pick == "random":  # or those with an outcome would come first
        among = np.isin(np.arange(len(logs)), rng.permutation(np.flatnonzero(among))[:most])
    sample = Sample.draw(logs, among, reranker, config.model_copy(update={"max_dialogues": most}))
    if pick == "at-odds" and not sample.varies:
        say("There are no outcomes for a turn to be at odds with, so the most uncertain turns are picked.")
        pick = "uncertain"
    order = rng.permutation(gather_segments(sample.turns.action_starts, sample.chosen)[0])
    if pick != "random":
        scored = Scored.of(reranker, sample, sample.chosen, config.seed, width=1)
        worth = at_odds(scored) if pick == "at-odds" else scored.pair.uncertainty[:, 0]
        # The actions of the chosen dialogues are the sample's first, so they index `worth`.
        order = order[np.lexsort((-worth[order], sample.closing[order]))]
        order = order[np.argsort(_repeats(sample.turns.dialogue_of[order]) // _MOST_OF_A_DIALOGUE, kind="stable")]
    fresh = (_repeats(sample.keys[order]) == 0) & ~np.isin(sample.keys[order], np.fromiter(rated, np.uint64))
    actions = rng.permutation(order[fresh][: config.turns])
    if not len(actions):
        raise PairError("Every turn that could be picked has a rating already.")
    return [
        Row(
            row_id(sample.keys[action]),
            f"turn {sample.numbers[action] + 1} of {plain(sample.logs.ids[sample.turns.dialogue_of[action]])[:200]}",
            cell(prefix),
            cell([sample.replies[action]]),
            None,
            pick,
        )
        for action, prefix in zip(actions, prefixes_of(sample, actions), strict=True)
    ]


def check_ratings(reranker: Reranker, logs: Logs, config: ReviewConfig, rated: dict[int, Rating]) -> Check:
    wanted = np.array([any(key in rated for _, key in turn_keys(dialogue)) for dialogue in logs])
    if not wanted.any():
        raise PairError("None of the rated turns is in these logs. Pass the logs that the sheet was made from.")
    sample = Sample.draw(logs, wanted, reranker, config.model_copy(update={"max_dialogues": len(logs)}))
    scored = Scored.of(reranker, sample, sample.chosen, config.seed, width=1)
    keys = sample.keys[scored.actions]
    actions = np.flatnonzero(np.isin(keys, np.fromiter(rated, np.uint64)) & (_repeats(keys) == 0))
    values, at_random = np.array([rated[key] for key in keys[actions].tolist()]).T
    new = HeldOut.of(logs, reranker.folder, config).new[sample.origins[sample.turns.dialogue_of[actions]]]
    scores, clusters, fair = scored.pair.score[actions, 0], sample.clusters[actions], new & (at_random > 0)
    return Check(
        len(actions),
        spearman(scores, values, clusters),
        spearman(sample.lengths[actions], values, clusters),
        int(fair.sum()),
        spearman(scores[fair], values[fair], clusters[fair]),
        len(rated) - len(actions),
    )


def _repeats(values: np.ndarray) -> np.ndarray:
    """For each entry, how many before it are equal to it."""
    counts: Counter[int] = Counter()
    repeats = np.zeros(len(values), int)
    for index, value in enumerate(values.tolist()):
        repeats[index] = counts[value]
        counts[value] += 1
    return repeats
