"""The dialogues under study, and all that can be said of their turns without PAIR: outcomes, V and the baselines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from pair_agent.dialogue import ROLES, Message
from pair_agent.evaluate.closing import closing_turns
from pair_agent.evaluate.config import EvalConfig
from pair_agent.evaluate.intervals import centred
from pair_agent.evaluate.words import WordModel, cross_fit_words, word_matrix
from pair_agent.logs.corpus import Logs
from pair_agent.rerank.reranker import Reranker
from pair_agent.reward.advantages import FOLDS, PrefixFeatures, cross_fit, returns_of, winsorize
from pair_agent.reward.data import EncodedLogs, Turns, VectorCache, encode
from pair_agent.reward.seen import turn_keys
from pair_agent.reward.text import Floats, Index, Mask, Text, offsets_of, segment_ids

_CONTEXT = 4000


class Sample:
    """Each array has an entry for each action. Every prediction is made from other folds than the action's own."""

    def __init__(self, logs: Logs, origins: Index, chosen: int, vectors: VectorCache, seed: int) -> None:
        self.origins, self.chosen = origins, np.arange(chosen)
        """Where each dialogue is in the logs, and those that are to be scored."""
        arrays = {name: getattr(logs, name)[origins] for name in ("_slots", "outcomes", "clusters", "digests")}
        # The training split is the one that V is cross-fitted on.
        logs = replace(logs, ids=[logs.ids[d] for d in origins], splits=np.full(len(origins), "train"), **arrays)
        self.logs, self.turns, self.vectors, self._seed = logs, Turns.of(logs), vectors, seed
        self.clusters = logs.clusters[self.turns.dialogue_of]
        self.numbers = np.arange(len(self.clusters)) - self.turns.action_starts[self.turns.dialogue_of]
        """Which of its dialogue's actions each is, from 0."""
        self.targets = winsorize(self.turns.given) if logs.from_triples else returns_of(self.turns)
        """What is to be predicted: the return, or the advantage that a triples file gives. NaN is unknown."""
        self.varies = len(np.unique(self.targets[np.isfinite(self.targets)])) > 1
        self.has_outcomes = self.varies and not logs.from_triples
        self.closing = np.zeros(len(self.clusters), bool) if logs.from_triples else closing_turns(logs)
        self.prefixes, self.keys = np.array([key for d in logs for key in turn_keys(d)], np.uint64).T
        self.replies = [dialogue.messages[index] for dialogue in logs for index in dialogue.actions]
        self.lengths = np.log1p([len(reply.text) for reply in self.replies])
        self._folds = (self.clusters % FOLDS).astype(int)

    @classmethod
    def draw(cls, logs: Logs, wanted: Mask, reranker: Reranker, config: EvalConfig) -> "Sample":
        """Up to `max_dialogues` of those `wanted`, followed by others for V and the baselines to learn from.

        The file's order does not matter, and rivals for one prefix are drawn together.
        """
        salt = np.random.default_rng(config.seed).integers(2**64, dtype=np.uint64)
        prefixes = np.fromiter((turn_keys(dialogue)[-1][0] for dialogue in logs), np.uint64, len(logs))
        order = np.lexsort((logs.digests, prefixes ^ salt, np.isnan(logs.outcomes)))
        chosen = order[wanted[order]][: config.max_dialogues]
        origins = np.concatenate([chosen, order[~np.isin(order, chosen)][:_CONTEXT]])
        return cls(logs, origins, len(chosen), VectorCache(reranker.model.encoder, config.cache_dir), config.seed)

    @cached_property
    def prefix_evidence(self) -> Floats:
        """(actions, k) Several predictions of the target from the prefix alone. The first is the constant 1.

        Training's V reads sentence vectors, which blur names and numbers. Whatever the prefix tells and V misses
        could be credited to a reply that repeats it, so the words of the opening and of what was heard are added.
        """
        columns = [np.ones(len(self.targets))]
        if self.has_outcomes:
            features = PrefixFeatures(self._encoded, np.random.default_rng(self._seed))
            values = np.nan_to_num(cross_fit(features, self.targets, self.targets, 1.0))
            opening, heard = (cross_fit_words(x, self.targets, self._folds)[0] for x in self._prefix_words())
            earlier = self.sum_before(heard - heard.mean())
            columns += [values, opening, heard, earlier, earlier / self.numbers.clip(1), np.log1p(self.numbers)]
        return np.column_stack(columns)

    @cached_property
    def values(self) -> Floats:
        """V(prefix)."""
        return self._combined(np.isfinite(self.targets))

    @cached_property
    def expected(self) -> Floats:
        """V(prefix) among the turns that do not close a dialogue."""
        return self._combined(np.isfinite(self.targets) & ~self.closing)

    @cached_property
    def surprises(self) -> Floats:
        return self.targets - self.values

    @property
    def blind(self) -> Floats:
        """The advantage by a prefix-blind reward model: one that reads the reply alone."""
        return self._blind[0]

    def blind_among(self, rows: Mask) -> Floats:
        """The same, learned from these turns only: a phrase can mean one thing at a dialogue's end, another before."""
        return self._fit_blind(np.where(rows, self.surprises, np.nan))[0]

    def blind_scores(self, replies: Sequence[Message]) -> Floats:
        """`blind` for new replies, learned from the whole sample."""
        grams = [Text.of(reply).grams for reply in replies]
        return self._blind_model.predict(word_matrix(np.concatenate(grams), offsets_of(list(map(len, grams)))))

    @cached_property
    def length_slope(self) -> float:
        """The advantage of a unit of `lengths`."""
        known = np.isfinite(self.targets) & ~self.closing
        x = centred(self.lengths[known])
        return float(x @ (self.targets - self.expected)[known] / (x @ x)) if x.any() else 0.0

    def sum_before(self, values: Floats) -> Floats:
        """For each action, the sum over the earlier ones of its dialogue."""
        before = np.cumsum(values) - values
        return before - before[np.arange(len(values)) - self.numbers]

    def _combined(self, rows: Mask) -> Floats:
        if not rows.any():
            return np.full(len(rows), np.nan)
        known = self.targets[rows]
        return (self.prefix_evidence @ np.linalg.lstsq(self.prefix_evidence[rows], known)[0]).clip(
            min(known), max(known)
        )

    @cached_property
    def _encoded(self) -> EncodedLogs:
        return encode(self.turns, self.vectors)

    @cached_property
    def _words(self) -> csr_array:
        return word_matrix(self._encoded.table.grams, self._encoded.table.offsets)

    def _words_of(self, actions: Index, messages: Index) -> csr_array:
        """(all actions, columns) The words of `messages`, each added to the row of its entry in `actions`."""
        shape = (len(self.targets), self._words.shape[0])
        return csr_array((np.ones(len(actions)), (actions, self._encoded.rows[messages])), shape) @ self._words

    def _prefix_words(self) -> tuple[csr_array, csr_array]:
        """Of the user's first message, and of all that was heard since the action before."""
        turns = self.turns
        users = np.append(np.flatnonzero(turns.roles == ROLES.index("user")), len(turns.roles))
        openings = users[np.searchsorted(users, turns.starts[turns.dialogue_of])]
        opened = np.flatnonzero(openings < turns.actions)
        heard = np.setdiff1d(np.arange(turns.actions[-1]), turns.actions)
        answers = np.searchsorted(turns.actions, heard)
        own = turns.dialogue_of[answers] == segment_ids(turns.starts)[heard]
        return self._words_of(opened, openings[opened]), self._words_of(answers[own], heard[own])

    @cached_property
    def _reply_words(self) -> csr_array:
        return self._words_of(np.arange(len(self.targets)), self.turns.actions)

    def _fit_blind(self, surprises: Floats) -> tuple[Floats, float]:
        if not self.varies:  # and so nothing need be encoded
            return np.zeros(len(surprises)), 1.0
        return cross_fit_words(self._reply_words, surprises, self._folds)

    @cached_property
    def _blind(self) -> tuple[Floats, float]:
        return self._fit_blind(self.surprises)

    @cached_property
    def _blind_model(self) -> WordModel:
        return WordModel.fit(self._reply_words, self.surprises, self._blind[1])
