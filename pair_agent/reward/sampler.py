"""Training batches: dialogues on one topic, so that their replies are hard negatives for each other, and some junk."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2

from pair_agent.dialogue import ROLES
from pair_agent.reward.batch import Batch
from pair_agent.reward.encoded import Encoded
from pair_agent.reward.negatives import Negatives
from pair_agent.reward.texts import Index, spans

_BATCHES_PER_TOPIC = 5
_MIXED_SHARE = 0.2
"""Of dialogues that go into batches of any topic, or else a reply on the wrong topic would never be seen."""
_USER_NEGATIVES, _JUNK_NEGATIVES = 16, 8
_MAX_ACTIONS = 512
"""A longer dialogue gives a sample of its actions each epoch, which keeps the cost linear in its length."""


class Example(NamedTuple):
    batch: Batch
    """The first P candidates are the logged actions of the P prefixes. The rest are negatives."""
    actions: Index
    """(P,) Which actions of the logs those are."""
    swapped: Index
    """The prefixes for which the last candidates are, in this order, the action with one value swapped."""


class Sampler:
    def __init__(self, encoded: Encoded, negatives: Negatives, dialogues: Index, batch_actions: int, seed: int) -> None:
        self._junk_rows, self._swap_rows = np.split(encoded.extra_rows, [len(negatives.junk)])
        self._swap_of = negatives.swap_of
        self._encoded, self._dialogues, self._batch_actions, self._seed = encoded, dialogues, batch_actions, seed
        self._counts = np.diff(encoded.turns.action_starts)[dialogues]
        self._lengths = np.diff(encoded.turns.starts)[dialogues]
        self.actions = int(self._counts.clip(max=_MAX_ACTIONS).sum())
        """How many an epoch has."""
        self._topics = self._find_topics(min(len(dialogues), self.actions // (batch_actions * _BATCHES_PER_TOPIC), 500))

    def plan(self, epoch: int) -> list[Index]:
        """The dialogues of each step. It depends on the seed and the epoch alone."""
        rng = np.random.default_rng([self._seed, epoch])
        topics = np.where(rng.random(len(self._topics)) < _MIXED_SHARE, -1, self._topics)
        steps: list[list[int]] = [[]]
        actions = longest = 0
        for index in np.lexsort((self._lengths * rng.lognormal(0, 0.25, len(topics)), topics)):
            longest = max(longest, self._lengths[index])
            if steps[-1] and (actions >= self._batch_actions or longest * len(steps[-1]) > 16 * self._batch_actions):
                steps.append([])
                actions, longest = 0, self._lengths[index]
            steps[-1].append(self._dialogues[index])
            actions += self._counts[index]
        return [np.array(steps[index]) for index in rng.permutation(len(steps))]

    def example(self, dialogues: Index, epoch: int) -> Example:
        rng = np.random.default_rng([self._seed, epoch, dialogues[0]])
        encoded, turns = self._encoded, self._encoded.turns
        messages, starts = spans(turns.starts, dialogues)
        actions, offsets = spans(turns.action_starts, dialogues)
        kept = np.sort(rng.permutation(len(actions))[:_MAX_ACTIONS])
        actions, owner = actions[kept], np.searchsorted(offsets, kept, side="right") - 1
        ends = turns.actions[actions] - turns.starts[dialogues][owner] + starts[owner]
        rows, roles = encoded.rows[messages], turns.roles[messages]
        users = rng.permutation(rows[roles == ROLES.index("user")])[:_USER_NEGATIVES]
        swapped = np.flatnonzero(self._swap_of[actions] >= 0)
        swaps = self._swap_rows[self._swap_of[actions[swapped]]]
        candidates = np.concatenate([rows[ends], users, rng.choice(self._junk_rows, _JUNK_NEGATIVES), swaps])
        batch = Batch(encoded.table, starts, rows, roles, owner, ends, candidates).compacted()
        return Example(batch, actions, swapped)

    def _find_topics(self, count: int) -> Index:
        if count < 2:
            return np.zeros(len(self._dialogues), int)
        encoded, rng = self._encoded, np.random.default_rng(self._seed)
        starts, vectors = encoded.turns.starts, encoded.table.vectors
        axes = rng.standard_normal((vectors.shape[1], 96), np.float32)
        means = np.stack(
            [
                vectors[encoded.rows[starts[d] : starts[d + 1]][:40]].astype(np.float32).mean(0) @ axes
                for d in self._dialogues
            ]
        )
        means -= means.mean(0)
        means /= np.linalg.norm(means, axis=1, keepdims=True) + 1e-9
        with warnings.catch_warnings(action="ignore"):  # of an empty topic, which does no harm
            return kmeans2(means, count, minit="points", rng=rng)[1]
