"""Any one file, or standard input, as a stream of records."""

import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import orjson

from pair_agent.errors import PairError
from pair_agent.files import temporary_file, writing_scratch
from pair_agent.logs import limits, store, streams, tables, transcripts
from pair_agent.logs.json_files import scan_json
from pair_agent.logs.options import DEFAULTS, LogOptions
from pair_agent.logs.records import Bad, Origin, Record, Scan
from pair_agent.logs.roles import Roles
from pair_agent.logs.values import printable

_LINES = (".jsonl", ".ndjson")
_JSON = (".json", *_LINES)
_TABLES = (".csv", ".tsv", ".tab")
SUFFIXES = (*_JSON, *_TABLES, ".txt", ".xlsx", ".xlsm", ".parquet", ".pq")
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as xlsx or CSV",
    b"\x1f\x8b": "gzipped twice. Unpack it once",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or pipe it in and pass -",
    b"\xfd7zXZ": "packed with xz. Unpack it, or pipe it in and pass -",
    b"BZh91AY": "packed with bzip2. Unpack it, or pipe it in and pass -",
    b"%PDF": "a PDF. Export the conversations as JSON, CSV or xlsx",
}


def read_records(path: str | Path, options: LogOptions = DEFAULTS) -> Iterator[tuple[str, Record]]:
    """Each record of a file or of "-" with where it is, in constant memory. The first bad record is an error."""
    for where, record in scan_file(path, origin_of(path, options), options):
        if isinstance(record, Bad):
            raise PairError(f"{where}: {record.reason}.")
        yield where, record


def origin_of(path: str | Path, options: LogOptions) -> Origin:
    return Origin("standard input" if str(path) == "-" else printable(str(path)), decimal_mark=options.decimal_mark)


def suffix_of(path: str | Path) -> str:
    """The extension that says what a file holds: `.csv` for chats.CSV.gz."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def scan_file(path: str | Path, origin: Origin, options: LogOptions) -> Scan:
    """As `read_records`, but a record that can be stepped over comes as a `Bad`."""
    try:
        with streams.open_bytes(path) as (head, stream):
            if head.startswith((b"PAR1", b"PK\x03\x04")):
                yield from _scan_binary(path, head, stream, origin, options)
            elif head.startswith(store.SQLITE):
                yield from _scan_store(path, stream, origin)
            else:
                yield from _scan_text(suffix_of(path), head, stream, origin, options)
    except PairError as error:
        joint = ", " if str(error).startswith(("line ", "row ")) else ": "
        raise PairError(f"{origin.name}{joint}{error}.") from None
    except UnicodeError as error:
        raise PairError(f"{origin.name}: {error}. Name the encoding with --file-encoding.") from None
    except (EOFError, zlib.error):
        raise PairError(f"{origin.name}: the gzip file is damaged or cut off.") from None
    except OSError as error:
        raise PairError(f"Cannot read {origin.name}: {printable(error.strerror or str(error))}.") from None


def _scan_binary(path: str | Path, head: bytes, stream: IO[bytes], origin: Origin, options: LogOptions) -> Scan:
    with ExitStack() as stack:
        # Both formats keep their index at the end, so what comes from a pipe or from gzip needs a copy.
        file: IO[bytes] | None = None
        if str(path) != "-" and Path(path).is_file():
            file = stack.enter_context(Path(path).open("rb"))
        if file is None or file.read(4) != head[:4]:
            file = stack.enter_context(temporary_file())
            shutil.copyfileobj(stream, file)
        try:
            is_parquet = head.startswith(b"PAR1")
            yield from tables.scan_parquet(file, origin) if is_parquet else tables.scan_workbook(file, origin, options)
        except PairError:
            raise
        except Exception as error:  # the libraries raise many types on a damaged file
            raise PairError(f"it is not a readable {origin.container} file ({printable(str(error)[:200])})") from None


def _scan_store(path: str | Path, stream: IO[bytes], origin: Origin) -> Scan:
    origin.container = "recorded conversations"
    with tempfile.TemporaryDirectory() as scratch:
        if str(path) == "-" or not (Path(path).is_file() and store.is_store(Path(path))):  # piped or gzipped
            with writing_scratch(), (path := Path(scratch, "store")).open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        for row in store.rows_of(Path(path)):
            record = {name: row[name] for name in ("id", "arm", "outcome", "messages")}
            yield f"{origin.name}, row {row['rowid']}", record | {"measures": orjson.loads(row["measures"])}


def _scan_text(suffix: str, head: bytes, stream: IO[bytes], origin: Origin, options: LogOptions) -> Scan:
    for magic, kind in _UNREAD.items():
        if head.startswith(magic):
            raise PairError(f"it is {kind}")
    if head[257:262] == b"ustar":
        raise PairError("it is a tar archive. Unpack it and pass the folder")
    is_json = suffix in _JSON or head.startswith((b"{", b"[{", b"[\n"))  # JSON is always Unicode
    choices = streams.UNICODE if is_json else streams.UNICODE + streams.CODE_PAGES
    encoding = options.file_encoding or streams.detect_encoding(head, choices)
    if not options.file_encoding and not encoding.startswith("utf"):
        origin.note(f"Text was read as {encoding}. If letters look wrong, pass --file-encoding.")
    text = streams.open_text(stream, encoding)
    start = head.decode(encoding, "replace").lstrip("\ufeff").lstrip()
    is_transcript = suffix not in _JSON and transcripts.opens_with_speaker(start, Roles(options, origin))
    if suffix in _JSON or (suffix not in _TABLES and start.startswith(("{", "[")) and not is_transcript):
        yield from scan_json(start, text, origin, named_as_lines=suffix in _LINES)
    elif suffix not in _TABLES and (is_transcript or (suffix == ".txt" and not _has_header(start, options))):
        origin.container = "text"
        if len(content := text.read(limits.RECORD_CHARACTERS + 1)) > limits.RECORD_CHARACTERS:
            raise PairError(limits.TOO_LONG)
        streams.check_decoded(content)
        yield from transcripts.scan_text(content.lstrip("\ufeff"), origin, options)
    else:
        yield from tables.scan_csv(text, origin, options)


def _has_header(start: str, options: LogOptions) -> bool:
    return tables.find_header(map(tables.split_loosely, start.splitlines()[: tables.HEADER_ROWS]), options)[1] >= 2
