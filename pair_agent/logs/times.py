"""Times as exports spell them, and the order in which they put a dialogue's rows."""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import Any

from dateutil import parser

from pair_agent.errors import PairError
from pair_agent.logs.records import UnclearError
from pair_agent.logs.values import missing, number, shown

Moment = tuple[float, float]
"""Seconds if the day comes first, and if the month does. The two differ only for a date like 01/02/2024."""

_DAY = 86_400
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
    """The cells of a date column and a time column as one. The time may turn out to hold its date already."""
    text = str(clock)
    if missing(day) or _DATED.match(text) or (len(text) > 18 and not _ZONED_CLOCK.fullmatch(text)):
        return clock
    return f"{day.date() if isinstance(day, datetime) else day} {'' if missing(clock) else clock}"


def read_moment(value: Any, date_orders: set[str]) -> Moment | None:
    """Read a time. A date that works one way only adds that way to `date_orders`."""
    if isinstance(value, str) and value[4:5] == "-":
        try:
            seconds = _seconds(datetime.fromisoformat(value))
        except ValueError:
            pass
        else:
            return seconds, seconds
    if isinstance(value, datetime | timedelta):
        return (_seconds(value) if isinstance(value, datetime) else value.total_seconds(),) * 2
    text = value.isoformat() if isinstance(value, date | time) else value.strip() if isinstance(value, str) else None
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


def _seconds(moment: datetime) -> float:
    return (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)).total_seconds()


@lru_cache(maxsize=1 << 16)
def _parse(text: str) -> tuple[float, float, str | None] | None:
    pair = _TWO_WAY.search(text)
    order = None if not pair else "day-first" if int(pair[1]) > 12 else "month-first" if int(pair[2]) > 12 else None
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


def in_seconds(moments: Sequence[Moment], turns: Sequence[float], date_orders: set[str]) -> list[float]:
    """One number for each moment. Where day and month could be swapped, that must not change the order."""
    day_first, month_first = map(list, zip(*moments, strict=True))
    if day_first != month_first and len(date_orders) != 1:
        rows = range(len(moments))
        orders = [sorted(zip(turns, seconds, rows, strict=True)) for seconds in (day_first, month_first)]
        if [row for *_, row in orders[0]] != [row for *_, row in orders[1]]:
            raise UnclearError(
                "the order of this dialogue's rows depends on whether its dates put the day or the month first. "
                "Pass --date-order day-first or --date-order month-first"
            )
    seconds = month_first if date_orders == {"month-first"} else day_first
    if min(seconds) >= _MIDNIGHT and min(seconds) + _DAY / 2 < max(seconds) < _MIDNIGHT + _DAY:
        # Times without a date that seem over half a day apart are a dialogue that ran past midnight.
        return [moment + _DAY * (moment < _MIDNIGHT + _DAY / 2) for moment in seconds]
    return seconds
