"""Review sheets, as a workbook or as CSV. `reward/ratings.py` reads them back."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pair_agent.dialogue import Message, render_message
from pair_agent.errors import PairError
from pair_agent.files import atomic
from pair_agent.logs.values import printable
from pair_agent.reward.ratings import BEST, WORST

_MESSAGE_CHARACTERS, _CELL_CHARACTERS = 3000, 15_000
"""A cell holds 32,767 UTF-16 units, and an emoji takes two."""
_WIDTHS = (12, 18, 90, 50, 8, 10)
_FORMULA_AFTER_A_BREAK = re.compile(r'(?<=[;\t\n])(?=[ "]*[=+@-])')
_NOT_IN_XML = re.compile("[\ufffe\uffff]")


class Row(NamedTuple):
    """No cell begins with text from the logs, so none can be taken for a formula, a number or a date.

    Scores and outcomes are left out, as they would sway the rater.
    """

    id: str
    dialogue: str
    prefix: str
    action: str
    rating: float | None
    picked: str


def cell(messages: Sequence[Message]) -> str:
    """A message a line. A long one keeps both its ends, and a long prefix its newest messages."""
    lines, room = [], _CELL_CHARACTERS
    for message in reversed(messages):
        line, half = plain(render_message(message)), _MESSAGE_CHARACTERS // 2
        lines.append(f"{line[:half]} […] {line[-half:]}" if len(line) > _MESSAGE_CHARACTERS else line)
        if (room := room - len(lines[-1]) - 1) < 0:
            lines[-1] = "[…]"
            break
    return "\n".join(reversed(lines))


def plain(text: str) -> str:
    return _NOT_IN_XML.sub("\ufffd", printable(text))


def check_name(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".xlsx", ".csv") or path.is_dir():
        raise PairError(f"A sheet is a file named .xlsx or .csv, and {path} is not.")
    if path.expanduser().exists() and not overwrite:
        raise PairError(f"{path} exists, and may hold ratings. Choose another name, or pass --overwrite.")


def write_sheet(rows: Sequence[Row], path: Path) -> None:
    with atomic(path) as draft:
        (_write_csv if path.suffix.lower() == ".csv" else _write_workbook)(rows, draft)


def _write_csv(rows: Sequence[Row], path: Path) -> None:
    """A spreadsheet that expects semicolons splits these lines at other places, so formulas are disarmed there too."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        cells = (
            [_FORMULA_AFTER_A_BREAK.sub("'", each) if isinstance(each, str) else each for each in row] for row in rows
        )
        csv.writer(file).writerows([Row._fields, *cells])


def _write_workbook(rows: Sequence[Row], path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.styles import Alignment, Font
    from openpyxl.worksheet.datavalidation import DataValidation

    book = Workbook()
    sheet = book.worksheets[0]
    sheet.title, sheet.freeze_panes = "Review", "A2"
    for row in (Row._fields, *rows):
        sheet.append(row)
    wrapped = Alignment(wrap_text=True, vertical="bottom")  # so that a reply is beside the end of its prefix
    for (header, *cells), width in zip(sheet.columns, _WIDTHS, strict=True):
        header.font, sheet.column_dimensions[header.column_letter].width = Font(bold=True), width
        for each in cells:
            each.alignment = wrapped
    scale = f"How good is this reply here? {WORST} is harmful, 3 changes nothing, {BEST} is the best one could say."
    check = DataValidation(
        "whole", WORST, BEST, allow_blank=True, showErrorMessage=True, showInputMessage=True, prompt=scale, error=scale
    )
    check.add(f"E2:E{len(rows) + 1}")
    sheet.add_data_validation(check)
    book.save(path)
