"""Training batches: the logged actions and the negatives that are in each, and in which order they come.

Other logged replies and user messages are negatives as they are. `make_negatives` makes those that no log holds.
"""

import math
import random
import string
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.cluster.vq import kmeans2

from pair_agent.dialogue import ROLES, Dialogue, Message
from pair_agent.reward.advantages import Advantages, Purpose, Source
from pair_agent.reward.config import ResolvedConfig, TrainConfig
from pair_agent.reward.data import Batch, EncodedLogs, Turns
from pair_agent.reward.near_misses import NearMissMaker, sound_actions
from pair_agent.reward.text import SHAPE_BITS, Floats, Index, Mask, gather_segments, segment_ids

SETTLED = 0.5
"""After this share of training, neither expert logs nor a curriculum hold anything back."""
_EXPERTS_ALONE = 0.1
_VALIDATION_DIALOGUES = {"turn-wise": 1000, "flat": 300, "cross": 100}

_BATCHES_PER_TOPIC = 5
_MIXED_SHARE = 0.2
"""This share of dialogues goes into batches of any topic, or a reply on the wrong topic would never be seen."""
_USER_NEGATIVES, _JUNK_NEGATIVES = 16, 8
_UNCLEAR_SHARE = 0.7
"""This share of the advantages, those nearest 0, waits while a curriculum is at its easiest."""

_MAX_SWAPS, _MAX_DIALOGUES = 6000, 5000
_NEAR_MISSES = {"invented_value": 0.6, "false_success": 0.2, "stalling": 0.2}
"""An action's near miss is of one of these kinds, with these odds among those that apply to it."""


class Negatives(NamedTuple):
    junk: list[Message]  # these are wrong after any prefix
    swaps: list[Message]  # these near misses are each wrong in the place of one logged action
    swap_of: Index  # (actions,) the index in `swaps` of each action's near miss, or -1 if it has none


@dataclass(frozen=True)
class EncodedDataset(Source):
    """This is one source of logs, with all that it teaches about each action."""

    encoded: EncodedLogs
    negatives: Negatives
    advantages: Advantages
    weights: Floats  # (actions,)
    labels: Index  # (actions, labels)

    @cached_property
    def teaches_fit(self) -> Mask:
        """An empty action, or one whose tool failed, shows nothing that belongs there."""
        has_words = np.diff(self.encoded.table.offsets)[self.encoded.rows[self.turns.actions]] > 0
        return has_words & (self.feedback.labels["tool_error"] != 1)


def count_new(datasets: Sequence[EncodedDataset], split: str) -> int:
    """Count a split's dialogues, but for replayed ones, which the earlier model has counted."""
    return sum(len(dataset.turns.split(split)) for dataset in datasets if dataset.purpose != "replay")


class BatchSizes(NamedTuple):
    actions: int
    """A batch has about this many."""
    max_actions: int = 512
    """A longer dialogue gives a sample of its actions each epoch, which keeps the cost linear in its length."""
    rivals: int = 0
    """Each prefix gets a whole score for this many negatives. A cross-encoder scores no others at all."""

    @classmethod
    def for_training(cls, config: TrainConfig, device: torch.device) -> Self:
        assert config.batch_actions is not None
        if config.architecture == "turn-wise":
            return cls(config.batch_actions)
        rivals = 3 if device.type == "cpu" else 7
        return cls(config.batch_actions, 2 * config.batch_actions, rivals if config.architecture == "cross" else 0)

    @classmethod
    def for_validation(cls, config: ResolvedConfig) -> Self:
        if config.architecture == "turn-wise":
            return cls(160, rivals=7)
        return cls(config.batch_actions, 2 * config.batch_actions, 15 if config.architecture == "cross" else 7)


class TrainingBatch(NamedTuple):
    inputs: Batch  # the first P candidates are the logged actions of the P prefixes, and the rest are negatives
    choices: Index  # (P, K) each prefix's logged action, then its rivals
    actions: Index  # (P,) which actions of the logs those are
    swapped: Index  # the prefixes whose near misses are the last candidates, in this order
    targets: Floats  # (P,) advantages, or NaN for actions that teach the fit only
    weights: Floats  # (P,) for the fit
    target_weights: Floats  # (P,) for the advantage
    labels: Index  # (P, labels)


