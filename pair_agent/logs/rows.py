"""Tables with one row for each message, gathered into dialogues. Rows may come in any order and from several files."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from pair_agent.dialogue import Dialogue, link_results
from pair_agent.errors import PairError
from pair_agent.logs import limits
from pair_agent.logs.audit import Audit
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import UnclearError
from pair_agent.logs.spool import Spool, unpack
from pair_agent.logs.times import Moment, in_seconds
from pair_agent.logs.values import listed, shown

_BUCKETS = 256
_HELD_BYTES = 4_000_000


class Row(NamedTuple):
    where: str
    source: int
    label: str
    messages: list[Any]
    """Packed. Empty for a row that only reports the outcome, and for an ignored role."""
    outcome: float | None
    group: str
    turn: float | None
    moment: Moment | str | None
    """A text says why the time could not be read, which matters only if the order rests on it."""
    call_ids: list[tuple[int, list[str]]]


@dataclass(slots=True)
class _Tally:
    number: int
    position: int
    messages: int = 0
    size: int = 0
    spoiled: bool = False


class RowGatherer:
    """Rows go to disk in buckets by dialogue, and come back one bucket at a time."""

    def __init__(self, options: LogOptions, audit: Audit) -> None:
        self._options, self._audit = options, audit
        self._tallies: dict[str | int, _Tally] = {}
        self._spool = Spool()
        self._held: dict[int, list[bytes]] = defaultdict(list)
        self._held_bytes = 0
        self._blocks: dict[int, list[int]] = defaultdict(list)

    def add(self, key: str | int, position: int, row: tuple[Any, ...]) -> None:
        """Keep the fields of a `Row`. The key is the dialogue's id, or a number where it has none."""
        tally = self._tallies.get(key) or self._open(key, position)
        if tally.spoiled:
            return
        data = orjson.dumps((tally.number, *row), default=tuple)  # at once, so that no objects pile up in memory
        tally.messages += len(row[3]) or 1
        tally.size += len(data)
        limits.check_dialogue(tally.messages, tally.size >> 3)  # no character takes more than eight bytes
        self._held[tally.number % _BUCKETS].append(data)
        self._held_bytes += len(data)
        if self._held_bytes > _HELD_BYTES:
            self._flush()

    def spoil(self, key: str | int, position: int) -> None:
        """Drop the whole dialogue of a bad row: with a message missing, its prefixes would be false."""
        (self._tallies.get(key) or self._open(key, position)).spoiled = True

    def _open(self, key: str | int, position: int) -> _Tally:
        tally = self._tallies[key] = _Tally(len(self._tallies), position)
        return tally

    def _flush(self) -> None:
        for bucket, rows in self._held.items():
            self._blocks[bucket].append(self._spool.append(orjson.Fragment(b"[%b]" % b",".join(rows))))
        self._held.clear()
        self._held_bytes = 0

    def finish(self, readers: list[MessageReader], keep: Callable[[Dialogue, str, int, int], None]) -> None:
        """Call `keep(dialogue, where, position, source)` for each sound dialogue."""
        self._flush()
        tallies = list(self._tallies.items())
        if len(tallies) > 1 and all(tally.messages == 1 and not tally.spoiled for _, tally in tallies):
            raise PairError(
                f"Every row has an id of its own ({listed(self._tallies, 3)}), so no dialogue has two messages. "
                "Name the column that identifies the dialogue with --id-field, or pass --file-is-dialogue."
            )
        joined = 0
        for number, rows in self._by_dialogue():
            key, tally = tallies[number]
            if tally.spoiled:
                continue
            for part in _parts(rows):
                joined += part[0].source != part[-1].source
                name = key if isinstance(key, str) else ""
                where = part[0].where + (f" (dialogue {shown(name)})" if name else "")
                try:
                    keep(self._dialogue(name, part, readers), where, tally.position, part[0].source)
                except PairError as error:
                    self._audit.reject(where, error)
        if joined:
            self._audit.notes.append(f"Dialogues whose rows are in several files and were joined by id: {joined:,}.")

    def _by_dialogue(self) -> Iterator[tuple[int, list[Row]]]:
        for _, blocks in sorted(self._blocks.items()):
            dialogues: dict[int, list[Row]] = defaultdict(list)
            for block in blocks:
                for row in self._spool[block]:
                    dialogues[row.pop(0)].append(tuple.__new__(Row, row))
            yield from dialogues.items()

    def _dialogue(self, name: str, rows: list[Row], readers: list[MessageReader]) -> Dialogue:
        reader = readers[rows[0].source]
        reader.roles.check_cast({row.label for row in rows})
        outcomes = {row.outcome: row.where for row in reversed(rows) if row.outcome is not None}
        if len(outcomes) > 1:
            (one, here), (other, there) = list(outcomes.items())[:2]
            raise PairError(
                f"conflicting outcomes: {other:g} ({there}) and {one:g} ({here}). If the column holds a reward for "
                "each turn, name it with --turn-reward-field; choose another outcome with --outcome-field"
            )
        groups = sorted({row.group for row in rows if row.group})
        if len(groups) > 1:
            raise PairError(f"the dialogue is in several groups: {listed(groups, 3)}. Choose another --group-field")
        rows = [row for row in rows if row.messages]
        if len(rows) > 1 and not self._options.keep_row_order:
            flag = self._options.date_order
            rows = _ordered(rows, {flag} if flag else reader.origin.date_orders)
        packed: list[Any] = []
        call_ids = {}
        for row in rows:
            for index, ids in row.call_ids:
                call_ids[len(packed) + index] = ids
            packed += row.messages
        messages = list(unpack(packed))
        if call_ids:
            link_results(messages, call_ids)
        limits.check_dialogue(len(messages), sum([len(message.content) for message in messages]))
        return Dialogue(name, tuple(messages), next(iter(outcomes), None), groups[0] if groups else None)


