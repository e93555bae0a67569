"""The one path from any source to `Logs`."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pair_agent.dialogue import Dialogue, Message, ToolCall
from pair_agent.errors import PairError
from pair_agent.logs import limits, names
from pair_agent.logs.audit import Audit
from pair_agent.logs.content import plain
from pair_agent.logs.corpus import Logs, LogsBuilder
from pair_agent.logs.layout import Flags, Layout, first_filled, layout_of, unwrap
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.options import DEFAULTS, LogOptions
from pair_agent.logs.outcomes import Outcomes
from pair_agent.logs.records import Bad, Origin, Record, Scan, UnclearError
from pair_agent.logs.rows import RowGatherer
from pair_agent.logs.sources import open_sources
from pair_agent.logs.spool import pack
from pair_agent.logs.times import read_moment
from pair_agent.logs.triples import TripleChainer
from pair_agent.logs.values import blank, encodable, identifier, lifted, listed, number, shown, unpacked
from pair_agent.progress import progress


def load_logs(sources: Any, options: LogOptions = DEFAULTS) -> Logs:
    """Read dialogues or triples, and split them.

    `sources` is one or a list of: a path, a folder, a glob, "-" for standard input, a Hub dataset's name, a
    `datasets.Dataset`, a pandas `DataFrame`, or an iterable of records or of `Dialogue` objects.
    """
    audit = Audit(options)
    logs = read_logs(sources, options, audit)
    if logs is None:
        raise PairError(why_empty(audit))
    logs.notes = audit.finish()
    return logs


def read_logs(sources: Any, options: LogOptions, audit: Audit) -> Logs | None:
    """As `load_logs`, with the account of the reading kept in `audit`. None if no dialogue could be read."""
    loader = _Loader(options, audit)
    with progress("Reading logs", None) as advance:
        for origin, scan in open_sources(sources, options, audit.notes):
            loader.read(origin, scan, advance)
    return loader.finish()


def why_empty(audit: Audit) -> str:
    if not audit.left_out:
        return f"No records in {', '.join(origin.name for origin in audit.origins[:3]) or 'the given sources'}."
    where, reason, bad = audit.left_out[0]
    if bad:
        return f"No dialogue could be read. The first bad record is {where}: {reason}."
    roles = dict.fromkeys(label for origin in audit.origins for label in origin.roles)
    return f"No dialogue has an agent turn. The roles are {listed(roles)}: name the agent's with --agent-role."


class _Loader:
    def __init__(self, options: LogOptions, audit: Audit) -> None:
        self._options, self._audit = options, audit
        self._flags = Flags.of(options)
        self._paths = [path for path in self._flags if path and "." in path]
        self._outcomes = Outcomes(options, audit)
        self._builder = LogsBuilder(options, audit)
        self._rows = RowGatherer(options, audit)
        self._triples = TripleChainer()
        self._readers: list[MessageReader] = []
        self._first_of_kind: dict[bool, str] = {}
        """Where the first triple (True) and the first other record (False) are."""

    def read(self, origin: Origin, scan: Scan, advance: Any) -> None:
        audit, layout = self._audit, None
        audit.origins.append(origin)
        self._readers.append(reader := MessageReader(self._options, origin))
        for where, record in unwrap(scan, self._flags):
            audit.records += 1
            if not audit.records % 1000:
                advance(1000)
            try:
                if isinstance(record, Dialogue):
                    self._note_kind(False, where)
                    self._keep(_encodable(record), where, audit.records, len(self._readers) - 1)
                    continue
                fault = None
                if isinstance(record, Bad):
                    if record.part is None:
                        raise PairError(record.reason)
                    fault, record = record
                if self._paths:
                    record = lifted(record, self._paths)
                if len(origin.columns) < 2:
                    origin.columns |= dict.fromkeys(islice(record, 50))
                if (found := layout_of(record, self._flags)) is not layout:
                    (layout := found).describe(origin)
                    self._note_kind(layout.form == "triple", where)
                self._read_record(where, record, found, reader, fault)
            except PairError as error:
                audit.reject(where, error)

    def _note_kind(self, is_triple: bool, where: str) -> None:
        self._first_of_kind.setdefault(is_triple, where)
        if len(self._first_of_kind) > 1:
            raise UnclearError(
                f"triples ({self._first_of_kind[True]}) and logs ({self._first_of_kind[False]}) cannot be read "
                "together. Pass only one kind"
            )

    def _read_record(
        self, where: str, record: Record, layout: Layout, reader: MessageReader, fault: str | None
    ) -> None:
        by_rows = layout.form == "message" or (
            layout.form == "exchange" and layout.id is not None and isinstance(record[layout.body[0]], str)
        )
        if by_rows:
            key = self._row_key(record, layout)
            try:
                if fault:
                    raise PairError(fault)
                self._rows.add(key, self._audit.records, self._row(where, record, layout, reader))
            except PairError:
                self._rows.spoil(key, self._audit.records)
                raise
        elif fault:
            raise PairError(fault)
        elif layout.form == "triple":
            self._triples.add(where, record, layout, reader)
        else:
            messages = _whole_dialogue(record, layout, reader)
            name, group = (identifier(record[key]) if key else "" for key in (layout.id, layout.group))
            outcome = self._outcomes.of(record, layout.outcomes, reader.origin)
            dialogue = Dialogue(name, tuple(messages), outcome, group or None)
            self._keep(dialogue, where, self._audit.records, len(self._readers) - 1)

    def _row_key(self, record: Record, layout: Layout) -> str | int:
        if self._options.file_is_dialogue or (layout.id is None and layout.only_a_message):
            return len(self._readers)
        if layout.id is None:
            raise UnclearError(
                f"each record is one message, but none of {listed(record)} is known to identify its dialogue. "
                "Name that column with --id-field, or pass --file-is-dialogue"
            )
        if not (name := identifier(record[layout.id])):
            raise PairError(f"the id {shown(layout.id)} is empty, so the row belongs to no dialogue")
        return name

    def _row(self, where: str, record: Record, layout: Layout, reader: MessageReader) -> tuple[Any, ...]:
        """The fields of a `rows.Row`."""
        origin, body = reader.origin, layout.body
        if blank(record[body[0]]) and blank(record[body[-1]]):  # a row that only reports on the dialogue
            label, messages = "", []
        elif layout.form == "message":
            label, messages = reader.row(record)
        else:
            label, messages = "", _with_rewards(_exchange(record, layout, reader), record, layout, origin)
        outcome = self._outcomes.of(record, layout.outcomes, origin) if layout.outcomes else None
        group = identifier(record[layout.group]) if layout.group else ""
        turn = moment = None
        if not self._options.keep_row_order:
            try:
                turn = number(record[layout.turn], origin.decimal_mark) if layout.turn else None
            except PairError as error:
                raise type(error)(f"the turn {error}. Choose a --turn-field, or pass --keep-row-order") from None
            try:
                moment = (
                    read_moment([record[key] for key in layout.times], origin.date_orders) if layout.times else None
                )
            except PairError as error:
                moment = str(error)  # type: ignore[assignment]
        return where, len(self._readers) - 1, label, pack(messages), outcome, group, turn, moment

    def _keep(self, dialogue: Dialogue, where: str, position: int, source: int) -> None:
        if self._options.outcome_file:
            # A dialogue that is a file of its own goes by the file's name.
            name = dialogue.id or Path(self._readers[source].origin.name.removesuffix(".gz")).stem
            dialogue = replace(dialogue, outcome=self._outcomes.join(name, dialogue.outcome))
        self._builder.add(dialogue, where, position)

    def finish(self) -> Logs | None:
        self._rows.finish(self._readers, self._keep)
        self._triples.finish(self._builder)
        logs = self._builder.finish(from_triples=True in self._first_of_kind)
        if logs is not None:
            self._check_flags_were_used()
            self._outcomes.finish()
        return logs

    def _check_flags_were_used(self) -> None:
        """A misspelt field must not pass for one that is merely empty."""
        used = {purpose for origin in self._audit.origins for purpose in origin.fields}
        columns = dict.fromkeys(column for origin in self._audit.origins for column in origin.columns)
        for flag in ("id_field", "group_field", "turn_field", "time_field", "outcome_field", "turn_reward_field"):
            name = getattr(self._options, flag)
            if name and columns and flag.removesuffix("_field").replace("_", " ") not in used:
                raise PairError(
                    f"--{flag.replace('_', '-')} {shown(name)}: no record has a value there that could be used. "
                    f"The fields are {listed(columns)}."
                )


def _whole_dialogue(record: Record, layout: Layout, reader: MessageReader) -> list[Message]:
    if layout.form == "exchange":
        messages = _exchange(record, layout, reader)
    else:
        messages = reader.dialogue(first_filled(record, layout.body))
    if not messages:
        raise PairError("the dialogue has no messages")
    if layout.system and not blank(system := record[layout.system]) and messages[0].role != "system":
        messages = _side("system", system, reader) + messages
    return _with_rewards(messages, record, layout, reader.origin)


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
    return [] if blank(value) else reader.text(role, value)


def _with_rewards(messages: list[Message], record: Record, layout: Layout, origin: Origin) -> list[Message]:
    """Hand out a record's list of rewards, one for each agent turn or one for each message."""
    if not layout.turn_reward or blank(rewards := unpacked(record[layout.turn_reward])):
        return messages
    rewards = rewards if isinstance(rewards, list) else [rewards]
    actions = [index for index, message in enumerate(messages) if message.role == "agent"]
    if len(rewards) == len(messages):
        rewards = [rewards[index] for index in actions]
    if len(rewards) != len(actions):
        raise PairError(f"{shown(layout.turn_reward)} has {len(rewards)} rewards for {len(actions)} agent turns")
    for index, reward in zip(actions, rewards, strict=True):
        messages[index] = messages[index]._replace(reward=number(reward, origin.decimal_mark))
    return messages


def _encodable(dialogue: Dialogue) -> Dialogue:
    """A dialogue made in Python is taken as it is, but for text that no file could hold."""
    limits.check_dialogue(len(dialogue.messages))
    messages = tuple(
        message
        if message.text.isascii()
        else message._replace(
            content=encodable(message.content),
            tool_calls=tuple(ToolCall(*map(encodable, call)) for call in message.tool_calls),
        )
        for message in dialogue.messages
    )
    return Dialogue(identifier(dialogue.id), messages, number(dialogue.outcome), identifier(dialogue.group) or None)
