"""The messages in one record: a whole dialogue, an exchange, or a table's row."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from pair_agent.dialogue import Message, Role
from pair_agent.errors import PairError
from pair_agent.logs import limits, names
from pair_agent.logs.content import plain
from pair_agent.logs.layout import Layout, first_filled
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.options import LogOptions
from pair_agent.logs.outcomes import Outcomes
from pair_agent.logs.records import Origin, Record, UnclearError
from pair_agent.logs.rows import RowGatherer
from pair_agent.logs.spool import pack
from pair_agent.logs.times import Moment, joined, read_moment
from pair_agent.logs.values import blank, identifier, listed, number, shown, unpacked

_REMEMBERED = 4096
_LABELLED_TURN = re.compile(r"[A-Za-z#][A-Za-z_ #-]{0,20}(\d{1,15})")
_ORDER_LIKE = re.compile(r"time|date|turn|seq|index", re.IGNORECASE)


def read_dialogue(record: Record, layout: Layout, reader: MessageReader) -> list[Message]:
    if layout.form == "exchange":
        messages = _exchange(record, layout, reader)
    else:
        messages = reader.dialogue(first_filled(record, layout.body))
    if not messages:
        raise PairError("the dialogue has no messages")
    if layout.system and isinstance(system := record[layout.system], str | list) and messages[0].role != "system":
        messages = _side("system", system, reader) + messages
    return _with_labels(_with_rewards(messages, record, layout, reader.origin), record, reader)


def _exchange(record: Record, layout: Layout, reader: MessageReader) -> list[Message]:
    messages = _side("user", record[layout.body[0]], reader) + _side("agent", record[layout.body[1]], reader)
    limits.check_dialogue(len(messages))
    return messages


def _side(role: Any, value: Any, reader: MessageReader) -> list[Message]:
    """One side of an exchange: a text, messages, or an API's request or response."""
    if isinstance(value, dict) and isinstance(choices := value.get("choices"), list) and choices:
        value = choices[0].get("message") if isinstance(choices[0], dict) else choices[0]
    if isinstance(value, dict) and names.find(value, names.MESSAGES):
        return reader.dialogue(value)
    items = value if isinstance(value, list) else [value]
    if items and isinstance(head := plain(items[0]), dict) and names.find(head, names.ROLE):
        return reader.dialogue(items)
    return reader.text(role, value)


def _with_rewards(messages: list[Message], record: Record, layout: Layout, origin: Origin) -> list[Message]:
    for index, reward in _handed_out(messages, record, layout.turn_reward, "rewards"):
        messages[index] = messages[index]._replace(reward=number(reward, origin.decimal_mark))
    return messages


def _with_labels(messages: list[Message], record: Record, reader: MessageReader) -> list[Message]:
    for name in reader.label_fields:
        for index, label in _handed_out(messages, record, names.first(record, (), name), "labels"):
            messages[index] = reader.labelled(messages[index], {name: label})
    return messages


def _handed_out(messages: list[Message], record: Record, key: str | None, what: str) -> list[tuple[int, Any]]:
    """Each agent turn's index and value, from a record's list of one for each agent turn or one for each message."""
    if not key or blank(values := unpacked(record[key])):
        return []
    values = values if isinstance(values, list) else [values]
    actions = [index for index, message in enumerate(messages) if message.role == "agent"]
    if len(values) == len(messages):
        values = [values[index] for index in actions]
    if len(values) != len(actions):
        raise PairError(f"{shown(key)} has {len(values)} {what} for {len(actions)} agent turns")
    return list(zip(actions, values, strict=True))


