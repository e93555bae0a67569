"""What the model makes of logged turns, and of other logged replies in their place."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pair_agent.dialogue import Message
from pair_agent.evaluate.sample import Sample
from pair_agent.progress import progress
from pair_agent.rerank.reranker import Request, Reranker
from pair_agent.reward.text import Floats, Index, gather_segments

CANDIDATES = 10
_BLOCK_MESSAGES = 8000


class Judged(NamedTuple):
    """The fields of `Details`, each (turns, candidates). Candidate 0 is the logged reply."""

    score: Floats
    advantage: Floats
    fit: Floats
    uncertainty: Floats


@dataclass(frozen=True)
class Scored:
    sample: Sample
    dialogues: Index
    candidates: Index
    """(turns, candidates) Actions of the sample. The others are drawn without regard to the logged reply, so their
    scores tell only of the prefix, and a scorer that ignores the prefix picks the logged one by chance exactly."""
    pair: Judged

    @classmethod
    def of(cls, reranker: Reranker, sample: Sample, dialogues: Index, seed: int, width: int = CANDIDATES) -> "Scored":
        actions, starts = gather_segments(sample.turns.action_starts, dialogues)
        own = np.repeat(np.diff(starts), np.diff(starts))[:, None]
        ends = np.repeat(starts[1:], np.diff(starts))[:, None]
        draws = np.random.default_rng(seed).integers((len(actions) - own).clip(1), size=(len(actions), width - 1))
        candidates = np.column_stack([actions, actions[(ends + draws) % len(actions)]])  # from other dialogues
        return cls(sample, dialogues, candidates, _judge(reranker, sample, actions, candidates))

    @property
    def actions(self) -> Index:
        return self.candidates[:, 0]

    def with_shuffled_prefixes(self, reranker: Reranker) -> Judged:
        """The same candidates after the next dialogue's prefix of that length. Rivals for a prefix get the same one."""
        sample, starts = self.sample, self.sample.turns.action_starts
        owners = np.searchsorted(self.dialogues, sample.turns.dialogue_of[self.actions])
        # Half way round, as neighbours may be rivals for one prefix.
        others = np.roll(self.dialogues, len(self.dialogues) // 2)[owners]
        prefixes = np.minimum(starts[others] + sample.numbers[self.actions], starts[others + 1] - 1)
        _, first, same = np.unique(sample.prefixes[self.actions], return_index=True, return_inverse=True)
        return _judge(reranker, sample, prefixes[first[same]], self.candidates)


def prefixes_of(sample: Sample, actions: Iterable[int]) -> Iterator[Sequence[Message]]:
    turns, current, messages = sample.turns, -1, ()
    for action in actions:
        if (dialogue := turns.dialogue_of[action]) != current:
            current, messages = dialogue, sample.logs[dialogue].messages
        yield messages[: turns.actions[action] - turns.starts[dialogue]]


def _judge(reranker: Reranker, sample: Sample, prefixes: Index, candidates: Index) -> Judged:
    """Row i scores the replies `candidates[i]` after the prefix of the action `prefixes[i]`."""
    reranker = Reranker(reranker.model, disk=sample.vectors)  # which training has filled
    order = np.argsort(prefixes, kind="stable")  # successive turns of a dialogue share one pass over it
    sizes = sample.turns.actions[prefixes] - sample.turns.starts[sample.turns.dialogue_of[prefixes]] + CANDIDATES
    judged = np.empty((*candidates.shape, len(Judged._fields)))
    with progress("Scoring turns", len(order)) as advance:
        for block in np.split(order, np.flatnonzero(np.diff(sizes[order].cumsum() // _BLOCK_MESSAGES)) + 1):
            replies = ([sample.replies[action] for action in row] for row in candidates[block])
            rows = reranker.details_many(list(map(Request, prefixes_of(sample, prefixes[block]), replies)))
            judged[block] = [[[details[name] for name in Judged._fields] for details in row] for row in rows]
            advance(len(block))
    return Judged(*np.moveaxis(judged, -1, 0))
