"""The vectors and grams of recent messages, in bounded memory."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from pair_agent.reward.cache import VectorCache
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.grams import Grams
from pair_agent.reward.texts import Text, TextTable, Vectors

_ENTRY_BYTES = 450
"""What Python adds to each entry's two arrays."""


class TextCache:
    """Forgets the least recently used first. It is keyed by hash, and so keeps no text alive."""

    def __init__(self, encoder: TextEncoder | VectorCache, megabytes: float) -> None:
        self._encoder, self._capacity = encoder, megabytes * 1e6
        self._entries: OrderedDict[bytes, tuple[Vectors, Grams]] = OrderedDict()
        self.bytes = 0
        self.encoded = 0
        """How many texts have been encoded so far."""

    def table(self, texts: Sequence[Text]) -> TextTable:
        """A row for each of these distinct texts."""
        keys = [text.key for text in texts]
        if missing := {key: text for key, text in zip(keys, texts, strict=True) if key not in self._entries}:
            for (key, text), vector in zip(missing.items(), self._encoder.vectors(list(missing.values())), strict=True):
                self._entries[key] = entry = (vector.copy(), text.grams)
                self.bytes += _size(entry)
            self.encoded += len(missing)
        for key in keys:
            self._entries.move_to_end(key)
        vectors, grams = zip(*(self._entries[key] for key in keys), strict=True)
        while self.bytes > self._capacity and self._entries:
            self.bytes -= _size(self._entries.popitem(last=False)[1])
        return TextTable.of(np.stack(vectors), grams)


def _size(entry: tuple[Vectors, Grams]) -> int:
    return entry[0].nbytes + entry[1].nbytes + _ENTRY_BYTES
