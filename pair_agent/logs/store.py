"""Recorded conversations, with their arms and outcomes, in one SQLite file."""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import orjson

from pair_agent.dialogue import Dialogue, Message
from pair_agent.errors import PairError
from pair_agent.logs.history import continued
from pair_agent.logs.messages import parse_messages, to_openai
from pair_agent.logs.values import check_dialogue

Arm = Literal["reranked", "held_out"]

FORMAT_VERSION = 1
SQLITE = b"SQLite format 3\0"
_APPLICATION = b"PAIR"
_TABLE = """CREATE TABLE conversations (
    id TEXT PRIMARY KEY, arm TEXT NOT NULL, holdout REAL NOT NULL, started REAL NOT NULL, outcome REAL,
    measures TEXT NOT NULL, messages TEXT NOT NULL
)"""
_PAGE = 64
"""Conversations read at a time. Between pages, a running server can write."""


class Recorded(NamedTuple):
    dialogue: Dialogue
    arm: Arm
    holdout: float
    """The share that was being held out when it began. Arms are comparable only where this is equal."""
    started: float
    """Unix time."""
    measures: dict[str, float]
    """Other numbers that came with the outcome, such as `satisfaction`."""


class Store:
    """Threads and processes may share one. What a call wrote is on disk when it returns.

    There is no write-ahead log, so a copy of the one file holds everything.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(mode=0o600)
        except OSError as error:
            raise PairError(f"Cannot write {self.path}: {error.strerror}") from None
        with self._writing() as database:
            if not self.path.stat().st_size:
                database.execute(f"PRAGMA application_id = {int.from_bytes(_APPLICATION)}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                database.execute(_TABLE)
            _check_format(database)

    def arm(self, name: str) -> Arm | None:
        """The arm in which a conversation began. None if it is new."""
        with _named(self.path), _connect(self.path) as database:
            row = database.execute("SELECT arm FROM conversations WHERE id = ?", (name,)).fetchone()
        return row[0] if row else None

    def add_turn(
        self, name: str, history: Sequence[Message], reply: Message, arm: Arm = "reranked", holdout: float = 0
    ) -> None:
        """Record that `reply` answered `history`, which the client may have trimmed or edited since the last turn."""
        with self._writing() as database:
            row = (name, arm, holdout, time.time())
            database.execute("INSERT OR IGNORE INTO conversations VALUES (?, ?, ?, ?, NULL, '{}', '[]')", row)
            _continue(database, name, history, [reply])

    def set_outcome(
        self,
        name: str,
        outcome: float | None,
        history: Sequence[Message] = (),
        measures: Mapping[str, float] | None = None,
    ) -> bool:
        """Set what is given, and add what `history` has after the last reply. False if the conversation is unknown."""
        change = "outcome = coalesce(?, outcome), measures = json_patch(measures, ?)"
        with self._writing() as database:
            row = (outcome, orjson.dumps(measures or {}).decode(), name)
            known = database.execute(f"UPDATE conversations SET {change} WHERE id = ?", row).rowcount
            if known and history:
                _continue(database, name, history, [])
        return bool(known)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with _named(self.path), _connect(self.path) as database:
            database.execute("BEGIN IMMEDIATE")
            yield database
            database.execute("COMMIT")


def read_recorded(path: str | Path) -> Iterator[Recorded]:
    """Every conversation of a store, oldest first. A server may be writing to it meanwhile."""
    with _named(path):
        for row in rows_of(Path(path).expanduser()):
            dialogue = Dialogue(row["id"], tuple(parse_messages(row["messages"])), row["outcome"])
            yield Recorded(dialogue, row["arm"], row["holdout"], row["started"], orjson.loads(row["measures"]))


def rows_of(path: Path) -> Iterator[sqlite3.Row]:
    """The table's rows as they are. Errors do not name the file."""
    with _connect(path) as database:
        _check_format(database)
        database.row_factory, last = sqlite3.Row, 0
        query = "SELECT rowid, * FROM conversations WHERE rowid > ? ORDER BY rowid LIMIT ?"
        while page := database.execute(query, (last, _PAGE)).fetchall():
            last = page[-1]["rowid"]
            yield from page


def is_store(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(72)
    except OSError:
        return False
    return head.startswith(SQLITE) and head[68:] == _APPLICATION


def _continue(database: sqlite3.Connection, name: str, history: Sequence[Message], replies: list[Message]) -> None:
    (stored,) = database.execute("SELECT messages FROM conversations WHERE id = ?", (name,)).fetchone()
    known = parse_messages(orjson.loads(stored))
    messages = continued(known, history)
    if len(messages) < len(known):
        if not replies:  # feedback may come with a history that lacks the last reply
            return
        if messages + replies != known:
            _set_aside_if_rated(database, name)
    text = orjson.dumps([to_openai(message) for message in messages + replies]).decode()
    check_dialogue(len(messages) + len(replies), len(text))
    database.execute("UPDATE conversations SET messages = ? WHERE id = ?", (text, name))


def _set_aside_if_rated(database: sqlite3.Connection, name: str) -> None:
    """An outcome belongs to the replies that earned it, and not to those that replace them."""
    rated = "id = ? AND (outcome NOT NULL OR measures != '{}')"
    copy = "id || '~' || lower(hex(randomblob(4))), arm, holdout, started, outcome, measures, messages"
    database.execute(f"INSERT INTO conversations SELECT {copy} FROM conversations WHERE {rated}", (name,))
    database.execute("UPDATE conversations SET outcome = NULL, measures = '{}' WHERE id = ?", (name,))


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    """Even a reader asks to write, where it may, so that it can undo what a killed writer left half done."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", 10, isolation_level=None, uri=True)) as db:
            yield db
    except sqlite3.Error as error:
        raise PairError(str(error)) from None


@contextmanager
def _named(path: str | Path) -> Iterator[None]:
    try:
        yield
    except PairError as error:
        raise PairError(f"Cannot use {path} as a store of conversations: {error}.") from None


def _check_format(database: sqlite3.Connection) -> None:
    if database.execute("PRAGMA application_id").fetchone()[0] != int.from_bytes(_APPLICATION):
        raise PairError("it is a database that pair_agent did not record. To read its logs, export the table as CSV")
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
        raise PairError(f"it has store format {version}. Upgrade pair_agent to open it")
