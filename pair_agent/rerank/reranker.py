"""Scores for the candidate replies to a conversation."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from pair_agent.dialogue import ROLES, Message
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_candidate, parse_messages
from pair_agent.processes import Processes
from pair_agent.rerank.cache import Cache
from pair_agent.reward.config import STARTER
from pair_agent.reward.data import Batch, HistoryCache, VectorCache
from pair_agent.reward.io import find_folder, load_model
from pair_agent.reward.model import PairModel, Prediction
from pair_agent.reward.scoring import Details
from pair_agent.reward.text import Index, Text, TextTable, offsets_of

MAX_CANDIDATES = 1024
_GROUP_CANDIDATES, _GROUP_MESSAGES = 256, 4096
"""The network meets every prefix with every candidate, and pads every dialogue to the longest, so groups stay small."""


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
        distinct = [Request(messages, list(dict.fromkeys(candidates))) for messages, candidates in requests]
        with self._lock, torch.inference_mode():
            predictions = self._predict(distinct)
            soundness = self._meaning.logits(distinct) if self._meaning else [None] * len(distinct)
        results = []
        for index, (messages, candidates) in enumerate(distinct):
            rows = self.model.details(messages, candidates, predictions[index], soundness[index]) if candidates else []
            by_candidate = dict(zip(candidates, rows, strict=True))
            results.append([Details(by_candidate[candidate]) for candidate in requests[index].candidates])
        return results

    def _predict(self, requests: Sequence[Request]) -> dict[int, Prediction]:
        """Run the network, and return its predictions by the index of each request that has candidates."""
        if len(requests) != 1 or self.model.network.reads_tokens:
            return self._predict_after(requests, None)[0]
        # A lone request may be the next turn of a conversation, of which only the new messages need reading.
        past, key = self.cache.take_history(requests[0].messages)
        predictions, history = self._predict_after(requests, past)
        if history:
            self.cache.keep_history(key, history)
        return predictions

    def _predict_after(
        self, requests: Sequence[Request], past: HistoryCache | None
    ) -> tuple[dict[int, Prediction], HistoryCache | None]:
        texts: dict[Text, int] = {}

        def rows(some: Iterable[Text]) -> list[int]:
            return [texts.setdefault(text, len(texts)) for text in some]

        known = len(past.states) if past else 0
        history = None
        jobs = [
            _IndexedRequest(
                rows(map(Text.of, messages[known:])),
                [ROLES.index(message.role) for message in messages],
                rows(map(self.model.text_of, candidates)),
            )
            for messages, candidates in requests
        ]
        results = {}
        if groups := _groups(jobs):
            table = self.cache.table(list(texts))
            if self.model.network.reads_tokens:
                table = replace(table, tokens=self.model.encoder.token_ids(list(texts)))
            for group in groups:
                batch, choices = _batch([jobs[index] for index in group], table, past)
                predictions, history = self.model.predict(batch.compacted() if len(groups) > 1 else batch, choices)
                for index, prediction in zip(group, predictions, strict=True):
                    results[index] = prediction.take(range(len(jobs[index].candidates)))  # without the padding
        return results, history


class _IndexedRequest(NamedTuple):
    """This is a request whose texts are rows of a table."""

    rows: list[int]
    roles: list[int]
    candidates: list[int]


def _groups(jobs: list[_IndexedRequest]) -> list[list[int]]:
    """Split the requests that have candidates into groups that are small enough for one batch."""
    groups: list[list[int]] = []
    widest = longest = 0
    for index, job in enumerate(jobs):
        if job.candidates:
            widest, longest = max(widest, len(job.candidates)), max(longest, len(job.rows))
            if not groups or max(widest / _GROUP_CANDIDATES, longest / _GROUP_MESSAGES) * (len(groups[-1]) + 1) > 1:
                groups.append([])
                widest, longest = len(job.candidates), len(job.rows)
            groups[-1].append(index)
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
