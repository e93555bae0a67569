"""The scores that an unfinished `pair rerank` has, so that the same command goes on from there."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pair_agent.errors import PairError
from pair_agent.files import is_stream

_FILE = "scores-1.sqlite"
_WORTH_KEEPING = 10
"""A job that fails within this many blocks has lost only seconds, and leaves nothing behind."""


class Journal:
    """Scores are keyed by a hash of the model and a block's texts, so changed rows are scored anew. No text is kept."""

    def __init__(self, store: sqlite3.Connection | None = None, folder: Path | None = None) -> None:
        self._store, self.folder = store, folder

    def get(self, key: bytes) -> bytes | None:
        row = self._store and self._store.execute("SELECT scores FROM blocks WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def put(self, key: bytes, scores: bytes) -> None:
        if self._store:
            self._store.execute("REPLACE INTO blocks VALUES (?, ?)", (key, scores))


@contextmanager
def journal_for(output: Path, resume: bool) -> Iterator[Journal]:
    """Open the journal, in a hidden folder beside the output that goes when the job is done. A stream has none."""
    if is_stream(output) or output.is_dir():  # the writer refuses a folder
        yield Journal()
        return
    output = output.expanduser().resolve()
    folder, useful = output.parent / f".{output.name}.unfinished", True
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(folder / _FILE, timeout=0, isolation_level=None)) as store:
            store.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS blocks (key BLOB PRIMARY KEY, scores BLOB);"
                f"{'' if resume else 'DELETE FROM blocks;'} COMMIT"
            )
            for draft in filter(Path.is_dir, folder.iterdir()):  # of a job that was killed
                shutil.rmtree(draft)
            try:
                yield Journal(store, folder)
                useful = False
            finally:
                with suppress(sqlite3.Error):
                    useful = useful and store.execute("SELECT count(*) FROM blocks").fetchone()[0] >= _WORTH_KEEPING
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise PairError(f"Another process is writing {output}.") from None
        damaged = error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        advice = f"Delete {folder} to start anew." if damaged else "Free some space, and repeat the command."
        raise PairError(f"Cannot write {output}: {error}. {advice}") from None
    except OSError as error:
        raise PairError(f"Cannot write {output}: {error.strerror}.") from None
    finally:
        if not useful:
            shutil.rmtree(folder, ignore_errors=True)
