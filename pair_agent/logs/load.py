"""The one path from any source to `Logs`."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from pair_agent.dialogue import Dialogue, ToolCall
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.corpus import Logs, LogsBuilder
from pair_agent.logs.layout import FieldFlags, Layout, layout_of, read_dialogue, unwrap
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.names import with_nested_fields
from pair_agent.logs.options import DEFAULTS, LogOptions
from pair_agent.logs.outcomes import Outcomes
from pair_agent.logs.records import BadRecord, Origin, ReadReport, Record, RecordStream
from pair_agent.logs.rows import RowBuffer, RowReader
from pair_agent.logs.sources import open_sources
from pair_agent.logs.triples import TripleChainer
from pair_agent.logs.values import AmbiguousError, check_dialogue, encodable, identifier, listed, number, shown
from pair_agent.progress import progress


def load_logs(sources: Any, options: LogOptions = DEFAULTS) -> Logs:
    """Read dialogues or triples, and split them.

    `sources` is one or a list of: a path, a folder, a glob, "-" for standard input, a Hub dataset's name, a
    `datasets.Dataset`, a pandas `DataFrame`, or an iterable of records or of `Dialogue` objects.
    """
    report = ReadReport(options)
    logs = read_logs(sources, options, report)
    if logs is None:
        raise PairError(why_empty(report))
    logs.notes = report.finish()
    return logs


def read_logs(sources: Any, options: LogOptions, report: ReadReport) -> Logs | None:
    """Read as `load_logs` does, and keep the account in `report`. Return None if no dialogue could be read."""
    loader = _Loader(options, report)
    with progress("Reading logs", None) as advance:
        for origin, scan in open_sources(sources, options, report.notes):
            loader.read(origin, scan, advance)
    return loader.finish()


def why_empty(report: ReadReport) -> str:
    if not report.left_out:
        return f"No records in {', '.join(origin.name for origin in report.origins[:3]) or 'the given sources'}."
    where, reason, bad = report.left_out[0]
    if bad:
        return f"No dialogue could be read. The first bad record is {where}: {reason}."
    if "text" in reason:
        return "Every dialogue's messages are empty. Name the field that holds their text with --text-field."
    roles = dict.fromkeys(label for origin in report.origins for label in origin.roles)
    return f"No dialogue has an agent turn. The roles are {listed(roles)}: name the agent's with --agent-role."


class _Loader:
    def __init__(self, options: LogOptions, report: ReadReport) -> None:
        self._options, self._report = options, report
        self._flags = FieldFlags.of(options)
        self._paths = [path for path in self._flags if path and "." in path]
        self._outcomes = Outcomes(options, report)
        self._builder = LogsBuilder(options, report)
        self._rows = RowBuffer(options, report)
        self._triples = TripleChainer()
        self._readers: list[MessageReader] = []
        self._first_of_kind: dict[bool, str] = {}
        """Where the first triple (True) and the first other record (False) are."""

    def read(self, origin: Origin, scan: RecordStream, advance: Callable[[int], None]) -> None:
        report, source = self._report, len(self._readers)
        report.origins.append(origin)
        self._readers.append(reader := MessageReader(self._options, origin))
        # By the keys too: rows with and without `tool_calls` share a layout, and only the latter are plain text.
        row_reader = lru_cache(64)(lambda layout, _: RowReader(layout, reader, self._outcomes, self._options, source))
        layout, rows, row_keys = None, None, ()
        for where, record in unwrap(scan, self._flags):
            report.records += 1
            if not report.records % 1000:
                advance(1000)
            try:
                fault = None
                if isinstance(record, BadRecord):
                    if record.part is None:
                        raise PairError(record.reason)
                    fault, record = record
                elif isinstance(record, Dialogue):
                    self._note_kind(False, where)
                    self._keep(_encodable(record), where, report.records, source)
                    continue
                if self._paths:
                    record = with_nested_fields(record, self._paths)
                if rows and tuple(record) == row_keys:
                    rows.add(where, record, report.records, self._rows, fault)
                    continue
                if rows:
                    record = rows.completed(record)
                if len(origin.columns) < 2:
                    origin.columns |= dict.fromkeys(islice(record, 50))
                if (found := layout_of(record, self._flags)) is not layout:
                    (layout := found).describe(origin)
                    self._note_kind(found.form == "triple", where)
                if found.form == "message" or (found.form == "exchange" and _is_row(record, found)):
                    row_keys = tuple(record)
                    rows = row_reader(found, row_keys)
                    rows.add(where, record, report.records, self._rows, fault)
                elif fault:
                    raise PairError(fault)
                else:
                    self._read_whole(where, record, found, source)
            except PairError as error:
                report.reject(where, error)
                if rows and (key := rows.owner(record)) is not None:
                    self._rows.discard(key, report.records)

    def _read_whole(self, where: str, record: Record, layout: Layout, source: int) -> None:
        reader = self._readers[source]
        if layout.form == "triple":
            self._triples.add(where, record, layout, reader)
            return
        messages = tuple(read_dialogue(record, layout, reader))
        name, group = (identifier(record[key]) if key else "" for key in (layout.id, layout.group))
        outcome = self._outcomes.of(record, layout.outcomes, reader.origin)
        self._keep(Dialogue(name, messages, outcome, group or None), where, self._report.records, source)

    def _note_kind(self, is_triple: bool, where: str) -> None:
        self._first_of_kind.setdefault(is_triple, where)
        if len(self._first_of_kind) > 1:
            raise AmbiguousError(
                f"triples ({self._first_of_kind[True]}) and logs ({self._first_of_kind[False]}) cannot be read "
                "together. Pass only one kind"
            )

    def _keep(self, dialogue: Dialogue, where: str, position: int, source: int) -> None:
        if self._options.outcome_file:
            # A dialogue that is a file of its own goes by the file's name.
            name = dialogue.id or Path(self._readers[source].origin.name.removesuffix(".gz")).stem
            dialogue = replace(dialogue, outcome=self._outcomes.join(name, dialogue.outcome))
        self._builder.add(dialogue, where, position)

    def finish(self) -> Logs | None:
        collecting = gc.isenabled()
        gc.disable()  # rows come back as millions of lists with no cycles, and searching them costs a third more time
        try:
            self._rows.finish(self._readers, self._keep)
            self._triples.finish(self._builder)
        finally:
            if collecting:
                gc.enable()
        logs = self._builder.finish(from_triples=True in self._first_of_kind)
        if logs is not None:
            self._check_flags_were_used()
            self._outcomes.finish()
            logs.low_outcome = self._outcomes.why_no_success()
        return logs

    def _check_flags_were_used(self) -> None:
        """A misspelt field must not pass for one that is merely empty."""
        used = {purpose for origin in self._report.origins for purpose in origin.fields}
        columns = dict.fromkeys(column for origin in self._report.origins for column in origin.columns)
        for flag in ("id_field", "group_field", "turn_field", "time_field", "outcome_field", "turn_reward_field"):
            name = getattr(self._options, flag)
            if name and columns and flag.removesuffix("_field").replace("_", " ") not in used:
                raise PairError(
                    f"--{flag.replace('_', '-')} {shown(name)}: no record has a value there that could be used. "
                    f"The fields are {listed(columns)}."
                )


def _is_row(exchange: Record, layout: Layout) -> bool:
    """An exchange of two texts is a piece of the dialogue that its id names; one of two lists is a whole dialogue."""
    names_dialogue = layout.id is not None and (names.fold(layout.id) != "id" or bool(layout.turn))
    return names_dialogue and not isinstance(exchange[layout.body[0]], list | dict)


def _encodable(dialogue: Dialogue) -> Dialogue:
    """A dialogue made in Python is taken as it is, but for text that no file could hold."""
    check_dialogue(len(dialogue.messages))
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