class BatchSpec(NamedTuple):
    """This is all that decides a batch, which is built only when it is needed."""

    sampler: "BatchSampler"
    dialogues: Index
    epoch: int
    ease: float

    def build(self) -> TrainingBatch:
        return self.sampler.build(self.dialogues, self.epoch, self.ease)


class BatchSampler:
    """The sampler batches dialogues on one topic, so that their replies are hard negatives for each other."""

    def __init__(self, dataset: EncodedDataset, dialogues: Index, sizes: BatchSizes, seed: int) -> None:
        self.dataset, self.dialogues, self._sizes, self._seed = dataset, dialogues, sizes, seed
        self._junk_rows, self._swap_rows = np.split(dataset.encoded.extra_rows, [len(dataset.negatives.junk)])
        self._action_counts = dataset.turns.action_counts[dialogues]
        self._lengths = np.diff(dataset.turns.starts)[dialogues]
        actions = int(self._action_counts.clip(max=sizes.max_actions).sum())
        self._topics = self._find_topics(min(len(dialogues), actions // (sizes.actions * _BATCHES_PER_TOPIC), 500))
        targets = dataset.advantages.targets
        self._target_sizes = np.sort(np.abs(targets[np.isfinite(targets)]))

    def plan(self, epoch: int, ease: float = 0.0) -> list[BatchSpec]:
        """Return an epoch's batches, which depend only on the seed and the arguments. `ease` is from 0 to 1."""
        rng = np.random.default_rng([self._seed, epoch])
        size = self._sizes.actions
        topics = np.where(rng.random(len(self._topics)) < max(_MIXED_SHARE, ease), -1, self._topics)
        rough_lengths = self._lengths * rng.lognormal(0, 0.25, len(topics))
        batches: list[list[int]] = [[]]
        actions = longest = 0
        for index in np.lexsort((rough_lengths, topics)):
            longest = max(longest, self._lengths[index])
            padded_messages = longest * len(batches[-1])
            if batches[-1] and (actions >= size or padded_messages > 16 * size):
                batches.append([])
                actions, longest = 0, self._lengths[index]
            batches[-1].append(self.dialogues[index])
            actions += self._action_counts[index]
        return [BatchSpec(self, np.array(batches[index]), epoch, ease) for index in rng.permutation(len(batches))]

    def build(self, dialogues: Index, epoch: int, ease: float) -> TrainingBatch:
        rng = np.random.default_rng([self._seed, epoch, dialogues[0]])
        dataset, turns, sizes = self.dataset, self.dataset.turns, self._sizes
        messages, starts = gather_segments(turns.starts, dialogues)
        rows, roles = dataset.encoded.rows[messages], turns.roles[messages]
        actions, offsets = gather_segments(turns.action_starts, dialogues)
        kept = np.sort(rng.permutation(len(actions))[: sizes.max_actions])
        actions, dialogue_of = actions[kept], segment_ids(offsets)[kept]
        ends = turns.actions[actions] - turns.starts[dialogues][dialogue_of] + starts[dialogue_of]

        # The candidates are the logged actions, then each kind of negative.
        users = rng.permutation(rows[roles == ROLES.index("user")])[: min(_USER_NEGATIVES, sizes.actions // 3)]
        junk = rng.choice(self._junk_rows, min(_JUNK_NEGATIVES, 1 + sizes.actions // 6))
        swapped = np.flatnonzero(dataset.negatives.swap_of[actions] >= 0)
        swaps = self._swap_rows[dataset.negatives.swap_of[actions[swapped]]]
        candidates = np.concatenate([rows[ends], users, junk, swaps])
        inputs = Batch(dataset.encoded.table, starts, rows, roles, dialogue_of, ends, candidates).compacted()
        choices = self._choices(len(actions), len(candidates), swapped, rng)

        targets = dataset.advantages.targets[actions]
        if ease and len(self._target_sizes):
            clear = self._target_sizes[int(ease * _UNCLEAR_SHARE * len(self._target_sizes))]
            targets = np.where(np.abs(targets) >= clear, targets, np.nan)
        weights = target_weights = dataset.weights[actions]
        if dataset.advantages.weights is not None:
            target_weights = weights * dataset.advantages.weights[actions]
        weights, labels = weights * dataset.teaches_fit[actions], dataset.labels[actions]
        return TrainingBatch(inputs, choices, actions, swapped, targets, weights, target_weights, labels)

    def _choices(self, prefixes: int, candidates: int, swapped: Index, rng: np.random.Generator) -> Index:
        own = np.arange(prefixes)[:, None]
        if not self._sizes.rivals:
            return own
        first_swap = candidates - len(swapped)
        steps = 1 + rng.random((prefixes, first_swap - 1)).argsort(1)
        steps = steps[:, np.arange(self._sizes.rivals) % steps.shape[1]]  # a tiny batch offers some rivals twice
        rivals = (own + steps) % first_swap
        rivals[swapped, -1] = np.arange(first_swap, candidates)
        return np.hstack([own, rivals])

    def _find_topics(self, count: int) -> Index:
        """Cluster the dialogues by a random projection of their messages' mean vector."""
        if count < 2:
            return np.zeros(len(self.dialogues), int)
        rng = np.random.default_rng(self._seed)
        encoded = self.dataset.encoded
        starts, vectors = encoded.turns.starts, encoded.table.vectors
        projection = rng.standard_normal((vectors.shape[1], 96), np.float32)
        openings = (encoded.rows[starts[dialogue] : starts[dialogue + 1]][:40] for dialogue in self.dialogues)
        means = np.stack([vectors[rows].astype(np.float32).mean(0) @ projection for rows in openings])
        means -= means.mean(0)
        means /= np.linalg.norm(means, axis=1, keepdims=True) + 1e-9
        with warnings.catch_warnings(action="ignore"):  # of an empty topic, which does no harm
            return kmeans2(means, count, minit="points", rng=rng)[1]


class Schedule(NamedTuple):
    epochs: list[list[BatchSpec]]
    validation: list[BatchSpec]
    earlier: list[BatchSpec]
    """These batches stand for what an updated model knew: the replayed logs, or else the main ones."""


def plan_batches(
    datasets: Sequence[EncodedDataset], config: ResolvedConfig, device: torch.device, rng: np.random.Generator
) -> Schedule:
    """Decide every batch of a run in advance, so that it is the same after an interruption."""
    sizes = BatchSizes.for_training(config, device)
    samplers = {each.purpose: BatchSampler(each, each.turns.split("train"), sizes, config.seed) for each in datasets}
    earlier = samplers.get("replay", samplers["main"]).plan(0) if config.start_from else []
    return Schedule(_plan_epochs(samplers, config), _plan_validation(datasets, config, rng), earlier)


def plan_folds(datasets: Sequence[EncodedDataset], config: ResolvedConfig, device: torch.device) -> list[Schedule]:
    """Plan two more runs, which each train on half of the groups and are measured on the other half."""
    sizes, measuring_sizes = BatchSizes.for_training(config, device), BatchSizes.for_validation(config)
    usable = [np.flatnonzero(dataset.turns.logs.splits != "test") for dataset in datasets]
    clusters = [dataset.turns.logs.clusters[dialogues] for dataset, dialogues in zip(datasets, usable, strict=True)]
    first_half = np.unique(np.concatenate(clusters))[::2]
    schedules = []
    for trains_on_first in (True, False):
        samplers, held_out = {}, []
        for dataset, dialogues, cluster in zip(datasets, usable, clusters, strict=True):
            trained_on = np.isin(cluster, first_half) == trains_on_first
            if trained_on.any():
                samplers[dataset.purpose] = BatchSampler(dataset, dialogues[trained_on], sizes, config.seed)
            if not trained_on.all():
                held_out += BatchSampler(dataset, dialogues[~trained_on], measuring_sizes, config.seed).plan(0)
        if held_out and "main" in samplers:
            schedules.append(Schedule(_plan_epochs(samplers, config), held_out, []))
    return schedules


def _plan_epochs(samplers: dict[Purpose, BatchSampler], config: ResolvedConfig) -> list[list[BatchSpec]]:
    """Put expert logs first, easy turns first, and old logs among the new."""
    main, expert, replay = samplers["main"], samplers.get("expert"), samplers.get("replay")
    rehearsals = chain.from_iterable(map(replay.plan, count())) if replay else iter(())
    epochs = []
    for epoch in range(config.epochs):
        rng = np.random.default_rng([config.seed, epoch, 1])
        ease = max(0.0, 1 - epoch / (SETTLED * config.epochs)) if config.curriculum and config.epochs > 1 else 0.0
        specs = main.plan(epoch, ease)
        others = list(islice(rehearsals, math.ceil(config.replay_ratio * len(specs))))
        if expert:
            others += expert.plan(epoch, ease)
        if others:
            specs += others
            specs = [specs[index] for index in rng.permutation(len(specs))]
        if expert:
            done = (epoch + np.arange(1, len(specs) + 1) / len(specs)) / config.epochs
            admitted = rng.random(len(specs)) < np.interp(done, (_EXPERTS_ALONE, SETTLED), (0, 1))
            specs = [spec for spec, admit in zip(specs, admitted, strict=True) if admit or spec.sampler is not main]
        epochs.append(specs)
    return epochs


def _plan_validation(
    datasets: Sequence[EncodedDataset], config: ResolvedConfig, rng: np.random.Generator
) -> list[BatchSpec]:
    """Batch held-out dialogues, those with targets first. If there are none, take some that are trained on."""
    split = "validation" if any(len(dataset.turns.split("validation")) for dataset in datasets) else "train"
    specs = []
    for dataset in datasets:
        dialogues = rng.permutation(dataset.turns.split(split))
        if len(dialogues):
            has_target = dataset.turns.totals(np.isfinite(dataset.advantages.targets)) > 0
            dialogues = dialogues[np.argsort(~has_target[dialogues], kind="stable")]
            dialogues = np.sort(dialogues[: _VALIDATION_DIALOGUES[config.architecture]])
            specs += BatchSampler(dataset, dialogues, BatchSizes.for_validation(config), config.seed).plan(0)
    return [specs[index] for index in rng.permutation(len(specs))]


def template_weights(encoded: EncodedLogs, damping: float) -> Floats:
    """Weigh each action by how often its template occurs, to the power of -damping. The mean is 1.

    Replies have one template if they have the same words, numbers and names apart.
    """
    if not damping:
        return np.ones(len(encoded.turns.actions))
    texts, text_of = np.unique(encoded.rows[encoded.turns.actions], return_inverse=True)
    table, templates = encoded.table.take(texts), np.zeros(len(texts), np.int64)
    plain = table.grams % (1 << SHAPE_BITS) == 0
    np.add.at(templates, segment_ids(table.offsets)[plain], table.grams[plain])
    _, template_of, counts = np.unique(templates[text_of], return_inverse=True, return_counts=True)
    weights = counts[template_of] ** -damping
    return weights / weights.mean()


def make_negatives(turns: Turns, seed: int) -> Negatives:
    """Derive negatives from a sample of the training dialogues."""
    rng = random.Random(seed)
    training = turns.split("train").tolist()
    sample = rng.sample(training, min(len(training), _MAX_DIALOGUES))

    junk = []
    for index in (sample * 20)[: 20 + min(280, len(sample))]:
        junk += [Message("agent", text) for text in _junk(turns.logs[index], rng)]

    maker = NearMissMaker((turns.logs[index] for index in sample), rng)
    swaps: list[Message] = []
    swap_of = np.full(len(turns.actions), -1)
    for index in sample:
        for turn, near_miss in _near_misses(turns.logs[index], maker, rng):
            swap_of[turns.action_starts[index] + turn] = len(swaps)
            swaps.append(near_miss)
        if len(swaps) >= min(_MAX_SWAPS, 100 + len(turns.actions) // 12):
            break
    return Negatives(junk, swaps, swap_of)


def _junk(dialogue: Dialogue, rng: random.Random) -> Iterator[str]:
    """Yield a reply's words shuffled, gibberish, and now and then an empty reply."""
    text = dialogue.messages[rng.choice(dialogue.actions)].text[:200]
    words = text.split() if " " in text else list(text)
    if len(words) > 4:
        yield (" " if " " in text else "").join(rng.sample(words, len(words)))
    letters = rng.choice([string.ascii_lowercase, string.ascii_letters + string.digits, text or "x"])
    yield " ".join("".join(rng.choices(letters, k=rng.randint(1, 9))) for _ in range(rng.randint(1, 12)))
    if rng.random() < 0.2:
        yield rng.choice(["", "", "", "...", "?"])


def _near_misses(dialogue: Dialogue, maker: NearMissMaker, rng: random.Random) -> Iterator[tuple[int, Message]]:
    """Yield turns, each with one near miss of its action."""
    for turn, index in sound_actions(dialogue).items():
        prefix, action = dialogue.messages[:index], dialogue.messages[index]
        made = {kind: bad for kind in _NEAR_MISSES for _, _, bad in getattr(maker, kind)(prefix, action)}
        if made:
            yield turn, rng.choices(list(made.values()), [_NEAR_MISSES[kind] for kind in made])[0]
