"""What passes between the readers of files and the readers of dialogues."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from pair_agent.errors import PairError

Record = dict[str, Any]
Item = TypeVar("Item")


class UnclearError(PairError):
    """A source can be read in more than one way. A flag settles it; skipping records would only hide it."""


class Bad(NamedTuple):
    """Stands for a record that could not be read."""

    reason: str
    part: Record | None = None
    """The cells of a broken row, which may still say to which dialogue it belongs."""


Scan = Iterator[tuple[str, Any]]
"""Each record, or a `Bad`, with where it is: "chats.jsonl, line 12"."""


@dataclass
class Origin:
    """One file or dataset, and what reading it has shown so far."""

    name: str
    container: str = "Python objects"
    decimal_mark: str | None = None
    padded: bool = False
    """Arrow gives every object of a column the keys of all the others, with nulls."""
    only_text: bool = False
    """Every cell is a string, as in CSV."""
    forms: set[str] = field(default_factory=set)
    fields: dict[str, str] = field(default_factory=dict)
    """For each purpose, such as "outcome", the field that served it."""
    roles: dict[str, str] = field(default_factory=dict)
    columns: dict[str, None] = field(default_factory=dict)
    """The names of the first fields seen, in order."""
    date_orders: set[str] = field(default_factory=set)
    """The orders of day and month that some date in the source requires."""
    notes: dict[str, None] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.notes[text] = None


def peek(items: Iterator[Item], count: int = 1) -> tuple[list[Item], Iterator[Item]]:
    """The first `count` items, and an iterator that still yields all of them."""
    first = list(islice(items, count))
    return first, chain(first, items)
