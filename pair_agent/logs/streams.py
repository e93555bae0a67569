"""Files and standard input as streams of bytes or text, unpacked and within the limits."""

import gzip
import io
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

import chardet

from pair_agent.errors import PairError
from pair_agent.logs import limits

HEAD_BYTES = 1 << 18
UNICODE = ("utf-8", "utf-8-sig", "utf-16")
CODE_PAGES = ("cp1252", "cp1250", "cp1251", "gb18030", "cp932", "cp949")
"""What spreadsheets on Windows write when asked for plain CSV."""
_UNDECODED = re.compile("[\udc80-\udcff]")


class _Stream(io.RawIOBase):
    """A stream whose start can be looked at before it is read, even from a pipe."""

    closed = False  # a text reader asks at every line, and the inherited property is slow to answer

    def __init__(self, source: IO[bytes] | gzip.GzipFile, packed: "_Stream | None" = None) -> None:
        self.head = source.read(HEAD_BYTES)
        self._unread, self._source, self._packed = io.BytesIO(self.head), source, packed
        self._bytes = self._pieces = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread.read(len(buffer)) or self._source.read(len(buffer))
        buffer[: len(data)] = data
        self._bytes += len(data)
        if self._packed and self._bytes > limits.EXPANSION * self._packed._bytes:
            self._pieces += max(map(data.count, (b"\n", b"\r", b"}", b"]")))
            if self._bytes > (limits.SMALL_BYTES if self._pieces > limits.LARGE_PIECES else limits.LARGE_BYTES):
                raise PairError(limits.EXPANDS)
        return len(data)


@contextmanager
def open_bytes(path: str | Path) -> Iterator[tuple[bytes, IO[bytes]]]:
    """Yield the first bytes of a file or of "-", and a stream of all of them. Gzip is known by its content."""
    with ExitStack() as stack:
        stream = _Stream(sys.stdin.buffer if str(path) == "-" else stack.enter_context(Path(path).open("rb")))
        if stream.head.startswith(b"\x1f\x8b"):
            stream = _Stream(stack.enter_context(gzip.GzipFile(fileobj=stream)), packed=stream)
        yield stream.head, io.BufferedReader(stream)


def detect_encoding(head: bytes, choices: tuple[str, ...]) -> str:
    found = chardet.detect(head, max_bytes=HEAD_BYTES, include_encodings=choices, no_match_encoding="utf-8")
    # What follows an ASCII start may go beyond ASCII.
    return found["encoding"].lower() if found["encoding"] and not head.isascii() else "utf-8"


def open_text(stream: IO[bytes], encoding: str) -> TextIO:
    """Bytes that do not decode are kept as marks, so that `check_decoded` can refuse just the record that has them."""
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")


def check_decoded(text: str, start: int = 0, end: int = sys.maxsize) -> None:
    if not text.isascii() and (mark := _UNDECODED.search(text, start, end)):
        raise PairError(
            f"the byte {ord(mark[0]) & 0xFF:#04x} is not text in the file's encoding. "
            "Name the encoding with --file-encoding, such as cp1252, or save the file as UTF-8"
        )
