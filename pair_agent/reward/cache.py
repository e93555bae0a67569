"""Message vectors on disk, keyed by encoder and text, so that encoding resumes and a second run skips it."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from pair_agent.errors import PairError
from pair_agent.files import cache_folder
from pair_agent.processes import Processes
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.texts import Text, Vectors


class VectorCache:
    """One SQLite file for each encoder. It holds hashes and vectors, and no text."""

    def __init__(self, encoder: TextEncoder, folder: Path | None, processes: Processes | None = None) -> None:
        folder = (folder or cache_folder()).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self.encoder, self._processes = encoder, processes or Processes(encoder.backbone.device)
        self._path = folder / f"vectors-{encoder.fingerprint()}.sqlite"
        self._path.touch(mode=0o600)  # a vector says much about its text
        self.encoded = 0
        """How many texts were not in the cache."""

    def vectors(self, texts: Sequence[Text]) -> Vectors:
        """Each process encodes its share, and all get the whole."""
        vectors = np.empty((len(texts), self.encoder.size), np.float16)
        for rank, (rows, encoded) in enumerate(self._processes.gather(self._fetch(self._processes.shard(texts)))):
            vectors[rank :: self._processes.world_size] = np.frombuffer(rows, np.float16).reshape(-1, self.encoder.size)
            self.encoded += encoded
        return vectors

    def _fetch(self, texts: Sequence[Text]) -> tuple[bytes, int]:
        keys = [text.key for text in texts]
        try:
            with closing(sqlite3.connect(self._path, timeout=120)) as store, store:
                store.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
                rows = [store.execute("SELECT vector FROM vectors WHERE key = ?", (key,)).fetchone() for key in keys]
                if missing := [index for index, row in enumerate(rows) if row is None]:
                    for index, vector in zip(missing, self.encoder.vectors([texts[i] for i in missing]), strict=True):
                        rows[index] = (vector.tobytes(),)
                    store.executemany("REPLACE INTO vectors VALUES (?, ?)", [(keys[i], *rows[i]) for i in missing])
        except sqlite3.Error as error:
            raise PairError(f"Cannot use the cache {self._path}: {error}. Delete it, or pass --cache-dir.") from None
        return b"".join(row[0] for row in rows), len(missing)
