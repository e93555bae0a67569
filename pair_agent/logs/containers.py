"""Any one file, or standard input, as a stream of records: unpacking, decoding and JSON."""

import codecs
import gzip
import io
import json
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.files import temporary_file, writing_scratch
from pair_agent.logs import store, tables, transcripts, values
from pair_agent.logs.names import Roles
from pair_agent.logs.options import DEFAULTS, LogOptions
from pair_agent.logs.records import BadRecord, Origin, RecordStream
from pair_agent.logs.values import RECORD_CHARACTERS, check_decoded, from_json, printable, shown

_LINES = (".jsonl", ".ndjson")
_JSON = (".json", *_LINES)
_TABLES = (".csv", ".tsv", ".tab")
SUFFIXES = (*_JSON, *_TABLES, ".txt", ".xlsx", ".xlsm", ".parquet", ".pq")
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as xlsx or CSV",
    b"\x1f\x8b": "gzipped twice. Unpack it once",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or pipe it in and pass -",
    b"\xfd7zXZ": "packed with xz. Unpack it, or pipe it in and pass -",
    b"BZh91AY": "packed with bzip2. Unpack it, or pipe it in and pass -",
    b"%PDF": "a PDF. Export the conversations as JSON, CSV or xlsx",
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
}
_PARQUET, _ZIP = b"PAR1", b"PK\x03\x04"
_HEAD_BYTES, _CHUNK = 1 << 18, 1 << 20
_NEXT = re.compile(r"[^\s,\ufeff]")


class _PeekableStream(io.RawIOBase):
    """This is a stream whose start can be looked at before it is read, even from a pipe."""

    closed = False  # a text reader asks at every line, and the inherited property is slow to answer

    def __init__(self, source: IO[bytes] | gzip.GzipFile, packed: "_PeekableStream | None" = None) -> None:
        self.head = source.read(_HEAD_BYTES)
        self._unread, self._source, self._packed = io.BytesIO(self.head), source, packed
        self._bytes = self._pieces = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread.read(len(buffer)) or self._source.read(len(buffer))
        buffer[: len(data)] = data
        self._bytes += len(data)
        if self._packed and self._bytes > values.EXPANSION * self._packed._bytes:
            self._pieces += max(map(data.count, (b"\n", b"\r", b"}", b"]")))
            if self._bytes > (values.SMALL_BYTES if self._pieces > values.LARGE_PIECES else values.LARGE_BYTES):
                raise PairError(values.EXPANDS)
        return len(data)


def read_records(path: str | Path, options: LogOptions = DEFAULTS) -> Iterator[tuple[str, Record]]:
    """Yield each record of a file or of "-" with where it is, in constant memory. The first bad record is an error."""
    for where, record in scan_file(path, origin_of(path, options), options):
        if isinstance(record, BadRecord):
            raise PairError(f"{where}: {record.reason}.")
        yield where, record


def origin_of(path: str | Path, options: LogOptions) -> Origin:
    return Origin("standard input" if str(path) == "-" else printable(str(path)), decimal_mark=options.decimal_mark)