def _parts(rows: list[Row]) -> list[list[Row]]:
    """An id in several files is one dialogue if turns or times order its rows; else each file has its own."""
    if rows[0].source == rows[-1].source:
        return [rows]
    by_source: dict[int, list[Row]] = defaultdict(list)
    first_seen: dict[str, int] = {}
    turn_sources: dict[float, set[int]] = defaultdict(set)
    merged = []
    for row in rows:
        by_source[row.source].append(row)
        if first_seen.setdefault(repr(row[3:]), row.source) == row.source:  # exports overlap
            merged.append(row)
            if row.turn is not None:
                turn_sources[row.turn].add(row.source)
    ordered = all(row.turn is not None or row.moment is not None for row in rows if row.messages)
    clash = any(len(sources) > 1 for sources in turn_sources.values())
    return [merged] if ordered and not clash else list(by_source.values())


def _ordered(rows: list[Row], date_orders: set[str]) -> list[Row]:
    """By turn, then by time, then as in the file."""
    turns = [row.turn for row in rows if row.turn is not None]
    moments = [row.moment for row in rows if row.moment and not isinstance(row.moment, str)]
    numbered, timed = len(turns) == len(rows), len(moments) == len(rows)
    if not numbered and not timed:
        for row in rows:
            if isinstance(row.moment, str):
                raise PairError(row.moment if row is rows[0] else f"{row.where}: {row.moment}")
        if not _rising(turns) or not _rising([moment[0] for moment in moments]):
            gap = next(row for row in rows if (row.turn if turns else row.moment) is None)
            raise PairError(
                f"the rows are out of order, and {gap.where} has no {'turn' if turns else 'time'} to place it by. "
                "Fill it in, or pass --keep-row-order"
            )
        return rows
    keys: list[Any] = turns if numbered else [0.0] * len(rows)
    if timed and len(set(keys)) < len(rows):
        seconds = in_seconds(moments, keys, date_orders)
        keys = list(zip(turns, seconds, strict=True)) if numbered else seconds
    if _rising(keys):
        return rows
    if _rising(keys[::-1]):  # newest first, which also reverses rows that share a time
        return rows[::-1]
    if numbered and not timed and len({(row.turn, row.label) for row in rows}) <= len(rows) / 2:
        raise UnclearError("the turn numbers start over, so this id stands for several dialogues. Choose an --id-field")
    return [rows[index] for index in sorted(range(len(rows)), key=keys.__getitem__)]


def _rising(keys: list[Any]) -> bool:
    return keys == sorted(keys)
