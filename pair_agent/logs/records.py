"""Records as the readers of files yield them, and the report of what a reading saw and left out."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from pair_agent.dialogue import Record
from pair_agent.errors import DiskFullError, PairError
from pair_agent.files import all_records, atomic, check_replaceable
from pair_agent.logs.options import LogOptions
from pair_agent.logs.values import AmbiguousError, Item, printable

_MOST_BAD_RECORDS = 100_000
REPEATED_ROWS = "Rows that repeat another, and were read once"


class BadRecord(NamedTuple):
    """This stands for a record that could not be read."""

    reason: str
    part: Record | None = None
    """The cells of a broken row, which may still say to which dialogue it belongs."""


RecordStream = Iterator[tuple[str, Any]]
"""Each record, or a `BadRecord`, with where it is: "chats.jsonl, line 12"."""


@dataclass
class Origin:
    """An origin is one file or dataset, and what reading it has shown so far."""

    name: str
    container: str = "Python objects"
    decimal_mark: str | None = None
    padded: bool = False
    """Arrow gives every object of a column the keys of all the others, with nulls."""
    only_text: bool = False
    """Every cell is a string, as in CSV."""
    number: int = 0
    """Its place among the sources of one reading."""
    forms: set[str] = field(default_factory=set)
    fields: dict[str, str] = field(default_factory=dict)
    """For each purpose, such as "outcome", the field that served it."""
    roles: dict[str, str] = field(default_factory=dict)
    columns: dict[str, None] = field(default_factory=dict)
    """The names of the first fields seen, in order."""
    date_orders: set[str] = field(default_factory=set)
    """The orders of day and month that some date in the source requires."""
    notes: dict[str, None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """How often each thing happened that the user should hear of, by its description."""

    @cached_property
    def stem(self) -> str:
        """An outcome file knows a dialogue that is a file of its own by this name."""
        return Path(self.name.removesuffix(".gz")).stem

    def note(self, text: str) -> None:
        self.notes[text] = None


def peek(items: Iterator[Item], count: int = 1) -> tuple[list[Item], Iterator[Item]]:
    """Return the first `count` items, and an iterator that still yields all of them."""
    first = list(islice(items, count))
    return first, chain(first, items)


class SkippedRecord(NamedTuple):
    where: str
    reason: str
    bad: bool
    """False for a sound record that has nothing to learn from, which never stops a run."""


def is_damage(reason: str) -> bool:
    """Tell whether skipping is the remedy. Where a flag would read the record, skipping loses a whole kind of them."""
    return re.search(r" --[a-z]+-?[a-z]", reason) is None


def _lists_skipped(path: Path) -> bool:
    return all_records(path, lambda record: record.keys() == {"where", "reason"})


class ReadReport:
    """The report of one reading decides whether a bad record stops it, and collects what to tell the user."""

    def __init__(self, options: LogOptions, keep_going: bool = False) -> None:
        self._options = options
        self._keep_going = keep_going or options.skip_bad
        self.origins: list[Origin] = []
        self.left_out: list[SkippedRecord] = []
        self.notes: list[str] = []
        self.counts: Counter[str] = Counter()
        """These are as in `Origin`, for what happens across sources."""
        self.records = 0
        self.bad = 0

    def reject(self, where: str, error: PairError) -> None:
        """Stop at a bad record, or list it."""
        if isinstance(error, DiskFullError):
            raise error
        if isinstance(error, AmbiguousError):
            raise PairError(f"{where}: {error}.") from None
        if not self._keep_going:
            advice = " To leave bad records out, pass --skip-bad." if is_damage(str(error)) else ""
            raise PairError(f"{where}: {error}.{advice}") from None
        self.left_out.append(SkippedRecord(where, str(error), bad=True))
        self.bad += 1
        if self.bad > _MOST_BAD_RECORDS and self.bad > 0.9 * self.records:
            raise PairError(f"Gave up after {_MOST_BAD_RECORDS:,} bad records. The last: {where}: {error}.") from None

    def ignore(self, where: str, reason: str) -> None:
        self.left_out.append(SkippedRecord(where, reason, bad=False))

    def finish(self) -> list[str]:
        """Write the list of skipped records, if asked to skip, and return what a command should tell its user."""
        notes = [*dict.fromkeys(note for origin in self.origins for note in origin.notes), *self.notes]
        counts = sum((origin.counts for origin in self.origins), self.counts)
        notes += [f"{what}: {count:,}." for what, count in counts.items() if count]
        harmless = Counter(entry.reason for entry in self.left_out if not entry.bad)
        notes += [f"Left out {count:,} where {why}; `pair inspect` lists them." for why, count in harmless.items()]
        if self.bad and self._options.skip_bad:
            check_replaceable(self._options.skipped_file, "a list of skipped records", _lists_skipped, overwrite=None)
            with atomic(self._options.skipped_file) as draft, draft.open("wb") as file:
                for where, reason, _ in self.left_out:
                    file.write(orjson.dumps({"where": where, "reason": printable(reason)}) + b"\n")
            path = printable(str(self._options.skipped_file))
            notes.append(f"Skipped {self.bad:,} bad record{'s' * (self.bad != 1)}, listed in {path}.")
        return notes
