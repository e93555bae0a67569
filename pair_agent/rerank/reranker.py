"""Scores for the candidate replies to a conversation."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from cachetools import LRUCache
from xxhash import xxh3_128

from pair_agent.dialogue import ROLES, Message
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_candidate, parse_messages
from pair_agent.processes import Processes
from pair_agent.reward.config import STARTER
from pair_agent.reward.data import Batch, HistoryCache, VectorCache
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.io import find_folder, load_model
from pair_agent.reward.model import PairModel, Prediction
from pair_agent.reward.scoring import Details
from pair_agent.reward.text import Index, Text, TextTable, offsets_of

MAX_CANDIDATES = 1024
_GROUP_CANDIDATES, _GROUP_MESSAGES = 256, 4096
"""The network meets every prefix with every candidate, and pads every dialogue to the longest, so groups stay small."""

_ENTRY_BYTES = 500
"""Python adds this much to an entry's arrays."""
_REACH = 16
"""A conversation is recognised if it has grown by up to this many messages."""


class Request(NamedTuple):
    messages: Sequence[Message]
    candidates: Sequence[Message]

    @classmethod
    def parse(cls, messages: Any, candidates: Any) -> "Request":
        if not isinstance(candidates, list | tuple):
            raise PairError(f"candidates must be a list of replies, not {type(candidates).__name__}")
        if len(candidates) > MAX_CANDIDATES:
            raise PairError(f"there are {len(candidates):,} candidates, and the limit is {MAX_CANDIDATES:,}")
        return cls(parse_messages(messages), [parse_candidate(candidate) for candidate in candidates])