class RowReader:
    """Reads rows with equal keys. A table repeats its ids, roles, outcomes and turns, so each is worked out once."""

    def __init__(
        self, layout: Layout, reader: MessageReader, outcomes: Outcomes, options: LogOptions, source: int
    ) -> None:
        self._layout, self._reader, self._source = layout, reader, source
        self._origin = origin = reader.origin
        self._whole_file = options.file_is_dialogue or (layout.only_a_message and "id" not in origin.fields)
        self._turn_key = None if options.keep_row_order else layout.turn
        self._time_keys = () if options.keep_row_order else layout.times
        remembered: Callable[..., Any] = lru_cache(_REMEMBERED) if origin.only_text else _remembered
        self._name = remembered(identifier)
        self._turn = remembered(partial(_turn, decimal_mark=origin.decimal_mark))
        self._outcome = remembered(lambda key, value: outcomes.of({key: value}, (key,), origin))
        if not (layout.turn or layout.times or options.keep_row_order) and (
            likely := [column for column in map(str, origin.columns) if _ORDER_LIKE.search(column)]
        ):
            origin.note(
                f"Rows were taken in the file's order. If {listed(likely, 3)} should order them, pass --time-field "
                "or --turn-field."
            )
        self._plain_roles: dict[str, Role] = {}
        """The labels that have led to one message of plain text, in rows that can hold nothing more."""

    def add(self, where: str, record: Record, position: int, rows: RowGatherer, fault: str | None) -> None:
        layout = self._layout
        key = self._source if self._whole_file else self._key(record)
        if fault:
            raise PairError(fault)
        label, text = record[layout.body[0]], record[layout.body[-1]]
        if type(label) is str and type(text) is str and label in self._plain_roles:
            messages: Sequence[Any] = (self._reader.spoken(self._plain_roles[label], text)[:2],)
            call_ids = []
        else:
            self._reader.call_ids = {}
            label, messages = self._messages(record)
            call_ids = list(self._reader.call_ids.items())
        outcome = None
        for column in layout.outcomes:
            outcome = found if (found := self._outcome(column, record[column])) is not None else outcome
        group = self._name(record[layout.group]) if layout.group else ""
        turn = self._turn(record[self._turn_key]) if self._turn_key else None
        moment = self._moment(record) if self._time_keys else None
        rows.add(key, position, (where, self._source, label, messages, outcome, group, turn, moment, call_ids))

    def completed(self, record: Record) -> Record:
        """An event such as `{"chat_id": 1, "resolved": true}` is a row whose role and text are empty."""
        layout = self._layout
        is_event = layout.id in record and record.keys().isdisjoint(layout.body)
        return record | dict.fromkeys(layout.body) if is_event and not names.find(record, names.MESSAGES) else record

    def owner(self, bad: Any) -> str | int | None:
        """The key of the dialogue that a bad record belongs to, if that can be told."""
        try:
            return self._source if self._whole_file else self._key(bad)
        except (PairError, KeyError, TypeError):
            return None

    def _key(self, record: Record) -> str:
        if self._layout.id is None:
            raise UnclearError(
                f"each record is one message, but none of {listed(record)} is known to identify its dialogue. "
                "Name that column with --id-field, or pass --file-is-dialogue"
            )
        if not (name := self._name(record[self._layout.id])):
            raise PairError(f"the id {shown(self._layout.id)} is empty, so the row belongs to no dialogue. Fill it in")
        return name

    def _messages(self, record: Record) -> tuple[str, list[Any]]:
        layout, reader = self._layout, self._reader
        if blank(record[layout.body[0]]) and blank(record[layout.body[-1]]):  # it only reports on the dialogue
            return "", []
        if layout.form == "exchange":
            messages = _with_rewards(_exchange(record, layout, reader), record, layout, self._origin)
            return "", pack(_with_labels(messages, record, reader))
        label, messages = reader.row(record)
        if reader.was_plain and messages:
            self._plain_roles[label] = messages[0].role
        return label, pack(messages)

    def _moment(self, record: Record) -> Moment | str | None:
        keys = self._time_keys
        try:
            value = record[keys[0]] if len(keys) == 1 else joined(record[keys[0]], record[keys[1]])
            return read_moment(value, self._origin.date_orders)
        except PairError as error:
            return str(error)


def _turn(value: Any, decimal_mark: str | None) -> float | None:
    try:
        labelled = _LABELLED_TURN.fullmatch(value) if isinstance(value, str) else None
        return number(labelled[1] if labelled else value, decimal_mark)
    except PairError as error:
        raise type(error)(f"the turn {error}. Choose a --turn-field, or pass --keep-row-order") from None


def _remembered(read: Callable[..., Any]) -> Callable[..., Any]:
    cached = lru_cache(_REMEMBERED, typed=True)(read)

    def call(*cells: Any) -> Any:
        try:
            return cached(*cells)
        except TypeError:  # a list or an object cannot be a key
            return read(*cells)

    return call
