"""Training batches: dialogues on one topic, so that their replies are hard negatives for each other, and some junk."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2

from pair_agent.dialogue import ROLES
from pair_agent.reward.batch import Batch
from pair_agent.reward.encoded import Floats
from pair_agent.reward.texts import Index, spans
from pair_agent.reward.training.course import Course

_BATCHES_PER_TOPIC = 5
_MIXED_SHARE = 0.2
"""Of dialogues that go into batches of any topic, or else a reply on the wrong topic would never be seen."""
_USER_NEGATIVES, _JUNK_NEGATIVES = 16, 8
_UNCLEAR_SHARE = 0.7
"""Of the advantages, those nearest 0 wait while a curriculum is at its easiest."""


class Sizes(NamedTuple):
    actions: int
    """About how many a batch has."""
    most_actions: int = 512
    """A longer dialogue gives a sample of its actions each epoch, which keeps the cost linear in its length."""
    rivals: int = 0
    """How many negatives to choose for each prefix, for a network that does not score all pairs."""


class Example(NamedTuple):
    batch: Batch
    """The first P candidates are the logged actions of the P prefixes. The rest are negatives."""
    choices: Index
    """(P, K) Each prefix's logged action, then its rivals."""
    actions: Index
    """(P,) Which actions of the logs those are."""
    swapped: Index
    """The prefixes for which the last candidates are, in this order, the action with one value swapped."""
    targets: Floats
    """(P,) NaN for those that teach the fit only."""
    weights: Floats
    target_weights: Floats
    labels: Index
    """(P, labels)"""


class Lesson(NamedTuple):
    """All that decides a batch, which is built only when it is needed."""

    sampler: "Sampler"
    dialogues: Index
    epoch: int
    ease: float

    def example(self) -> Example:
        return self.sampler.example(self.dialogues, self.epoch, self.ease)


class Sampler:
    def __init__(self, course: Course, dialogues: Index, sizes: Sizes, seed: int) -> None:
        self.course, self.dialogues, self._sizes, self._seed = course, dialogues, sizes, seed
        self._junk_rows, self._swap_rows = np.split(course.encoded.extra_rows, [len(course.negatives.junk)])
        self._counts = np.diff(course.turns.action_starts)[dialogues]
        self._lengths = np.diff(course.turns.starts)[dialogues]
        self.actions = int(self._counts.clip(max=sizes.most_actions).sum())
        """How many an epoch has."""
        self._topics = self._find_topics(min(len(dialogues), self.actions // (sizes.actions * _BATCHES_PER_TOPIC), 500))
        self._clarities = np.sort(np.abs(course.advantages.targets[np.isfinite(course.advantages.targets)]))

    def plan(self, epoch: int, ease: float = 0.0) -> list[Lesson]:
        """The batches of an epoch. They depend on nothing but the seed and these arguments. `ease` is from 0 to 1."""
        rng, size = np.random.default_rng([self._seed, epoch]), self._sizes.actions
        topics = np.where(rng.random(len(self._topics)) < max(_MIXED_SHARE, ease), -1, self._topics)
        steps: list[list[int]] = [[]]
        actions = longest = 0
        for index in np.lexsort((self._lengths * rng.lognormal(0, 0.25, len(topics)), topics)):
            longest = max(longest, self._lengths[index])
            if steps[-1] and (actions >= size or longest * len(steps[-1]) > 16 * size):
                steps.append([])
                actions, longest = 0, self._lengths[index]
            steps[-1].append(self.dialogues[index])
            actions += self._counts[index]
        return [Lesson(self, np.array(steps[index]), epoch, ease) for index in rng.permutation(len(steps))]

    def example(self, dialogues: Index, epoch: int, ease: float) -> Example:
        rng = np.random.default_rng([self._seed, epoch, dialogues[0]])
        course, encoded, turns = self.course, self.course.encoded, self.course.turns
        messages, starts = spans(turns.starts, dialogues)
        actions, offsets = spans(turns.action_starts, dialogues)
        kept = np.sort(rng.permutation(len(actions))[: self._sizes.most_actions])
        actions, owner = actions[kept], np.searchsorted(offsets, kept, side="right") - 1
        ends = turns.actions[actions] - turns.starts[dialogues][owner] + starts[owner]
        rows, roles = encoded.rows[messages], turns.roles[messages]
        users = rng.permutation(rows[roles == ROLES.index("user")])[: min(_USER_NEGATIVES, self._sizes.actions // 3)]
        junk = rng.choice(self._junk_rows, min(_JUNK_NEGATIVES, 1 + self._sizes.actions // 6))
        swapped = np.flatnonzero(course.negatives.swap_of[actions] >= 0)
        swaps = self._swap_rows[course.negatives.swap_of[actions[swapped]]]
        candidates = np.concatenate([rows[ends], users, junk, swaps])
        batch = Batch(encoded.table, starts, rows, roles, owner, ends, candidates).compacted()

        targets, weights, rated = course.advantages.targets[actions], course.weights[actions], course.advantages.weights
        if ease and len(self._clarities):
            clear = self._clarities[int(ease * _UNCLEAR_SHARE * len(self._clarities))]
            targets = np.where(np.abs(targets) >= clear, targets, np.nan)
        target_weights = weights if rated is None else weights * rated[actions]
        choices = self._choices(len(actions), len(candidates), swapped, rng)
        return Example(batch, choices, actions, swapped, targets, weights, target_weights, course.labels[actions])

    def _choices(self, prefixes: int, candidates: int, swapped: Index, rng: np.random.Generator) -> Index:
        own, swaps = np.arange(prefixes)[:, None], candidates - len(swapped)
        if not self._sizes.rivals:
            return own
        rivals = (own + 1 + rng.random((prefixes, swaps - 1)).argsort(1)[:, : self._sizes.rivals]) % swaps
        rivals[swapped, -1] = np.arange(swaps, candidates)
        return np.hstack([own, rivals])

    def _find_topics(self, count: int) -> Index:
        if count < 2:
            return np.zeros(len(self.dialogues), int)
        encoded, rng = self.course.encoded, np.random.default_rng(self._seed)
        starts, vectors = encoded.turns.starts, encoded.table.vectors
        axes = rng.standard_normal((vectors.shape[1], 96), np.float32)
        means = np.stack(
            [
                vectors[encoded.rows[starts[d] : starts[d + 1]][:40]].astype(np.float32).mean(0) @ axes
                for d in self.dialogues
            ]
        )
        means -= means.mean(0)
        means /= np.linalg.norm(means, axis=1, keepdims=True) + 1e-9
        with warnings.catch_warnings(action="ignore"):  # of an empty topic, which does no harm
            return kmeans2(means, count, minit="points", rng=rng)[1]
