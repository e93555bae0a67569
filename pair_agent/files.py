"""Outputs that appear whole or not at all."""

import gzip
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pair_agent.errors import PairError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path at which to make a file or folder. It replaces `path` only if the block succeeds."""
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which must not be replaced
        yield path
        return
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    except OSError as error:
        raise PairError(f"Cannot write {path}: {error.strerror}") from None
    try:
        draft = scratch / path.name
        yield draft
        if draft.is_dir() and path.is_dir():
            path.rename(scratch / f"{path.name}.old")
        draft.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def lines_to(output: str | Path) -> Iterator[IO[bytes] | Any]:
    """A binary file for JSON Lines, written atomically: gzipped if its name says so, or standard output for "-"."""
    path = Path(output)
    if str(output) == "-":
        yield sys.stdout.buffer
    elif path.is_dir():
        raise PairError(f"Cannot write {path}: it is a folder.")
    elif path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise PairError(f"Cannot write {path}: this output is JSON Lines. Name it .jsonl or .jsonl.gz.")
    else:
        with (
            atomic(path) as draft,
            gzip.open(draft, "wb", 3) if path.suffix.lower() == ".gz" else draft.open("wb") as file,
        ):
            yield file


def check_distinct(output: Path, sources: Iterable[str | Path]) -> None:
    """Refuse an output that would replace an input, or a folder that holds one."""
    for source in sources:
        if Path(source).exists() and Path(source).resolve().is_relative_to(output.resolve()):
            raise PairError(f"Writing {output} would replace the input {source}. Choose another output.")
