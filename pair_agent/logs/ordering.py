"""The order of a dialogue's rows, from their turn numbers and their times as exports spell them."""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from dateutil import parser

from pair_agent.errors import PairError
from pair_agent.logs.names import fold
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import REPEATED_ROWS, Origin, ReadReport
from pair_agent.logs.values import AmbiguousError, missing, number, shown

Timestamp = tuple[float, float]
"""Seconds if the day comes first, and if the month does. The two differ only for a date like 01/02/2024."""

_VAGUE_TURNS = frozenset(["order", "position", "step", "sequence", "turnid"])
"""Columns with these folded names often hold something else, such as the number of a purchase."""
_LABELLED_TURN = re.compile(r"[A-Za-z#][A-Za-z_ #-]{0,20}(\d{1,15})")
_HOUR, _DAY = 3600, 86_400
_EPOCH, _NAIVE_EPOCH = datetime(1970, 1, 1, tzinfo=UTC), datetime(1970, 1, 1)
_CLOCK_ONLY = datetime(1904, 1, 1)
"""The date given to a time that has none. A leap year, so that `29 Feb` without a year can be read."""
_MIDNIGHT = (_CLOCK_ONLY - _NAIVE_EPOCH).total_seconds()
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")
_TWO_WAY = re.compile(r"(?<![\d:./-])(\d\d?)[/.-](\d\d?)(?:[/.-]\d{2,4}|(?= \d))")
_MINUTES = re.compile(r"(?<=\d):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_DOTTED_MINUTES = re.compile(r"(?:(?<= \d)|(?<= \d\d))\.([0-5]\d)(?:\.([0-5]\d))?$")
_DATED = re.compile(r"\d{1,4}([/.-])\d\d?\1\d{1,4},?[ T]\d")
_ZONED_CLOCK = re.compile(r"\d\d?:[\d:.,]+ ?(?:[+-][\d:]+|[A-Z]+)")
_CJK_DATE = str.maketrans("年月日", "-- ")
_ZONES = {"UTC": 0, "GMT": 0, "Z": 0, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "AEST": 10, "AEDT": 11}
_ZONES |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


def joined(day: Any, clock: Any) -> Any:
    """Return the cells of a date column and a time column as one. The time may turn out to hold its date already."""
    text = str(clock)
    if missing(day) or _DATED.match(text) or (len(text) > 18 and not _ZONED_CLOCK.fullmatch(text)):
        return clock
    return f"{day.date() if isinstance(day, datetime) else day} {'' if missing(clock) else clock}"


def read_turn(value: Any, decimal_mark: str | None) -> float | None:
    """Read a turn's number, which may have a label before it, as `t12` has."""
    try:
        labelled = _LABELLED_TURN.fullmatch(value) if isinstance(value, str) else None
        return number(labelled[1] if labelled else value, decimal_mark)
    except PairError as error:
        raise type(error)(f"the turn {error}. Choose a --turn-field, or pass --keep-row-order") from None


def read_timestamp(value: Any, date_orders: set[str]) -> Timestamp | None:
    """Read a time. A date that works one way only adds that way to `date_orders`."""
    if isinstance(value, str) and value[4:5] == "-":
        try:
            seconds = _seconds(datetime.fromisoformat(value))
            return seconds, seconds
        except ValueError:
            pass
    if isinstance(value, datetime | timedelta):
        seconds = _seconds(value) if isinstance(value, datetime) else value.total_seconds()
        return seconds, seconds
    if isinstance(value, date | time):
        value = value.isoformat()
    text = value.strip() if isinstance(value, str) else None
    if text is None or missing(text) or _NUMBER.fullmatch(text):
        found = number(value, "comma")
        return None if found is None else (found, found)
    # dateutil is slow, so it sees each date and hour once; the minutes and seconds are added here.
    text = text[:100] if text.isascii() else text[:100].translate(_CJK_DATE)
    clock = _MINUTES.search(text) or _DOTTED_MINUTES.search(text)
    within = 60 * int(clock[1]) + float((clock[2] or "0").replace(",", ".")) if clock else 0.0
    parsed = _parse(f"{text[: clock.start()]}:00{text[clock.end() :]}" if clock else text)
    if parsed is None:
        raise PairError(f"cannot read the time {shown(value)}. Choose a --time-field, or pass --keep-row-order")
    day_first, month_first, order = parsed
    if order:
        date_orders.add(order)
    return day_first + within, month_first + within


def _seconds(timestamp: datetime) -> float:
    return (timestamp - (_EPOCH if timestamp.tzinfo else _NAIVE_EPOCH)).total_seconds()


@lru_cache(maxsize=1 << 16)
def _parse(text: str) -> tuple[float, float, str | None] | None:
    pair = _TWO_WAY.search(text)
    order = None
    if pair and int(pair[1]) > 12:
        order = "day-first"
    elif pair and int(pair[2]) > 12:
        order = "month-first"
    zones = {name: hours * 3600 for name, hours in _ZONES.items()}
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown zone is the same on every row, so the order holds
            day_first, month_first = (
                _seconds(parser.parse(text, default=_CLOCK_ONLY, dayfirst=first, tzinfos=zones))
                for first in (pair is not None, False)
            )
    except (ValueError, ArithmeticError, TypeError):
        return None
    return day_first, month_first, order


def _in_seconds(timestamps: Sequence[Timestamp], turns: Sequence[float], date_orders: set[str]) -> list[float]:
    """Return one number for each timestamp. Where day and month could be swapped, that must not change the order."""
    day_first, month_first = map(list, zip(*timestamps, strict=True))
    if day_first != month_first and len(date_orders) != 1:
        rows = range(len(timestamps))
        orders = [sorted(zip(turns, seconds, rows, strict=True)) for seconds in (day_first, month_first)]
        if [row for *_, row in orders[0]] != [row for *_, row in orders[1]]:
            raise AmbiguousError(
                "the order of this dialogue's rows depends on whether its dates put the day or the month first. "
                "Pass --date-order day-first or --date-order month-first"
            )
    seconds = month_first if date_orders == {"month-first"} else day_first
    if min(seconds) >= _MIDNIGHT and min(seconds) + _DAY / 2 < max(seconds) < _MIDNIGHT + _DAY:
        # Times without a date that seem over half a day apart are a dialogue that ran past midnight.
        return [timestamp + _DAY * (timestamp < _MIDNIGHT + _DAY / 2) for timestamp in seconds]
    return seconds


class Row(NamedTuple):
    where: str
    source: int
    label: str
    messages: list[Any]
    """Packed. Empty for a row that only reports the outcome, and for an ignored role."""
    outcome: float | None
    group: str
    turn: float | None
    timestamp: Timestamp | str | None
    """A text says why the time could not be read, which matters only if the order rests on it."""
    call_ids: list[tuple[int, list[str]]]
    counter: float | None
    """The message's own id, if that is a number. It never orders rows, but may contradict their times."""


class RowOrderer:
    """An orderer puts each dialogue's rows in order, and objects where a column that it guessed may be wrong."""

    def __init__(self, options: LogOptions, report: ReadReport) -> None:
        self._options, self._report = options, report
        self._dialogues = self._moved = 0
        self._first_moved = self._first_scrambled = ""

    def order(self, rows: list[Row], origin: Origin) -> list[Row]:
        options = self._options
        is_vague = not options.turn_field and fold(origin.fields.get("turn", "")) in _VAGUE_TURNS
        rows = self._without_repeats(rows, is_vague)
        if len(rows) < 2 or options.keep_row_order:
            return rows
        ordered = _sorted(rows, {options.date_order} if options.date_order else origin.date_orders)
        if options.turn_field or options.time_field or rows[0].source != rows[-1].source:
            return ordered
        self._dialogues += 1
        if ordered is rows:
            return rows
        is_numbered = all(row.turn is not None for row in rows)
        purpose = "turn" if is_numbered else "time"
        column = shown(origin.fields.get(purpose))
        remedy = f"Pass --keep-row-order to follow the file, or --{purpose}-field {column} to follow that column"
        conflict = f"the rows are not in the order of {column}"
        has_great_gaps = (ordered[-1].turn or 0) - (ordered[0].turn or 0) > 10 * len(rows)
        if is_numbered and is_vague and has_great_gaps:
            raise AmbiguousError(f"{conflict}, whose values do not count turns. {remedy}")
        counters = [row.counter for row in rows if row.counter is not None]
        if not is_numbered and len(set(counters)) == len(rows) and _rising(counters):
            raise AmbiguousError(f"{conflict}, but in that of their message ids. {remedy}")
        self._moved += 1
        self._first_moved = self._first_moved or f"{rows[0].where}: {conflict}. {remedy}."
        if not self._first_scrambled and _take_turns(rows) and not _take_turns(ordered):
            self._first_scrambled = f"{rows[0].where}: {conflict}, by which one side would speak twice. {remedy}."
        return ordered

    def finish(self) -> None:
        """Say what was moved. A file that is mostly in order is believed over a column that scrambles a dialogue."""
        if self._first_scrambled and 4 * self._moved <= self._dialogues:
            raise PairError(self._first_scrambled)
        if self._moved:
            note = f"Dialogues whose rows were reordered: {self._moved:,}. The first is {self._first_moved}"
            self._report.notes.append(note)

    def _without_repeats(self, rows: list[Row], is_vague: bool) -> list[Row]:
        """Drop a row that was exported twice. People do repeat themselves, so a coarse time is no proof."""
        if len({row.messages[0][1] for row in rows}) == len(rows):
            return rows
        keys = [repr((row.messages, row.turn, row.timestamp, row.counter)) for row in rows]
        runs = [len(list(run)) for _, run in groupby(keys)]
        all_doubled = len(runs) > 1 and min(runs) > 1
        kept: list[Row] = []
        seen: set[str] = set()
        for index, (row, key) in enumerate(zip(rows, keys, strict=True)):
            has_seconds = isinstance(row.timestamp, list | tuple) and row.timestamp[0] % 60 != 0
            is_placed = has_seconds or row.counter is not None or (row.turn is not None and not is_vague)
            is_repeat = key in seen if is_placed else all_doubled and index and key == keys[index - 1]
            kept += [] if is_repeat else [row]
            seen.add(key)
        self._report.counts[REPEATED_ROWS] += len(rows) - len(kept)
        return kept


def _take_turns(rows: list[Row]) -> bool:
    return all(before.label != after.label for before, after in pairwise(rows))


def _user_opens_each_turn(rows: list[Row]) -> bool:
    """Tell whether each turn number has a user's message and then its answer, an order that must be kept."""
    turns = ([row.messages[0][0] for row in run] for _, run in groupby(rows, lambda row: row.turn))
    return all(roles[0] == "user" and roles[-1] == "agent" for roles in turns)


def _passes_noon(seconds: list[float]) -> bool:
    """Tell whether times without a date run forwards on a twelve-hour clock, as 12:59 and 1:01 do."""
    if not all(_MIDNIGHT + _HOUR <= moment < _MIDNIGHT + 13 * _HOUR for moment in seconds):
        return False
    return all((after - before) % (12 * _HOUR) < 3 * _HOUR for before, after in pairwise(seconds))


def _sorted(rows: list[Row], date_orders: set[str]) -> list[Row]:
    """Order the rows by turn, then by time, then as in the file."""
    turns = [row.turn for row in rows if row.turn is not None]
    timestamps = [row.timestamp for row in rows if row.timestamp and not isinstance(row.timestamp, str)]
    numbered, timed = len(turns) == len(rows), len(timestamps) == len(rows)
    if not numbered and not timed:
        for row in rows:
            if isinstance(row.timestamp, str):
                raise PairError(row.timestamp if row is rows[0] else f"{row.where}: {row.timestamp}")
        if not _rising(turns) or not _rising([timestamp[0] for timestamp in timestamps]):
            gap = next(row for row in rows if (row.turn if turns else row.timestamp) is None)
            raise PairError(
                f"the rows are out of order, and {gap.where} has no {'turn' if turns else 'time'} to place it by. "
                "Fill it in, or pass --keep-row-order"
            )
        return rows
    keys: list[Any] = turns if numbered else [0.0] * len(rows)
    if timed and len(set(keys)) < len(rows):
        if not numbered and _passes_noon([timestamp[0] for timestamp in timestamps]):
            return rows
        seconds = _in_seconds(timestamps, keys, date_orders)
        keys = list(zip(turns, seconds, strict=True)) if numbered else seconds
    if _rising(keys):
        return rows
    are_exchanges = numbered and not timed and _user_opens_each_turn(rows)
    if _rising(keys[::-1]) and not are_exchanges:  # newest first, which also reverses rows that share a time
        return rows[::-1]
    if numbered and not timed and len({(row.turn, row.label) for row in rows}) <= len(rows) / 2:
        raise AmbiguousError(
            "the turn numbers start over, so this id stands for several dialogues. Choose an --id-field"
        )
    return [rows[index] for index in sorted(range(len(rows)), key=keys.__getitem__)]


def _rising(keys: list[Any]) -> bool:
    return keys == sorted(keys)