class Reranker:
    """Threads may share a reranker. Each message is encoded once, so a live conversation pays only for its new ones."""

    folder: Path
    """`load` found the model here."""

    def __init__(
        self, model: PairModel, cache_megabytes: float = 64, disk: VectorCache | None = None, check_meaning: bool = True
    ) -> None:
        """Without `check_meaning`, scores hold only what the model learned from its logs, and take far less time."""
        self.model = model
        self.cache = Cache(model.encoder, cache_megabytes, disk)
        self._meaning = model.meaning if check_meaning else None
        self._lock = threading.Lock()

    @classmethod
    def load(cls, folder: str | Path = STARTER, device: str | None = None, cache_megabytes: float = 64) -> Self:
        """Open a model by folder or Hub name, or else the starter. It runs on a GPU if there is one, or on `device`."""
        place = Processes.single(device).device
        found = find_folder(folder)
        reranker = cls(load_model(found).to(place), cache_megabytes)
        reranker.folder = found
        return reranker

    @property
    def score_quantiles(self) -> list[float]:
        return self.model.score_quantiles

    def score(self, messages: Sequence[Any], candidates: Sequence[Any]) -> list[float]:
        """Higher is better. `messages` is the conversation so far; a candidate is a string or an assistant message."""
        return [details.score for details in self.details(messages, candidates)]

    def details(self, messages: Sequence[Any], candidates: Sequence[Any]) -> list[Details]:
        """Return each candidate's `score`, `advantage`, `fit` and `uncertainty`."""
        return self.details_many([Request.parse(messages, candidates)])[0]

    def score_many(self, requests: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> list[list[float]]:
        """Score many pairs of messages and candidates, faster than one at a time."""
        rows = self.details_many([Request.parse(*request) for request in requests])
        return [[details.score for details in row] for row in rows]

    def details_many(self, requests: Sequence[Request]) -> list[list[Details]]:
        """Return the details of many requests, faster than one at a time."""
        # Each distinct candidate is scored once, so that equal ones tie exactly and the first of them wins.
        distinct = [Request(prefix, list(dict.fromkeys(candidates))) for prefix, candidates in requests if candidates]
        if not distinct:
            return [[] for _ in requests]
        with self._lock, torch.inference_mode():
            predictions = self._predict(distinct)
            soundness = self._meaning.logits(distinct) if self._meaning else [None] * len(distinct)
        scored = (
            dict(zip(request.candidates, self.model.details(*request, prediction, logits), strict=True))
            for request, prediction, logits in zip(distinct, predictions, soundness, strict=True)
        )
        results = []
        for _, candidates in requests:
            by_candidate = next(scored) if candidates else {}
            results.append([Details(by_candidate[candidate]) for candidate in candidates])
        return results

    def _predict(self, requests: Sequence[Request]) -> list[Prediction]:
        """Run the network. A lone request may be a conversation's next turn, so only its new messages are read."""
        past = key = None
        if len(requests) == 1 and not self.model.reads_tokens:
            past, key = self.cache.take_history(requests[0].messages)
        known = len(past.states) if past else 0
        row_of: dict[Text, int] = {}

        def rows(texts: Iterable[Text]) -> list[int]:
            return [row_of.setdefault(text, len(row_of)) for text in texts]

        jobs = [
            _IndexedRequest(
                rows(map(Text.of, messages[known:])),
                [ROLES.index(message.role) for message in messages],
                rows(map(self.model.text_of, candidates)),
            )
            for messages, candidates in requests
        ]
        table = self.cache.table(list(row_of))
        if self.model.reads_tokens:
            table = replace(table, tokens=self.model.encoder.token_ids(list(row_of)))

        predictions, groups = [], _groups(jobs)
        for group in groups:
            batch, choices = _batch(group, table, past)
            of_group, history = self.model.predict(batch.compacted() if len(groups) > 1 else batch, choices)
            predictions += of_group
        if key and history:
            self.cache.keep(key, history)
        return predictions


class _IndexedRequest(NamedTuple):
    """This is a request whose texts are rows of a table."""

    rows: list[int]
    roles: list[int]
    candidates: list[int]


def _groups(jobs: list[_IndexedRequest]) -> list[list[_IndexedRequest]]:
    """Split the requests into groups that are small enough for one batch."""
    groups: list[list[_IndexedRequest]] = []
    widest = longest = 0
    for job in jobs:
        widest, longest = max(widest, len(job.candidates)), max(longest, len(job.rows))
        if not groups or max(widest / _GROUP_CANDIDATES, longest / _GROUP_MESSAGES) * (len(groups[-1]) + 1) > 1:
            groups.append([])
            widest, longest = len(job.candidates), len(job.rows)
        groups[-1].append(job)
    return groups


def _batch(jobs: list[_IndexedRequest], table: TextTable, past: HistoryCache | None) -> tuple[Batch, Index]:
    """Return a batch and its choices. Successive turns of one conversation share one pass over it."""
    dialogues: list[_IndexedRequest] = []
    dialogue_of = []
    for job in jobs:
        known = dialogues[-1] if dialogues else None
        if known and job.rows[: len(known.rows)] == known.rows and job.roles[: len(known.roles)] == known.roles:
            dialogues.pop()
        dialogues.append(job)
        dialogue_of.append(len(dialogues) - 1)
    starts = offsets_of([len(dialogue.roles) for dialogue in dialogues])
    rows = np.array([row for dialogue in dialogues for row in dialogue.rows], dtype=np.int64)
    roles = np.array([role for dialogue in dialogues for role in dialogue.roles], dtype=np.int8)
    widest = max(len(job.candidates) for job in jobs)
    wanted = np.array([job.candidates + job.candidates[:1] * (widest - len(job.candidates)) for job in jobs])
    candidates, choices = np.unique(wanted, return_inverse=True)
    ends = starts[dialogue_of] + np.array([len(job.roles) for job in jobs])
    return Batch(table, starts, rows, roles, np.array(dialogue_of), ends, candidates, past), choices


class Cache:
    """The cache forgets the least recently used first. It is keyed by hash, and so keeps no text alive."""

    def __init__(self, encoder: TextEncoder, megabytes: float, disk: VectorCache | None = None) -> None:
        self._encoder, self._whole_numbers = disk or encoder, encoder.whole_numbers
        self.entries: LRUCache[bytes, Any] = LRUCache(megabytes * 1e6, _bytes_of)
        self.encoded = 0
        """This counts the texts that have been encoded so far."""

    def table(self, texts: Sequence[Text]) -> TextTable:
        """Return a row for each of these distinct texts, encoding those that are not in the cache."""
        rows: dict[Text, Any] = {text: self.entries.get(text.key) for text in texts}
        if missing := [text for text in texts if rows[text] is None]:
            for text, vector in zip(missing, self._encoder.vectors(missing), strict=True):
                rows[text] = (vector.copy(), text.grams(self._whole_numbers))
                self.keep(text.key, rows[text])
            self.encoded += len(missing)
        vectors, grams = zip(*rows.values(), strict=True)
        return TextTable.of(np.stack(vectors), grams)

    def take_history(self, messages: Sequence[Message]) -> tuple[HistoryCache | None, bytes]:
        """Return what was kept of a shorter state of this conversation, and the key for keeping the present one."""
        parts = [f"{m.role} {len(text := m.text)} {text}".encode(errors="surrogatepass") for m in messages]
        digest = xxh3_128(b"".join([b"history", *parts[:-_REACH]]))
        history = None
        for part in parts[-_REACH:]:
            history = self.entries.pop(digest.digest(), None) or history
            digest.update(part)
        return history, digest.digest()

    def keep(self, key: bytes, arrays: tuple[Any, ...]) -> None:
        if _bytes_of(arrays) <= self.entries.maxsize:
            self.entries[key] = arrays


def _bytes_of(arrays: tuple[Any, ...]) -> int:
    return _ENTRY_BYTES + sum(array.nbytes for array in arrays)
