"""Messages as the model takes them: each distinct text once, as a vector and as hashes of its words (grams)."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from pair_agent.dialogue import Message
from pair_agent.logs.values import encodable

Index = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Vectors = NDArray[np.float16]
Tokens = NDArray[np.int32]
Kind = Literal["message", "tool", "system", "action"]
"""Each kind of text has its own token budget. "action" is for candidates, in a model with separate encoders."""

Grams = NDArray[np.int64]
"""A text's grams are distinct and sorted. Each is `hash << SHAPE_BITS | shape`, and two match if their hashes do."""
SHAPE_BITS = 5
_LOWER, _CAPITALISED, _NUMBER, _STOP = range(4)
"""These are the shapes of a word. The shape of a pair is 4 + 4 * first + second."""
SHAPES = 20
VALUE_SHAPES = (
    [_NUMBER],
    [_CAPITALISED],
    [4 + 4 * first + second for first in (_CAPITALISED, _NUMBER) for second in (_CAPITALISED, _NUMBER)],
    [4 + 4 * _NUMBER + _LOWER],
)
"""Values have these shapes: "3", "Oslo", "March 3" and "3 nights"."""

# Scripts without spaces go by character. Digits part from letters, so that "3rd" matches "3" and "5pm" matches "5 pm".
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[[\p{{L}}\p{{M}}]--[{_UNSPACED}]]+|[{_UNSPACED}.?!。]"
_WORDS = {
    True: regex.compile(rf"(?V1){_LETTERS}|(?:(?<![\w.)-])-)?\d+(?:(?<!\.\d+)\.\d+(?!\.?\d))?|\p{{N}}+|\p{{Sc}}"),
    False: regex.compile(rf"(?V1){_LETTERS}|\p{{N}}+"),
}
"""A whole number keeps its sign and its decimals, and a currency's sign is a word. Without, only digits count."""
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_NUMBER_SPELLINGS = regex.compile(
    r"(?<![\d.,])(?!(?<=\[)\d+,)(?:(?P<whole>[1-9]\d{0,2}(?:,\d{3})+)(?:\.(?P<part>\d+))?"  # 1,200.50, but not a list
    r"|(?P<whole>\d+)(?:\.(?P<part>\d+)|,(?P<part>\d\d?)))(?![.,]?\d)"  # 10.50 and 10,50
    rf"|\b(?P<word>{'|'.join(f'{word}|{word.title()}' for word in _NUMBER_WORDS)})\b"
    r"|(?<!\w)[-−](?P<currency>\p{Sc})(?=\d)|−(?=\d)"
)
_HASH_MASK = (1 << 40) - 1
_CACHED_LETTERS = 40


MAX_CHARACTERS, MAX_GRAMS = 1_000_000, 50_000
"""A text over either limit keeps the grams nearest its ends, as training spends some kilobytes on each one."""


class Text(NamedTuple):
    """A text is what the encoder reads of a message. A user's and an agent's equal words are one text."""

    kind: Kind
    string: str

    @classmethod
    def of(cls, message: Message) -> "Text":
        return cls(message.role if message.role in ("tool", "system") else "message", encodable(message.text))

    @property
    def key(self) -> bytes:
        return xxh3_128_digest(f"{self.kind} {self.string}".encode())

    def grams(self, whole_numbers: bool = True) -> Grams:
        """A system prompt has none: a reply that shares words with it has not been attentive to anyone."""
        return hash_grams("" if self.kind == "system" else self.string, whole_numbers)


@dataclass(frozen=True)
class TextTable:
    """The table has one row for each distinct text. Its arrays may be mapped from disk."""

    vectors: Vectors
    grams: Grams
    """Row i has grams[offsets[i] : offsets[i + 1]]."""
    offsets: Index
    tokens: Sequence[Tokens] = ()
    """Token ids are kept only where a network reads tokens, or the encoder is tuned."""

    @classmethod
    def of(cls, vectors: Vectors, grams: Sequence[Grams]) -> "TextTable":
        return cls(vectors, np.concatenate(grams), offsets_of([len(row) for row in grams]))

    @classmethod
    def concatenate(cls, tables: Sequence["TextTable"]) -> "TextTable":
        vectors = np.concatenate([table.vectors for table in tables])
        grams = np.concatenate([table.grams for table in tables])
        lengths = np.concatenate([np.diff(table.offsets) for table in tables])
        return cls(vectors, grams, offsets_of(lengths), [row for table in tables for row in table.tokens])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: Index) -> "TextTable":
        entries, offsets = gather_segments(self.offsets, rows)
        tokens = [self.tokens[row] for row in rows] if self.tokens else ()
        return TextTable(self.vectors[rows], self.grams[entries], offsets, tokens)


