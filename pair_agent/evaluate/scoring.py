"""What the model makes of logged turns, and of other logged replies in their place."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.stats import centred
from pair_agent.progress import progress
from pair_agent.rerank.reranker import Request, Reranker
from pair_agent.reward.text import Floats, Index, Mask, gather_segments

CANDIDATES = 10
_BLOCK_MESSAGES = 8000
_MOST_FULL_SCORES = 500


class Scores(NamedTuple):
    """These are the fields of `Details`, each (turns, candidates). Candidate 0 is the logged reply."""

    score: Floats
    advantage: Floats
    fit: Floats
    uncertainty: Floats

    @property
    def predictor(self) -> Floats:
        """This is to predict outcomes: the advantage, or for a model that has none, the rank of the score."""
        return self.advantage if np.ptp(self.advantage) else rankdata(self.score).reshape(self.score.shape)


@dataclass(frozen=True)
class ScoredTurns:
    sample: Sample
    dialogues: Index
    candidates: Index
    """These are actions of the sample, (turns, candidates). The others are drawn without regard to the logged reply, so
    their scores tell only of the prefix, and a scorer that ignores the prefix picks the logged one by chance."""
    pair: Scores

    @property
    def actions(self) -> Index:
        return self.candidates[:, 0]

    @property
    def is_open(self) -> Mask:
        return self.sample.is_open[self.actions]

    def with_shuffled_prefixes(self, reranker: Reranker) -> Scores:
        """Score the same candidates after another dialogue's prefix of that length. Equal prefixes stay equal."""
        sample, starts = self.sample, self.sample.turns.action_starts
        places = np.searchsorted(self.dialogues, sample.turns.dialogue_of[self.actions])
        # The other dialogue is half way round, as neighbours may share a prefix.
        others = np.roll(self.dialogues, len(self.dialogues) // 2)[places]
        prefixes = np.minimum(starts[others] + sample.turn_numbers[self.actions], starts[others + 1] - 1)
        _, first, same = np.unique(sample.prefix_keys[self.actions], return_index=True, return_inverse=True)
        return _score(reranker, sample, prefixes[first[same]], self.candidates)


def score_turns(
    reranker: Reranker, sample: Sample, dialogues: Index, seed: int, width: int = CANDIDATES
) -> ScoredTurns:
    """Score each logged reply of these dialogues, and in its place `width` - 1 replies from the other dialogues."""
    actions, starts = gather_segments(sample.turns.action_starts, dialogues)
    counts = np.diff(starts)
    own_count = np.repeat(counts, counts)[:, None]
    own_end = np.repeat(starts[1:], counts)[:, None]
    offsets = np.random.default_rng(seed).integers((len(actions) - own_count).clip(1), size=(len(actions), width - 1))
    candidates = np.column_stack([actions, actions[(own_end + offsets) % len(actions)]])
    return ScoredTurns(sample, dialogues, candidates, _score(reranker, sample, actions, candidates))


def full_scores(reranker: Reranker, scored: ScoredTurns, rows: Mask) -> Floats:
    """Return each logged reply's score. In `rows`, if they are few, it includes the slow meaning check."""
    scores = scored.pair.score[:, 0].copy()
    actions = scored.actions[rows]
    if reranker.model.meaning and 0 < len(actions) <= _MOST_FULL_SCORES:
        replies = ([scored.sample.replies[action]] for action in actions)
        requests = list(map(Request, scored.sample.prefixes(actions), replies))
        scores[rows] = [details.score for [details] in reranker.details_many(requests)]
    return scores


def at_odds(scored: ScoredTurns) -> Floats:
    """Return for each turn how far the model's opinion and the result point opposite ways. NaN is unknown."""
    return -centred(scored.pair.predictor[:, 0]) * scored.sample.residuals[scored.actions]


def _score(reranker: Reranker, sample: Sample, prefixes: Index, candidates: Index) -> Scores:
    """Row i scores the replies `candidates[i]` after the prefix of the action `prefixes[i]`."""
    reranker = Reranker(reranker.model, disk=sample.vectors, check_meaning=False)
    turns = sample.turns
    order = np.argsort(prefixes, kind="stable")  # successive turns of a dialogue share one pass over it
    message_counts = turns.actions[prefixes] - turns.starts[turns.dialogue_of[prefixes]] + CANDIDATES
    block_numbers = message_counts[order].cumsum() // _BLOCK_MESSAGES
    scores = np.empty((*candidates.shape, len(Scores._fields)))
    with progress("Scoring turns", len(order)) as advance:
        for block in np.split(order, np.flatnonzero(np.diff(block_numbers)) + 1):
            replies = ([sample.replies[action] for action in row] for row in candidates[block])
            rows = reranker.details_many(list(map(Request, sample.prefixes(prefixes[block]), replies)))
            scores[block] = [[[details[name] for name in Scores._fields] for details in row] for row in rows]
            advance(len(block))
    return Scores(*np.moveaxis(scores, -1, 0))
