"""Messages as the model takes them: each distinct text once, as a vector and its grams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from pair_agent.dialogue import Message
from pair_agent.logs.values import encodable
from pair_agent.reward.grams import SAMPLE_TEXTS, Grams, grams_of, stockness

Index = NDArray[np.int64]
Vectors = NDArray[np.float16]
Tokens = NDArray[np.int32]
Kind = Literal["message", "tool", "system", "action"]
"""`action` is a candidate, where the model has a separate encoder for those."""


class Text(NamedTuple):
    kind: Kind
    """Each kind has its own token budget. A user's and an agent's equal words are one text."""
    string: str

    @classmethod
    def of(cls, message: Message) -> "Text":
        return cls(message.role if message.role in ("tool", "system") else "message", encodable(message.text))

    @property
    def key(self) -> bytes:
        return xxh3_128_digest(f"{self.kind} {self.string}".encode())

    @property
    def grams(self) -> Grams:
        """A system prompt has none: a reply that shares words with it has not been attentive to anyone."""
        return grams_of("" if self.kind == "system" else self.string)


@dataclass(frozen=True)
class TextTable:
    """One row for each text. The arrays may be mapped from disk."""

    vectors: Vectors
    grams: Grams
    """Row i has grams[offsets[i] : offsets[i + 1]]."""
    offsets: Index
    tokens: Sequence[Tokens] = ()
    """Only where a network reads tokens, or the encoder is tuned."""

    @classmethod
    def of(cls, vectors: Vectors, grams: Sequence[Grams]) -> "TextTable":
        return cls(vectors, np.concatenate(grams), offsets_of([len(row) for row in grams]))

    @classmethod
    def joined(cls, tables: Sequence["TextTable"]) -> "TextTable":
        vectors, grams, lengths = map(np.concatenate, zip(*((t.vectors, t.grams, np.diff(t.offsets)) for t in tables)))  # noqa: B905
        return cls(vectors, grams, offsets_of(lengths), [row for table in tables for row in table.tokens])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def stockness(self) -> float:
        return stockness(self.take(np.arange(0, len(self), 1 + len(self) // SAMPLE_TEXTS)).grams)

    def take(self, rows: Index) -> "TextTable":
        entries, offsets = spans(self.offsets, rows)
        tokens = [self.tokens[row] for row in rows] if self.tokens else ()
        return TextTable(self.vectors[rows], self.grams[entries], offsets, tokens)


def offsets_of(lengths: Sequence[int] | Index) -> Index:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def spans(offsets: Index, rows: Index) -> tuple[Index, Index]:
    """Of a ragged array, the entries of some rows, one row after another; and where each row begins among them."""
    lengths = offsets[rows + 1] - offsets[rows]
    taken = offsets_of(lengths)
    return np.repeat(offsets[rows] - taken[:-1], lengths) + np.arange(taken[-1]), taken


def owners(offsets: Index) -> Index:
    """The row of each entry of a ragged array."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
