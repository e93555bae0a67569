"""JSON Lines, JSON arrays and indented JSON values, read one record at a time."""

import json
import re
from typing import Any, TextIO

from pair_agent.errors import PairError
from pair_agent.logs import limits
from pair_agent.logs.records import Bad, Origin, Scan
from pair_agent.logs.streams import check_decoded
from pair_agent.logs.values import DECODER, from_json, shown

_CHUNK = 1 << 20
_NEXT = re.compile(r"[^\s,\ufeff]")


def scan_json(head: str, text: TextIO, origin: Origin, named_as_lines: bool) -> Scan:
    if _one_value_a_line(head, named_as_lines):
        origin.container = "JSON Lines"
        return _scan_lines(text, origin.name)
    origin.container = "JSON"
    return _scan_values(_Cursor(text), origin.name)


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


def _scan_lines(text: TextIO, name: str) -> Scan:
    number = 0
    while line := text.readline(limits.RECORD_CHARACTERS + 1):
        number += 1
        where = f"{name}, line {number}"
        if len(line) > limits.RECORD_CHARACTERS:
            yield where, Bad(limits.TOO_LONG)
            while line and not line.endswith(("\n", "\r")):
                line = text.readline(_CHUNK)
        elif line := line.strip().removeprefix("\ufeff"):  # files joined with `cat` keep their byte-order marks
            try:
                check_decoded(line)
                record = _as_record(from_json(line))
            except (ValueError, PairError) as error:
                record = Bad(_cause(error))
            yield where, record


def _scan_values(cursor: "_Cursor", name: str) -> Scan:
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


class _Cursor:
    """A window on a stream of JSON that holds little more than the value being read."""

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
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self.at)
                break
            except RecursionError:
                raise PairError(limits.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not cut_short or not self._refill():
                    raise
        start, self.at = self.at, end
        try:
            check_decoded(self._buffer, start, end)
            if limits.count_brackets(self._buffer, start, end) > limits.NESTING:
                limits.check_nesting(value)
        except PairError as error:
            return Bad(str(error))
        return _as_record(value)

    def _refill(self) -> bool:
        held = len(self._buffer) - self.at
        if held > limits.RECORD_CHARACTERS:
            raise PairError(limits.TOO_LONG)
        if not (more := self._text.read(min(max(_CHUNK, held), limits.RECORD_CHARACTERS + 1 - held))):
            return False
        self.line()
        self._buffer, self.at, self._counted = self._buffer[self.at :] + more, 0, 0
        limits.count_brackets(self._buffer)
        return True


def _as_record(value: Any) -> Any:
    if isinstance(value, list):
        return {"messages": value}
    return value if isinstance(value, dict) else Bad(f"expected a JSON object, found {shown(value)}")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')} near {shown(near)}"
    return str(error) if isinstance(error, PairError) else "not valid JSON: a number has thousands of digits"
