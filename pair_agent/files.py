"""Writing files: an output appears whole or not at all, and replaces only an earlier output of its kind."""

import errno
import gzip
import io
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import platformdirs
from filelock import FileLock, Timeout

from pair_agent.errors import DiskFullError, PairError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: Path, advice: str = "Free some space, and repeat the command.") -> Iterator[None]:
    """Turn a full disk into an error that names `path`."""
    try:
        yield
    except PairError:
        raise
    except Exception as error:
        # torch raises its own error on top of the system's, and libraries written in Rust only quote it.
        told = f"{error} {error.__context__}"
        for code in _NO_ROOM:
            if os.strerror(code) in told:
                raise DiskFullError(f"Cannot write {path}: {os.strerror(code)}. {advice}") from None
        raise


@contextmanager
def atomic(path: Path, drafts: Path | None = None, shown_as: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path at which to make a file or folder. It takes `path`'s place only if the block succeeds.

    A folder that exists stays, with whatever else it holds: it may be a mount point, or the working directory.
    `drafts` is a folder on the same file system, in which to put the scratch path. Errors name `shown_as`, if given.
    """
    if is_stream(path):
        with writing(path):
            yield path
        return
    path = path.expanduser().resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        drafts = drafts or (path if path.is_dir() else path.parent)
        scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=drafts))
    except OSError as error:
        raise PairError(f"Cannot write {shown_as or path}: {error.strerror}.") from None
    draft = scratch / path.name
    try:
        with writing(shown_as or path):
            yield draft
            if draft.is_dir() and path.is_dir():
                for entry in sorted(draft.iterdir()):
                    if (path / entry.name).is_dir():
                        (path / entry.name).rename(scratch / f"{entry.name}.old")
                    entry.replace(path / entry.name)
            else:
                if path.is_file():
                    shutil.copymode(path, draft)  # a file that was kept private stays so
                draft.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def acquire_lock(lock: Path, output: Path) -> AbstractContextManager[Any]:
    """Keep other jobs from writing `output` until the returned context ends. The caller removes the file `lock`."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise PairError(f"Another run is writing {output}.") from None
    except OSError as error:
        raise PairError(f"Cannot write {output}: {error.strerror}.") from None


def check_replaceable(path: Path, kind: str, is_own: Callable[[Path], bool], overwrite: bool | None) -> None:
    """Refuse to write over a file unless it is empty, or `is_own` finds it to be an earlier output of this `kind`.

    `overwrite` is the command's flag, or None if it has none.
    """
    file = path.expanduser()
    if overwrite or is_stream(path) or not file.is_file() or not file.stat().st_size:
        return
    with suppress(OSError, ValueError, EOFError, RecursionError, zlib.error):  # what cannot be read is not ours
        if is_own(file):
            return
    remedy = "Choose another name" if overwrite is None else "Choose another name, or pass --overwrite"
    raise PairError(f"{path} exists and does not hold {kind}. {remedy}.")


def all_records(path: Path, test: Callable[[dict[str, Any]], object]) -> bool:
    """Return whether every line of a file that `lines_to` might have written is an object that passes `test`."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        records = (json.loads(line) for line in file if line.strip())
        return all(isinstance(record, dict) and test(record) for record in records)


class _ScratchFile(io.FileIO):
    def write(self, data: Any) -> int:
        with writing_scratch():
            return super().write(data)


class _ScratchBuffer(io.BufferedRandom):
    def close(self) -> None:
        with suppress(DiskFullError):  # what is still in the buffer is no longer wanted
            super().close()


def temporary_file() -> IO[bytes]:
    """Return a file without a name in $TMPDIR. If it finds no room, the error names that folder."""
    with writing_scratch(), tempfile.TemporaryFile(buffering=0) as file:
        return _ScratchBuffer(_ScratchFile(os.dup(file.fileno()), "r+"), buffer_size=1 << 20)


def writing_scratch() -> AbstractContextManager[None]:
    """Do as `writing`, for files in $TMPDIR."""
    return writing(Path(tempfile.gettempdir()), "Free some space there, or set TMPDIR to a folder with more.")


def cache_folder() -> Path:
    """Return the folder for what can be made again: $PAIR_CACHE, or the user's cache folder."""
    return Path(os.environ.get("PAIR_CACHE") or platformdirs.user_cache_dir("pair_agent")).expanduser()


def is_stream(path: Path) -> bool:
    """Return whether a path names something that can be written to, but never replaced."""
    return (
        str(path) in ("-", "/dev/stdout") or path.parent == Path("/dev/fd") or path.is_char_device() or path.is_fifo()
    )


@contextmanager
def lines_to(output: str | Path, drafts: Path | None = None) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open a JSON Lines file to be written atomically: gzipped if its name says so, or standard output for "-"."""
    path = Path(output)
    if str(path) == "-":
        yield sys.stdout.buffer
    elif path.is_dir():
        raise PairError(f"Cannot write {path}: it is a folder.")
    elif path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".zip", ".zst", ".xz", ".bz2"):
        raise PairError(f"Cannot write {path}: this output is JSON Lines. Name it .jsonl or .jsonl.gz.")
    else:
        with (
            atomic(path, drafts) as draft,
            gzip.open(draft, "ab", 3) if path.suffix.lower() == ".gz" else draft.open("ab") as file,
        ):
            yield file
