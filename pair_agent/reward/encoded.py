"""Logs as flat arrays, with their vectors and grams on disk, so that memory stays small however large they are."""

import math
import mmap
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pair_agent.dialogue import ROLES, Message
from pair_agent.files import temporary_file
from pair_agent.logs.corpus import Logs
from pair_agent.progress import progress, say
from pair_agent.reward.cache import VectorCache
from pair_agent.reward.texts import Index, Text, TextTable, Tokens, offsets_of, owners, spans

Floats = NDArray[np.float64]

_BLOCK = 2048
"""Texts encoded, and saved to the cache, at a time."""


@dataclass(frozen=True)
class Turns:
    """Where the actions are. A triple is an entry of these arrays, and no prefix is ever copied."""

    logs: Logs
    starts: Index
    """Dialogue d has the messages starts[d] to starts[d + 1]."""
    roles: NDArray[np.int8]
    """Of each message, as an index into ROLES."""
    actions: Index
    """The message that each action is."""
    rewards: Floats
    """Of each action. NaN is none."""
    given: Floats
    """The advantage that a triples file gave each action. NaN is none."""

    @classmethod
    def of(cls, logs: Logs) -> "Turns":
        lengths, roles, actions, labels = [], array("b"), array("q"), array("d")
        for dialogue in logs:
            for index in dialogue.actions:
                message = dialogue.messages[index]
                actions.append(len(roles) + index)
                labels.extend(math.nan if label is None else label for label in (message.reward, message.advantage))
            roles.extend(ROLES.index(message.role) for message in dialogue.messages)
            lengths.append(len(dialogue.messages))
        return cls(logs, offsets_of(lengths), np.array(roles), np.array(actions), *np.array(labels).reshape(-1, 2).T)

    @cached_property
    def action_starts(self) -> Index:
        """Dialogue d has the actions action_starts[d] to action_starts[d + 1]."""
        return np.searchsorted(self.actions, self.starts)

    @cached_property
    def dialogue_of(self) -> Index:
        """Of each action."""
        return owners(self.action_starts)

    def split(self, name: str) -> Index:
        """The dialogues of a split."""
        return np.flatnonzero(self.logs.splits == name)


@dataclass(frozen=True)
class Encoded:
    turns: Turns
    table: TextTable
    rows: Index
    """The row of each message's text."""
    extra_rows: Index
    """The row of each text that is not from the logs."""

    def training_rows(self, most: int, rng: np.random.Generator) -> Index:
        """A sample of the distinct texts of the training split."""
        rows = np.unique(self.rows[spans(self.turns.starts, self.turns.split("train"))[0]])
        return np.sort(rng.permutation(rows)[:most])


def encode(turns: Turns, cache: VectorCache, extra: Iterable[Message] = (), with_tokens: bool = False) -> Encoded:
    """Encode each distinct text once: those of the logs, then those of `extra`."""
    known: dict[bytes, int] = {}
    rows, extra = array("q"), list(extra)

    def messages() -> Iterator[Message]:
        for dialogue in turns.logs:
            yield from dialogue.messages
        yield from extra

    def new_texts() -> Iterator[Text]:
        for text in map(Text.of, messages()):
            count = len(known)
            rows.append(known.setdefault(text.key, count))
            if len(known) > count:
                yield text

    lengths, texts, done = array("q"), new_texts(), 0
    tokens: list[Tokens] = []
    before = cache.encoded
    with (
        temporary_file() as vector_file,
        temporary_file() as gram_file,
        progress("Encoding messages", len(turns.roles) + len(extra)) as advance,
    ):
        while block := list(islice(texts, _BLOCK)):
            vector_file.write(cache.vectors(block).data)
            tokens += cache.encoder.token_ids(block) if with_tokens else []
            for text in block:
                gram_file.write((grams := text.grams).data)
                lengths.append(len(grams))
            advance(len(rows) - done)
            done = len(rows)
        vectors = _mapped(vector_file, np.float16).reshape(len(known), -1)
        table = TextTable(vectors, _mapped(gram_file, np.int64), offsets_of(np.array(lengths)), tokens)
    new = cache.encoded - before
    say(f"Encoded {new:,} distinct messages, and found {len(known) - new:,} in the cache.")
    return Encoded(turns, table, *np.split(np.array(rows), [len(turns.roles)]))


def _mapped(file: IO[bytes], dtype: Any) -> NDArray[Any]:
    file.flush()
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"", dtype)
