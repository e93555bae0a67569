"""A text's words and word pairs as hashes. They keep the names, dates and ids that a sentence vector blurs."""

import unicodedata
from functools import lru_cache

import numpy as np
import regex
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Grams = NDArray[np.int64]
"""Distinct, sorted. A gram is `hash << SHAPE_BITS | shape`, and two grams match when their hashes do."""

SAMPLE_TEXTS = 2000
SHAPE_BITS = 5
_LOWER, _CAPITALISED, _NUMBER, _STOP = range(4)
"""A word's shape. A pair's is 4 + 4 * first + second."""
SHAPES = 20
VALUE_SHAPES = (
    [_NUMBER],
    [_CAPITALISED],
    [4 + 4 * first + second for first in (_CAPITALISED, _NUMBER) for second in (_CAPITALISED, _NUMBER)],
    [4 + 4 * _NUMBER + _LOWER],
)
"""What values look like: "3", "Oslo", "March 3", "3 nights"."""

# Scripts without spaces go by character. Digits part from letters, so that "3rd" matches "3" and "5pm" matches "5 pm".
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?V1)[[\p{{L}}\p{{M}}]--[{_UNSPACED}]]+|\p{{N}}+|[{_UNSPACED}.?!。]")
_HASH_MASK = (1 << 40) - 1
_CACHED_LETTERS = 40


def grams_of(text: str) -> Grams:
    found = _WORD.findall(unicodedata.normalize("NFKC", text))
    codes = np.array([_cached_code(word) if len(word) < _CACHED_LETTERS else _code(word) for word in found], np.int64)
    words, shapes = codes >> 2, codes & 3
    # A capital marks a name only in mid-sentence.
    shapes[(shapes == _CAPITALISED) & np.concatenate([[True], shapes[:-1] == _STOP])[: len(shapes)]] = _LOWER
    hashes = np.concatenate([words, (words[:-1] * 1_000_003 + words[1:]) & _HASH_MASK])
    shapes = np.concatenate([shapes, 4 + 4 * shapes[:-1] + shapes[1:]])
    hashes, first = np.unique(hashes, return_index=True)
    return hashes << SHAPE_BITS | shapes[first]


def stockness(grams: Grams) -> float:
    """From 0 for logs that show new wordings all the time, to 1 for logs of stock phrases.

    `grams` are those of up to SAMPLE_TEXTS distinct texts.
    """
    counts = np.unique(grams >> SHAPE_BITS, return_counts=True)[1]
    variety = (counts == 1).sum() / max(1, counts.sum())  # Good and Turing's chance that the next gram is new
    return float(np.interp(variety, (0.04, 0.1), (1, 0)))


def _code(word: str) -> int:
    shape = (
        _STOP
        if word in ".?!。"
        else _NUMBER
        if word.isnumeric()
        else _CAPITALISED
        if word[:1].isupper() and word != "I"
        else _LOWER
    )
    word = word.lstrip("0") if shape == _NUMBER else word.casefold()
    return (xxh3_64_intdigest(word.encode()) & _HASH_MASK) << 2 | shape


_cached_code = lru_cache(1 << 16)(_code)
