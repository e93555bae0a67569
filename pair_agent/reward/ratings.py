"""Ratings of single turns, from the sheets of `pair review`, and how training learns from them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.containers import read_records
from pair_agent.logs.records import Record
from pair_agent.logs.values import listed, number, scalar, shown
from pair_agent.progress import say
from pair_agent.reward.advantages import Advantages
from pair_agent.reward.data import Turns
from pair_agent.reward.seen import turn_keys

WORST, BEST = 1, 5
_ID = re.compile(r"t1-([0-9a-f]{16})")
_DEVIATIONS_A_POINT = 0.75
_HEAVIEST = 8
"""Ratings weigh as much in all as outcomes do, unless each would then outweigh this many unrated turns."""


class Rating(NamedTuple):
    value: float
    at_random: bool
    """This is true if the turn was drawn at random, and not chosen."""


def row_id(key: int) -> str:
    """Return the id that ties a sheet's row to its turn, in any export of the logs. `t1` is the sheet's format."""
    return f"t1-{key:016x}"


def read_ratings(paths: Iterable[Path]) -> dict[int, Rating]:
    """Return the ratings by turn key. A turn that was rated several times gets their mean."""
    found: dict[int, list[Rating]] = defaultdict(list)
    for path in paths:
        rated = False
        for where, row in read_records(path.expanduser()):
            try:
                parsed = _parse_row(row)
            except PairError as error:
                raise PairError(f"{where}: {error}.") from None
            if parsed:
                key, rating = parsed
                found[key].append(rating)
                rated = True
        if not rated:
            raise PairError(f"{path} has no ratings. Fill its `rating` column with {WORST} (bad) to {BEST} (good).")
    return {key: Rating(fmean(r.value for r in rows), any(r.at_random for r in rows)) for key, rows in found.items()}


def _parse_row(row: Record) -> tuple[int, Rating] | None:
    """Return the row's turn key and rating, or None if it was not rated."""
    cell = _cell(row, "rating")
    value = number(cell)
    if value is None:
        return None
    if not WORST <= value <= BEST:
        raise PairError(f"the rating {shown(cell)} is not from {WORST} to {BEST}")
    name = _cell(row, "id")
    match = _ID.fullmatch(scalar(name).strip().lower())
    if not match:
        raise PairError(f"the id {shown(name)} is not one that this version of `pair review` writes")
    picked = scalar(row.get(names.first(row, ["picked"]) or ""))
    return int(match[1], 16), Rating(value, names.fold(picked) == "random")


def _cell(row: Record, name: str) -> Any:
    if (key := names.first(row, [name])) is None:
        raise PairError(f"there is no `{name}` column among {listed(row)}")
    return row[key]


def with_ratings(turns: Turns, advantages: Advantages, paths: Sequence[Path]) -> Advantages:
    """Put each rated turn's rating in the place of the advantage that its dialogue's outcome suggested."""
    if not paths:
        return advantages
    ratings = read_ratings(paths)
    keys = [key for dialogue in turns.logs for _, key in turn_keys(dialogue)]
    values = np.array([ratings[key].value if key in ratings else np.nan for key in keys])
    rated, splits = np.isfinite(values), turns.logs.splits[turns.dialogue_of]
    if not rated.any():
        raise PairError("None of the rated turns is in these logs. Train on the logs that the sheet was made from.")
    counts = {split: int((rated & (splits == split)).sum()) for split in ("train", "validation", "test")}
    absent = len(ratings.keys() - keys)
    say(
        f"Rated turns: {counts['train']:,} to learn from, {counts['validation']:,} to validate on, {counts['test']:,} "
        f"kept for evaluation" + (f", and {absent:,} that are not in these logs." if absent else ".")
    )
    if not counts["train"]:
        return advantages
    values = (values - (WORST + BEST) / 2) * _DEVIATIONS_A_POINT
    weight = np.clip((np.isfinite(advantages.targets) & ~rated).sum() / rated.sum(), 1, _HEAVIEST)
    return replace(
        advantages,
        targets=np.where(rated, values, advantages.targets),
        return_residuals=np.where(rated, values, advantages.return_residuals),
        scale=advantages.scale or 1 / _DEVIATIONS_A_POINT,
        weights=np.where(rated, weight, 1.0),
    )
