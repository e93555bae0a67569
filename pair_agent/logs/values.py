"""Single values as logs spell them: text, numbers, ids, and JSON inside a cell."""

import ast
import json
import math
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Iterable
from datetime import date, time
from itertools import islice
from numbers import Number
from typing import Any

from pair_agent.errors import PairError
from pair_agent.logs import limits
from pair_agent.logs.names import first
from pair_agent.logs.records import Record, UnclearError

DECODER = json.JSONDecoder(strict=False)
"""The standard parser: it keeps big integers exact, and reads the NaN and split emoji that Python itself writes."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MISSING = frozenset(["", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "unknown", r"\n"])
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_GROUPED_BY_POINTS = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+,\d+")
_STRUCTURE = re.compile(r"""\s*(\[\s*[\[\]{"'\d-]|\[\s*null|\{\s*["'}])""")
_LITERAL_CHARACTERS = 4_000_000
_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 60
_REPR.maxlevel = 2


def shown(value: Any) -> str:
    """A value as an error message quotes it: short, and with control characters spelled out."""
    try:
        return _REPR.repr(value)
    except ValueError:
        return "an integer of thousands of digits"


def listed(values: Iterable[Any], most: int = 20) -> str:
    quoted = [shown(value) for value in islice(values, most + 1)]
    return ", ".join(quoted[:most] + ["..."] * (len(quoted) > most))


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor or change its colours."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def clean(text: str) -> str:
    """Message text without what depends on how it was saved: line ends, accent forms, outer space, half an emoji."""
    if len(text) > limits.MESSAGE_CHARACTERS:
        raise PairError(f"a message has {len(text):,} characters; the limit is {limits.MESSAGE_CHARACTERS:,}")
    if not text.isascii():
        text = unicodedata.normalize("NFC", encodable(text))
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.strip()


def encodable(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def blank(value: Any) -> bool:
    """True for null, NaN and white space."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def missing(value: Any) -> bool:
    """True also for the words that stand for no value. Never applied to message text."""
    return value.strip().casefold() in _MISSING if isinstance(value, str) else blank(value)


def scalar(value: Any) -> str:
    """A value that is no list or object as text. A workbook's 7.0 is the 7 that was typed."""
    if isinstance(value, str):
        return value
    if blank(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, Number | date | time) and not (isinstance(value, int) and value.bit_length() > 10_000):
        return str(value)
    raise PairError(f"expected text or a number, found {shown(value)}")


def identifier(value: Any) -> str:
    """An id or a group as text, the same from every container. Empty if there is none."""
    if isinstance(value, dict | list):
        return to_json(value)
    text = clean(value if isinstance(value, str) else value.hex() if isinstance(value, bytes) else _id_text(value))
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def _id_text(value: Any) -> str:
    return scalar(value) if value is None or isinstance(value, Number) else str(value)


def number(value: Any, decimal_mark: str | None = None) -> float | None:
    """A finite number, or None where the value is missing."""
    if missing(value):
        return None
    try:
        result = float(_plain_number(value, decimal_mark) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        raise PairError(f"{shown(value)} is not a number") from None
    if math.isinf(result):
        raise PairError(f"{shown(value)} is not a finite number")
    return None if math.isnan(result) else result


def _plain_number(value: str, decimal_mark: str | None) -> str:
    text = value if value.isascii() else unicodedata.normalize("NFKC", value).replace("\u2212", "-")
    if "," not in text:
        return text
    text = text.strip()
    if _GROUPED_BY_POINTS.fullmatch(text):
        return text.replace(".", "").replace(",", ".")
    if not _GROUPED.fullmatch(text):
        return text.replace(",", ".")
    if "." in text or text.count(",") > 1 or decimal_mark == "point":
        return text.replace(",", "")
    if decimal_mark == "comma":
        return text.replace(",", ".")
    raise UnclearError(
        f"the comma in {shown(value)} may mark decimals or thousands. Pass --decimal-mark comma or point"
    )


def from_json(text: str) -> Any:
    """Parse JSON within the limits. Raises ValueError where the text is not JSON."""
    brackets = limits.count_brackets(text)
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise PairError(limits.TOO_DEEP) from None
    if brackets > limits.NESTING:
        limits.check_nesting(value)
    return value


def to_json(value: Any) -> str:
    """One spelling for each value, whatever the order of its keys and the spacing in the log."""
    limits.check_nesting(value)
    try:
        return encodable(json.dumps(value, ensure_ascii=False, sort_keys=True, default=str))
    except (TypeError, ValueError) as error:
        raise PairError(f"{shown(value)} cannot be written as JSON: {error}") from None


def unpacked(value: Any) -> Any:
    """The list or object in a cell, written as JSON or as pandas prints it. Anything else comes back as it is."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if not _STRUCTURE.match(value):
        return value
    try:
        return from_json(value)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value) if len(value) <= _LITERAL_CHARACTERS else value
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def lifted(record: Record, paths: Iterable[str]) -> Record:
    """The record with each nested field, such as `meta.ratings.0`, also at the top under that name."""
    for path in paths:
        value: Any = record
        for step in path.split("."):
            value = unpacked(value)
            if isinstance(value, dict) and (key := first(value, (), step)) is not None:
                value = value[key]
            elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
                value = value[int(step)]
            else:
                break
        else:
            record = {**record, path: value}
    return record
