"""`pair rerank`: score a file of rows, in order and in constant memory."""

import ctypes
import io
import json
import shutil
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_128

from pair_agent.errors import PairError
from pair_agent.files import is_stream, lines_to
from pair_agent.logs.containers import read_records
from pair_agent.processes import Processes
from pair_agent.progress import progress, say
from pair_agent.rerank.reranker import Request, Reranker
from pair_agent.reward.scoring import Details

CACHE_MEGABYTES = 8
"""A job's cache holds some thousands of texts. It is full after the first blocks, and then grows no more."""
_BLOCK_ROWS, _BLOCK_CHARACTERS = 256, 4_000_000

_JOURNAL = "scores-1.sqlite"
_WORTH_KEEPING = 10
"""A job that fails within this many blocks has lost only seconds, and leaves nothing behind."""


class _Block(NamedTuple):
    rows: list[tuple[str, dict[str, Any]]]  # each with its place in the file
    key: bytes


def rerank_file(
    reranker: Reranker,
    source: str | Path,
    output: str | Path,
    details: bool = False,
    processes: Processes | None = None,
    resume: bool = True,
) -> int:
    """Write each row back as JSON Lines, with `scores` and `best`. Either path may be "-". Returns the rows' count.

    Several `processes` take turns at blocks of rows, and the first writes them all.
    """
    processes = processes or Processes.single("cpu")
    processes.check_all_can_read([source])
    count = resumed = 0
    blocks = _blocks(read_records(source), reranker.model.fingerprint())
    with ExitStack() as stack:
        journal = stack.enter_context(journal_for(Path(output), resume)) if processes.is_main_process else Journal()
        file = stack.enter_context(lines_to(output, journal.folder)) if processes.is_main_process else io.BytesIO()
        advance = stack.enter_context(progress("Reranking", None))
        while turn := list(islice(blocks, processes.world_size)):
            known = processes.gather([journal.get(block.key) for block in turn])[0]
            mine = processes.shard(list(zip(turn, known, strict=True)))
            work = partial(_reranked, reranker, details, *mine[0]) if mine else lambda: (b"", b"")
            shares = processes.run_on_all(work)
            for block, before, (scores, lines) in zip(turn, known, shares, strict=False):
                if not before:
                    journal.put(block.key, scores)
                file.write(lines if processes.is_main_process else b"")
                count += len(block.rows)
                resumed += len(block.rows) if before else 0
                advance(len(block.rows))
            _give_back_memory()
        if not count:
            raise PairError(f"{source} has no rows.")
    if resumed:
        say(f"{resumed:,} rows had been scored already.")
    return count


def _give_back_memory() -> None:
    """glibc keeps the holes between what is cached, and they would add up over a long file."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _blocks(records: Iterable[tuple[str, dict[str, Any]]], model: str) -> Iterator[_Block]:
    rows, characters, digest = [], 0, xxh3_128(model.encode())
    for where, row in records:
        rows.append((where, row))
        texts = repr((row.get("messages"), row.get("candidates"))).encode()
        digest.update(texts)
        characters += len(texts)
        if len(rows) == _BLOCK_ROWS or characters > _BLOCK_CHARACTERS:
            yield _Block(rows, digest.digest())
            rows, characters, digest = [], 0, xxh3_128(model.encode())
    if rows:
        yield _Block(rows, digest.digest())


def _reranked(reranker: Reranker, details: bool, block: _Block, known: bytes | None) -> tuple[bytes, bytes]:
    """Return the block's details for the journal, and its lines of output."""
    results = orjson.loads(known) if known else reranker.details_many([_request(*entry) for entry in block.rows])
    lines = []
    for (_, row), candidates in zip(block.rows, results, strict=True):
        scores = [candidate["score"] for candidate in candidates]
        row |= {"scores": scores, "best": scores.index(max(scores))}
        if details or _has_details(row):
            row["details"] = candidates
        # The standard library writes back what others would not, such as huge integers and half emoji.
        lines.append(json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n")
    return known or orjson.dumps(results), b"".join(lines)


def _has_details(row: dict[str, Any]) -> bool:
    """An earlier run's details must not stand beside new scores. A field of the user's own by that name stays."""
    given = row.get("details")
    return isinstance(given, list) and any(isinstance(x, dict) and x.keys() >= set(Details.FIELDS) for x in given)


def _request(where: str, row: dict[str, Any]) -> Request:
    try:
        if missing := [name for name in ("messages", "candidates") if row.get(name) is None]:
            raise PairError(f'no "{missing[0]}". A row is {{"messages": [...], "candidates": [...]}}')
        request = Request.parse(row["messages"], row["candidates"])
        if not request.candidates:
            raise PairError("there are no candidates to choose from")
    except PairError as error:
        raise PairError(f"{where}: {error}.") from None
    return request


class Journal:
    """This holds the scores of an unfinished job, so that the same command goes on from there.

    They are keyed by a hash of the model and a block's texts, so changed rows are scored anew. No text is kept.
    """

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
        with closing(sqlite3.connect(folder / _JOURNAL, timeout=0, isolation_level=None)) as store:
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
