"""Single values as logs spell them (text, numbers, ids, JSON in a cell), and the limits on their size."""

import ast
import json
import math
import operator
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, time
from itertools import islice
from numbers import Number
from typing import Any, TypeVar

from pair_agent.dialogue import Record
from pair_agent.errors import PairError

# Each limit is far above real use, and keeps memory bounded.
MESSAGE_CHARACTERS = 16_000_000
DIALOGUE_MESSAGES = 20_000
RECORD_CHARACTERS = 64_000_000
"""For one line, row or JSON value, and for all the text of one dialogue."""
RECORD_BRACKETS = 2_000_000
"""Lists and objects in one record: each costs some twenty times its two characters in memory."""
NESTING = 200

EXPANSION = 200
"""How many times its own size a compressed file may grow, once it is large."""
LARGE_BYTES = 128_000_000
LARGE_PIECES = 200_000
"""Lines or closing brackets, which take far longer to read than their bytes. They count from `SMALL_BYTES` on."""
SMALL_BYTES = 4_000_000

TOO_DEEP = f"it is nested more than {NESTING} levels deep, which is the limit"
TOO_LONG = f"it is longer than the limit of {RECORD_CHARACTERS:,} characters for one record or dialogue"
EXPANDS = f"it expands to over {EXPANSION} times its size, which is the limit. If it is genuine, unpack it first"


def check_dialogue(messages: int, characters: int = 0) -> None:
    if messages > DIALOGUE_MESSAGES:
        raise PairError(f"the dialogue has more messages than the limit of {DIALOGUE_MESSAGES:,}")
    if characters > RECORD_CHARACTERS:
        raise PairError(TOO_LONG)


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        # By identity, so that a Python structure that contains itself cannot multiply from level to level.
        holders = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not holders:
            return
        level = [item for held in holders.values() for item in (held.values() if isinstance(held, dict) else held)]
    raise PairError(TOO_DEEP)


def count_brackets(text: str) -> int:
    """Return an upper bound on the lists and objects in JSON text, taken before any is built."""
    brackets = text.count("{") + text.count("[")
    if brackets > RECORD_BRACKETS:
        raise PairError(f"it holds more than the limit of {RECORD_BRACKETS:,} lists and objects")
    return brackets


class AmbiguousError(PairError):
    """A source can be read in more than one way. A flag settles it; skipping records would only hide it."""


Item = TypeVar("Item")
Key = TypeVar("Key")

COMPARISONS: dict[str, Callable[..., bool]] = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}

DECODER = json.JSONDecoder(strict=False)
"""The standard parser: it keeps big integers exact, and reads the NaN and split emoji that Python itself writes."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_UNDECODED = re.compile("[\udc80-\udcff]")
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
    """Return a value as an error message quotes it: short, and with control characters spelled out."""
    try:
        return _REPR.repr(value)
    except ValueError:
        return "an integer of thousands of digits"


def listed(values: Iterable[Any], most: int = 20) -> str:
    quoted = [shown(value) for value in islice(values, most + 1)]
    return ", ".join(quoted[:most] + ["..."] * (len(quoted) > most))


def printable(text: str) -> str:
    """Return text that cannot move a terminal's cursor or change its colours."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def clean(text: str) -> str:
    """Remove what depends on how a text was saved: line ends, accent forms, outer space and half an emoji."""
    if len(text) > MESSAGE_CHARACTERS:
        raise PairError(f"a message has {len(text):,} characters; the limit is {MESSAGE_CHARACTERS:,}")
    if not text.isascii():
        text = unicodedata.normalize("NFC", encodable(text))
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.strip()


def encodable(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def is_blank(value: Any) -> bool:
    """Return True for null, NaN and white space."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def missing(value: Any) -> bool:
    """Return True also for the words that stand for no value. Never applied to message text."""
    return value.strip().casefold() in _MISSING if isinstance(value, str) else is_blank(value)


def scalar(value: Any) -> str:
    """Return a value that is no list or object as text. A workbook's 7.0 is the 7 that was typed."""
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, Number | date | time) and not (isinstance(value, int) and value.bit_length() > 10_000):
        return str(value)
    raise PairError(f"expected text or a number, found {shown(value)}")


def identifier(value: Any) -> str:
    """Return an id or a group as text, the same from every container. Empty if there is none."""
    if isinstance(value, dict | list):
        return to_json(value)
    if isinstance(value, bytes):
        value = value.hex()
    text = clean(scalar(value) if value is None or isinstance(value, Number) else str(value))
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def number(value: Any, decimal_mark: str | None = None) -> float | None:
    """Return a finite number, or None where the value is missing."""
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
    raise AmbiguousError(
        f"the comma in {shown(value)} may mark decimals or thousands. Pass --decimal-mark comma or point"
    )


def from_json(text: str) -> Any:
    """Parse JSON within the limits. Raises ValueError where the text is not JSON."""
    brackets = count_brackets(text)
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise PairError(TOO_DEEP) from None
    if brackets > NESTING:
        check_nesting(value)
    return value


def to_json(value: Any) -> str:
    """Return one spelling for each value, whatever the order of its keys and the spacing in the log."""
    check_nesting(value)
    try:
        return encodable(json.dumps(value, ensure_ascii=False, sort_keys=True, default=str))
    except (TypeError, ValueError) as error:
        raise PairError(f"{shown(value)} cannot be written as JSON: {error}") from None


def parse_cell(value: Any) -> Any:
    """Return the list or object in a cell, written as JSON or as pandas prints it. Anything else stays as it is."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if not _STRUCTURE.match(value):
        return value
    with suppress(ValueError):
        return from_json(value)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value) if len(value) <= _LITERAL_CHARACTERS else value
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def as_dict(value: Any) -> Record:
    """Return a JSON object as it is, and an empty one for any other value."""
    return value if isinstance(value, dict) else {}


def dicts_in(value: Any) -> list[Record]:
    """Return the objects in a list, and nothing if it is no list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list | tuple) else []


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the items by their keys, both in the order in which they came."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def check_decoded(text: str) -> None:
    """Refuse text that holds the mark of a byte that could not be decoded."""
    if not text.isascii() and (mark := _UNDECODED.search(text)):
        raise PairError(
            f"the byte {ord(mark[0]) & 0xFF:#04x} is not text in the file's encoding, by default UTF-8. "
            "If the whole file has another, name it with --file-encoding, such as cp1252. If not, mend this line"
        )