def suffix_of(path: str | Path) -> str:
    """Return the extension that says what a file holds: `.csv` for chats.CSV.gz."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def scan_file(path: str | Path, origin: Origin, options: LogOptions) -> RecordStream:
    """Yield records as `read_records` does, and a `BadRecord` for each one that can be stepped over."""
    try:
        with ExitStack() as stack:
            is_piped = str(path) == "-"
            stream = _PeekableStream(sys.stdin.buffer if is_piped else stack.enter_context(Path(path).open("rb")))
            if is_packed := stream.head.startswith(b"\x1f\x8b"):
                stream = _PeekableStream(stack.enter_context(gzip.GzipFile(fileobj=stream)), packed=stream)
            on_disk = None if is_piped or is_packed or not Path(path).is_file() else Path(path)
            if stream.head.startswith(store.SQLITE):
                yield from _scan_store(on_disk, stream, origin)
            elif stream.head.startswith((_PARQUET, _ZIP)):
                yield from _scan_binary(on_disk, stream, origin, options)
            else:
                yield from _scan_text(suffix_of(path), stream, origin, options)
    except PairError as error:
        joint = ", " if str(error).startswith(("line ", "row ")) else ": "
        raise PairError(f"{origin.name}{joint}{error}.") from None
    except UnicodeError as error:
        raise PairError(f"{origin.name}: {error}. Name the encoding with --file-encoding.") from None
    except (EOFError, zlib.error):
        raise PairError(f"{origin.name}: the gzip file is damaged or cut off.") from None
    except OSError as error:
        raise PairError(f"Cannot read {origin.name}: {printable(error.strerror or str(error))}.") from None


def _scan_store(on_disk: Path | None, stream: _PeekableStream, origin: Origin) -> RecordStream:
    origin.container = "recorded conversations"
    with tempfile.TemporaryDirectory() as scratch:
        if on_disk is None:  # SQLite opens only a file with a name
            with writing_scratch(), (on_disk := Path(scratch, "store")).open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        for row in store.rows_of(on_disk):
            record = {name: row[name] for name in ("id", "arm", "outcome", "messages")}
            yield f"{origin.name}, row {row['rowid']}", record | {"measures": json.loads(row["measures"])}


def _scan_binary(on_disk: Path | None, stream: _PeekableStream, origin: Origin, options: LogOptions) -> RecordStream:
    with on_disk.open("rb") if on_disk else temporary_file() as file:
        if on_disk is None:  # both formats keep their index at the end
            shutil.copyfileobj(stream, file)
        try:
            is_parquet = stream.head.startswith(_PARQUET)
            yield from tables.scan_parquet(file, origin) if is_parquet else tables.scan_workbook(file, origin, options)
        except PairError:
            raise
        except Exception as error:  # the libraries raise many types on a damaged file
            raise PairError(f"it is not a readable {origin.container} file ({printable(str(error)[:200])})") from None


def _scan_text(suffix: str, stream: _PeekableStream, origin: Origin, options: LogOptions) -> RecordStream:
    head = stream.head
    for magic, kind in _UNSUPPORTED.items():
        if head.startswith(magic):
            raise PairError(f"it is {kind}")
    if head[257:262] == b"ustar":
        raise PairError("it is a tar archive. Unpack it and pass the folder")
    encoding = options.file_encoding or _BYTE_ORDER_MARKS.get(head[:4]) or _BYTE_ORDER_MARKS.get(head[:2], "utf-8")
    if encoding == "utf-8" and head[:200].count(0) > 2:
        advice = "If it is text, name its encoding with --file-encoding, such as utf-16-le"
        raise PairError(f"it is not UTF-8 text. {advice}")
    # Bytes that do not decode are kept as marks, so that `check_decoded` can refuse just the record that has them.
    text = io.TextIOWrapper(io.BufferedReader(stream), encoding, errors="surrogateescape", newline="")
    start = head.decode(encoding, "replace").lstrip("\ufeff").lstrip()
    is_transcript = suffix not in _JSON and transcripts.opens_with_speaker(start, Roles(options, origin))
    if suffix in _JSON or (suffix not in _TABLES and start.startswith(("{", "[")) and not is_transcript):
        is_lines = _one_value_a_line(start, named_as_lines=suffix in _LINES)
        origin.container = "JSON Lines" if is_lines else "JSON"
        return _scan_lines(text, origin.name) if is_lines else _scan_values(_JsonCursor(text), origin.name)
    if suffix not in _TABLES and (is_transcript or (suffix == ".txt" and not tables.has_header(start, options))):
        origin.container = "text"
        if len(content := text.read(RECORD_CHARACTERS + 1)) > RECORD_CHARACTERS:
            raise PairError(values.TOO_LONG)
        check_decoded(content)
        return transcripts.scan_text(content.lstrip("\ufeff"), origin, options)
    return tables.scan_csv(text, origin, options)


def _one_value_a_line(head: str, named_as_lines: bool) -> bool:
    """Go by the content, since JSON Lines is often saved as .json and an array as .jsonl."""
    first, second, *_ = [*(line.strip() for line in re.split(r"[\r\n]\s*", head.strip(), maxsplit=2)), ""]
    if _is_json(first):
        return first.startswith("{") or bool(second)
    if first.startswith("["):
        return named_as_lines and first.endswith(("]", head.strip()[-1])) and not second
    return not second or (second.startswith("{") and _is_json(second)) or (named_as_lines and first[-1] not in "{[,")


def _is_json(line: str) -> bool:
    try:
        from_json(line)
    except (ValueError, PairError):
        return False
    return True


def _scan_lines(text: TextIO, name: str) -> RecordStream:
    for number, line in enumerate(iter(partial(text.readline, RECORD_CHARACTERS + 1), ""), 1):
        where = f"{name}, line {number}"
        if len(line) > RECORD_CHARACTERS:
            yield where, BadRecord(values.TOO_LONG)
            while line and not line.endswith(("\n", "\r")):
                line = text.readline(_CHUNK)
        elif line := line.strip().removeprefix("\ufeff"):  # files joined with `cat` keep their byte-order marks
            try:
                check_decoded(line)
                record = _as_record(from_json(line))
            except (ValueError, PairError) as error:
                record = BadRecord(_cause(error))
            yield where, record


def _scan_values(cursor: "_JsonCursor", name: str) -> RecordStream:
    """A syntax error ends the reading: unlike in JSON Lines, nothing marks where the next record starts."""
    number, in_array = 0, False
    while mark := cursor.advance():
        if mark == ("]" if in_array else "["):
            in_array = not in_array
            cursor.at += 1
            continue
        number += 1
        where = f"{name}, line {cursor.line()}, record {number}"
        try:
            record = cursor.value()
        except (ValueError, PairError) as error:
            line = cursor.line(error.pos) if isinstance(error, json.JSONDecodeError) else cursor.line()
            raise PairError(f"line {line}, record {number}: {_cause(error)}") from None
        yield where, record
    if in_array:
        raise PairError(f"line {cursor.line()}: the JSON array is never closed, so the file seems cut off")


class _JsonCursor:
    """A cursor is a window on a stream of JSON that holds little more than the value being read.

    `ijson` is no substitute: it refuses the NaN, big integers and raw tabs that real exports hold, and gives no lines.
    """

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self.at = text, "", 0
        self._line, self._counted = 1, 0

    def line(self, at: int | None = None) -> int:
        at = self.at if at is None else at
        self._line += self._buffer.count("\n", self._counted, at)
        self._counted = at
        return self._line

    def advance(self) -> str:
        """Move to the next value or bracket and return its first character, or "" at the end."""
        while (match := _NEXT.search(self._buffer, self.at)) is None:
            self.at = len(self._buffer)
            if not self._refill():
                return ""
        self.at = match.start()
        return match[0]

    def value(self) -> Any:
        """Return the record that starts here, and move past it."""
        while True:
            try:
                value, end = values.DECODER.raw_decode(self._buffer, self.at)
                break
            except RecursionError:
                raise PairError(values.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not cut_short or not self._refill():
                    raise
        written, self.at = self._buffer[self.at : end], end
        try:
            check_decoded(written)
            if values.count_brackets(written) > values.NESTING:
                values.check_nesting(value)
        except PairError as error:
            return BadRecord(str(error))
        return _as_record(value)

    def _refill(self) -> bool:
        held = len(self._buffer) - self.at
        if held > RECORD_CHARACTERS:
            raise PairError(values.TOO_LONG)
        if not (more := self._text.read(min(max(_CHUNK, held), RECORD_CHARACTERS + 1 - held))):
            return False
        self.line()
        self._buffer, self.at, self._counted = self._buffer[self.at :] + more, 0, 0
        values.count_brackets(self._buffer)
        return True


def _as_record(value: Any) -> Any:
    if isinstance(value, list):
        return {"messages": value}
    return value if isinstance(value, dict) else BadRecord(f"expected a JSON object, found {shown(value)}")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')} near {shown(near)}"
    return str(error) if isinstance(error, PairError) else "not valid JSON: a number has thousands of digits"