def hash_grams(text: str, whole_numbers: bool = True) -> Grams:
    """Hash a text's words and word pairs. The hashes keep the names, dates and ids that a sentence vector blurs."""
    text = cut_middle(text, MAX_CHARACTERS)
    text = cut_middle(unicodedata.normalize("NFKC", text), MAX_CHARACTERS)  # normalising can lengthen it
    found = _WORDS[whole_numbers].findall(normalise_numbers(text) if whole_numbers else text)
    codes = np.array([_cached_code(word) if len(word) < _CACHED_LETTERS else _code(word) for word in found], np.int64)
    words, shapes = codes >> 2, codes & 3
    starts_sentence = np.concatenate([[True], shapes[:-1] == _STOP])[: len(shapes)]
    shapes[(shapes == _CAPITALISED) & starts_sentence] = _LOWER  # a capital marks a name only in mid-sentence
    pairs = (words[:-1] * 1_000_003 + words[1:]) & _HASH_MASK
    pair_shapes = 4 + 4 * shapes[:-1] + shapes[1:]
    hashes, first = np.unique(np.concatenate([words, pairs]), return_index=True)
    grams = hashes << SHAPE_BITS | np.concatenate([shapes, pair_shapes])[first]
    if len(grams) > MAX_GRAMS:
        positions = first % len(words)
        from_an_end = np.minimum(positions, len(words) - positions)
        grams = np.sort(grams[np.argsort(from_an_end, kind="stable")[:MAX_GRAMS]])
    return grams


def normalise_numbers(text: str) -> str:
    """Spell equal numbers alike: "1,200.00" as "1200", "10,50" as "10.5", "two" as "2" and "-$5" as "$-5"."""

    def respell(match: regex.Match[str]) -> str:
        if match["word"]:
            return str(_NUMBER_WORDS.index(match["word"].lower()))
        if match["whole"]:
            return f"{match['whole'].replace(',', '')}.{match['part'] or ''}".rstrip("0").rstrip(".")
        return f"{match['currency'] or ''}-"

    return _NUMBER_SPELLINGS.sub(respell, text)


def cut_middle(text: str, characters: int) -> str:
    """Keep this many characters of a text, half from each end."""
    half = characters // 2
    return text if len(text) <= 2 * half else f"{text[:half]} {text[-half:]}"


def _code(word: str) -> int:
    """Return the word's hash, with its shape in the two lowest bits."""
    if word in ".?!。":
        shape = _STOP
    elif word.isnumeric() or word[-1].isdigit():
        shape = _NUMBER
    elif word[:1].isupper() and word != "I":
        shape = _CAPITALISED
    else:
        shape = _LOWER
    word = word.lstrip("0") if shape == _NUMBER else word.casefold()
    return (xxh3_64_intdigest(word.encode()) & _HASH_MASK) << 2 | shape


_cached_code = lru_cache(1 << 16)(_code)


def offsets_of(lengths: Sequence[int] | Index) -> Index:
    """Return where each row of a ragged array begins, followed by the array's length."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def gather_segments(offsets: Index, rows: Index) -> tuple[Index, Index]:
    """Select rows of a ragged array. Return the indices of their entries, and the offsets of the rows among those."""
    lengths = offsets[rows + 1] - offsets[rows]
    taken = offsets_of(lengths)
    return np.repeat(offsets[rows] - taken[:-1], lengths) + np.arange(taken[-1]), taken


def segment_ids(offsets: Index) -> Index:
    """Return the row of each entry of a ragged array."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
