"""CSV, TSV, workbooks and Parquet, read one row at a time. No cell of a text table is ever retyped."""

import csv
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, Any, TextIO

from pair_agent.errors import PairError
from pair_agent.logs import names, values
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import BadRecord, Origin, RecordStream, peek
from pair_agent.logs.values import RECORD_CHARACTERS, TOO_LONG, check_decoded, is_blank, listed, printable, shown

_HEADER_ROWS = 50
"""How far down a header is looked for."""
_DELIMITERS = ",;\t|"
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
Rows = Iterator[tuple[int, Sequence[Any]]]


def _find_header(rows: Iterable[Sequence[Any]], options: LogOptions) -> tuple[int, int]:
    """Return the index of the row that names the columns, below any title, and how many of its names are known."""
    flags = options.named_fields
    known = {names.fold(name) for name in (*names.COLUMNS, *flags, *(flag.split(".")[0] for flag in flags))}
    counts, widths = [], []
    for index, row in enumerate(rows):
        cells = [str(cell)[:200] for cell in row[:1000] if not is_blank(cell)]
        count = len(known & set(map(names.fold, cells)))
        if count > 2 or (count == 2 and len(cells) < 4):
            return index, count
        counts.append(count)
        widths.append(len(cells))
    # One known word may be chance, as in a title "Date, 3 May". Failing two, the header is the first row of any width.
    if 2 in counts:
        return counts.index(2), 2
    if counts[:1] == widths[:1] == [1]:
        return 0, 1
    return next(((index, counts[index]) for index, width in enumerate(widths) if width > 1), (0, 0))


def has_header(start: str, options: LogOptions) -> bool:
    """Tell whether a text that starts like this is a table with known columns."""
    return _find_header(map(_split_loosely, start.splitlines()[:_HEADER_ROWS]), options)[1] >= 2


def _split_loosely(line: str) -> list[str]:
    return re.split(f"[{_DELIMITERS}]", line[:100_000])


def scan_csv(text: TextIO, origin: Origin, options: LogOptions) -> RecordStream:
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    lines = _text_lines(text)
    top: list[str] = []
    for line in islice(lines, _HEADER_ROWS):
        top.append(line)
        if sum(map(len, top)) >= 1_000_000:
            break
    if not top:
        return iter(())
    split = (lambda line: line[:100_000].split(options.delimiter)) if options.delimiter else _split_loosely
    start, _ = _find_header(map(split, top), options)
    try:
        sniffed = csv.Sniffer().sniff(top[start][:2000].strip("\r\n"), options.delimiter or _DELIMITERS)
    except csv.Error:  # a single column
        sniffed = csv.excel
    delimiter = options.delimiter or sniffed.delimiter
    origin.container = {",": "CSV", "\t": "TSV"}.get(delimiter, f"CSV with {delimiter!r}")
    origin.only_text = True
    if delimiter == ";":  # spreadsheets choose semicolons exactly where the comma marks decimals
        origin.decimal_mark = origin.decimal_mark or "comma"
    lines = chain(top[start:], lines)
    if top[start].rstrip("\r\n").endswith(" "):  # padded lines: the space would break a closing quote
        lines = (re.sub(r" (?=[\r\n]*\Z)", "", line, count=1) for line in lines)
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        skipinitialspace=delimiter != " ",
        quoting=csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL,
        strict=True,
    )

    def rows() -> Rows:
        number = start + 1
        try:
            for row in reader:
                yield number, row
                number = start + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise PairError(f"line {number}: {TOO_LONG}") from None
            raise PairError(
                f"line {number}: a quotation mark is not closed, or text follows the closing one. "
                "If quotation marks in this file are ordinary text, pass --literal-quotes"
            ) from None

    return _records(rows(), f"{origin.name}, line")


def _text_lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, RECORD_CHARACTERS + 1), ""), 1):
        try:
            if len(line) > RECORD_CHARACTERS:
                raise PairError(TOO_LONG)
            if not line.isascii():
                check_decoded(line)
                line = line.removeprefix("\ufeff")
        except PairError as error:
            raise PairError(f"line {number}: {error}") from None
        yield line


def _records(rows: Rows, place: str) -> RecordStream:
    """Name each row's cells after the first row. Empty rows, and the header again in joined files, are passed over."""
    _, header = next(rows, (0, []))
    columns = ["" if is_blank(cell) else str(cell).strip() for cell in header]
    while columns and not columns[-1]:
        columns.pop()
    seen: set[str] = set()
    for index, column in enumerate(columns):
        if column in seen and names.find([column], names.COLUMNS):
            raise PairError(f"two columns are named {shown(column)}. Rename or delete one")
        columns[index] = column if column not in seen or not column else f"{column} ({index + 1})"
        seen.add(column)
    width = len(columns)
    too_wide = f"the row has more cells than the header's {width}. Put text that holds the delimiter in quotes"
    for number, row in rows:
        if not row or row == header or (is_blank(row[0]) and all(map(is_blank, row))):
            continue
        record = dict(zip(columns, row if len(row) >= width else [*row, *[None] * width]))  # noqa: B905 - slower
        is_too_wide = len(row) > width and not all(map(is_blank, row[width:]))
        yield f"{place} {number}", BadRecord(too_wide, record) if is_too_wide else record


