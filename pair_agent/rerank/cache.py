"""Recent messages and conversations, in bounded memory."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128

from pair_agent.dialogue import Message
from pair_agent.reward.data import HistoryCache, VectorCache
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.text import Text, TextTable

_ENTRY_BYTES = 500
"""Python adds this much to an entry's arrays."""
_REACH = 16
"""A conversation is recognised if it has grown by up to this many messages."""


class Cache:
    """The cache forgets the least recently used first. It is keyed by hash, and so keeps no text alive."""

    def __init__(self, encoder: TextEncoder, megabytes: float, disk: VectorCache | None = None) -> None:
        self._encoder, self._capacity = disk or encoder, megabytes * 1e6
        self._whole_numbers = encoder.whole_numbers
        self._entries: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()
        self.bytes = 0
        self.encoded = 0
        """This counts the texts that have been encoded so far."""

    def table(self, texts: Sequence[Text]) -> TextTable:
        """Return a row for each of these distinct texts, encoding those that are not in the cache."""
        keys = [text.key for text in texts]
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in self._entries}
        if missing:
            for (key, text), vector in zip(missing.items(), self._encoder.vectors(list(missing.values())), strict=True):
                grams = text.grams(self._whole_numbers)
                self._add(key, (vector.copy(), grams), vector.nbytes + grams.nbytes)
            self.encoded += len(missing)
        for key in keys:
            self._entries.move_to_end(key)
        vectors, all_grams = zip(*(self._entries[key][0] for key in keys), strict=True)
        self._trim()
        return TextTable.of(np.stack(vectors), all_grams)

    def take_history(self, messages: Sequence[Message]) -> tuple[HistoryCache | None, bytes]:
        """Return what was kept of a shorter state of this conversation, and the key for keeping the present one."""
        parts = [f"{m.role} {len(text := m.text)} {text}".encode(errors="surrogatepass") for m in messages]
        digest = xxh3_128(b"".join([b"history", *parts[:-_REACH]]))
        history = None
        for part in parts[-_REACH:]:
            history = self._remove(digest.digest()) or history
            digest.update(part)
        return history, digest.digest()

    def keep_history(self, key: bytes, history: HistoryCache) -> None:
        self._remove(key)
        self._add(key, history, sum(part.nbytes for part in history))
        self._trim()

    def _add(self, key: bytes, value: Any, size: int) -> None:
        self._entries[key] = (value, size + _ENTRY_BYTES)
        self.bytes += size + _ENTRY_BYTES

    def _remove(self, key: bytes) -> Any:
        value, size = self._entries.pop(key, (None, 0))
        self.bytes -= size
        return value

    def _trim(self) -> None:
        while self.bytes > self._capacity and self._entries:
            self.bytes -= self._entries.popitem(last=False)[1][1]