def scan_workbook(file: IO[bytes], origin: Origin, options: LogOptions) -> RecordStream:
    import openpyxl

    origin.container = "xlsx"
    with zipfile.ZipFile(file) as archive:
        parts = archive.infolist()
    if not any(part.filename.startswith("xl/") for part in parts):
        raise PairError("it is a zip archive and not an xlsx workbook. Unpack it, or save the table as xlsx or CSV")
    size = sum(part.file_size for part in parts)
    if size > 4 * values.SMALL_BYTES and size > values.EXPANSION * sum(part.compress_size for part in parts):
        raise PairError(values.EXPANDS)
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    sheets = {sheet.title: peek(_sheet_rows(sheet), _HEADER_ROWS) for sheet in book.worksheets}
    headers = {title: _find_header((row for _, row in top), options) for title, (top, _) in sheets.items() if top}
    if not headers:
        return
    title = _choose_sheet({title: known for title, (_, known) in headers.items()}, options.sheet)
    if len(headers) > 1 and not options.sheet:
        origin.note(f"Of the workbook's sheets only {shown(title)} was read. Choose another with --sheet.")
    rows = _filled_down(islice(sheets[title][1], headers[title][0], None), _merged_ranges(file, book[title]))
    yield from _records(rows, f"{origin.name}, sheet {printable(title)}, row")


def _choose_sheet(known_columns: dict[str, int], wanted: str | None) -> str:
    most = max(known_columns.values())
    chosen = names.find(known_columns, (), wanted) if wanted else [t for t, n in known_columns.items() if n == most]
    if len(chosen) != 1:
        raise PairError(f"choose one of its sheets with --sheet: {listed(known_columns)}")
    return chosen[0]


def _sheet_rows(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # the size that a sheet declares is often wrong
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > 1 << 20:
            raise PairError("a sheet has more rows than a workbook can hold")
        if row.count(None) < len(row):
            # A workbook spells a carriage return as _x000D_.
            yield number, [cell.replace("_x000D_", "\r") if isinstance(cell, str) else cell for cell in row]


def _merged_ranges(file: IO[bytes], sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return the column and last row of each cell that is merged downwards, by its first row.

    openpyxl lists them only if it may hold the whole sheet in memory.
    """
    from openpyxl.utils import column_index_from_string

    ranges: dict[int, list[tuple[int, int]]] = {}
    with zipfile.ZipFile(file) as archive, archive.open(sheet._worksheet_path) as xml:
        rest = b""
        while chunk := xml.read(1 << 20):
            whole, _, rest = (rest[-200:] + chunk).rpartition(b">")
            for column, top, bottom in _MERGED.findall(whole):
                ranges.setdefault(int(top), []).append((column_index_from_string(column.decode()) - 1, int(bottom)))
    return ranges


def _filled_down(rows: Rows, merged: dict[int, list[tuple[int, int]]]) -> Rows:
    """Give each row the values of the merged cells that span it. The header's cells stay its own."""
    yield from islice(rows, 1)
    spanning: dict[int, tuple[int, Any]] = {}
    for number, row in rows:
        cells = dict(enumerate(row))
        spanning = {column: span for column, span in spanning.items() if span[0] >= number}
        for column, bottom in merged.get(number, ()):
            spanning[column] = (bottom, cells.get(column))
        cells |= {column: value for column, (_, value) in spanning.items()}
        yield number, [cells.get(column) for column in range(max(cells) + 1)] if spanning else row


def scan_parquet(file: IO[bytes], origin: Origin) -> RecordStream:
    import pyarrow.parquet as pq

    origin.container, origin.padded = "Parquet", True
    # The file's size, and not each column's: asking for a damaged column's metadata aborts the process in pyarrow.
    packed = file.seek(0, os.SEEK_END)
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    number = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        if group.total_byte_size > 4 * RECORD_CHARACTERS * max(group.num_rows, 1):
            raise PairError(f"row {number + 1}: {TOO_LONG}")
        # A value that is stored once can stand for a huge text in every row, so batches are small, and single
        # rows where the data is packed unusually tightly.
        rows = 1 if group.total_byte_size > max(values.EXPANSION * packed, values.SMALL_BYTES) else 64
        for batch in table.iter_batches(batch_size=rows, row_groups=[index], use_threads=False):
            for record in batch.to_pylist(maps_as_pydicts="lossy"):
                number += 1
                yield f"{origin.name}, row {number}", record
