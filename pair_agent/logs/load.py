"""The one path from any source to `Logs`."""

import gc
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np

from pair_agent.config import flag
from pair_agent.dialogue import Dialogue, Record, ToolCall
from pair_agent.errors import PairError
from pair_agent.logs.calls import CallJoiner
from pair_agent.logs.corpus import Entry, Logs, LogsBuilder, Snapshot
from pair_agent.logs.layout import (
    Layout,
    Shape,
    find_layout,
    meets,
    outcome_keys,
    read_dialogue,
    read_model,
    shape_of,
    unwrap,
)
from pair_agent.logs.messages import PRIVATE_NOTES, MessageReader
from pair_agent.logs.names import with_nested_fields
from pair_agent.logs.options import DEFAULTS, LogOptions
from pair_agent.logs.outcomes import Outcomes
from pair_agent.logs.records import BadRecord, Origin, ReadReport, RecordStream
from pair_agent.logs.rows import RowBuffer, RowReader
from pair_agent.logs.sources import open_sources
from pair_agent.logs.traces import CallReader, expand_spans
from pair_agent.logs.triples import TripleChainer
from pair_agent.logs.values import AmbiguousError, as_dict, check_dialogue, encodable, identifier, listed, number, shown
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
            origin.number = len(report.origins)
            report.origins.append(origin)
            reader = _SourceReader(origin, options, loader)
            records = expand_spans(unwrap(scan, options), options)
            for where, record in loader.filtered(records, origin) if options.where else records:
                report.records += 1
                if not report.records % 1000:
                    advance(1000)
                try:
                    reader.read(where, record, report.records)
                except PairError as error:
                    report.reject(where, error)
                    reader.note_bad(record, report.records)
    return loader.finish()


def why_empty(report: ReadReport) -> str:
    """Explain a reading that gave no dialogue."""
    counts = [what for origin in report.origins for what in origin.counts]
    if not report.left_out:
        if counts or report.notes or report.counts.total():
            return " ".join(["No dialogue was found.", *report.finish()])
        return f"No records in {', '.join(origin.name for origin in report.origins[:3]) or 'the given sources'}."
    where, reason, bad = min(report.left_out, key=lambda entry: not entry.bad)
    if bad:
        return f"No dialogue could be read. The first bad record is {where}: {reason}."
    if "no text" in reason:
        return "Every dialogue's messages are empty. Name the field that holds their text with --text-field."
    if "no agent" not in reason or counts:
        return " ".join([f"No dialogue could be read. In {where}, {reason}.", *report.finish()])
    roles = dict.fromkeys(label for origin in report.origins for label in origin.roles)
    return f"No dialogue has an agent turn. The roles are {listed(roles)}: name the agent's with --agent-role."


class _SourceReader:
    """A source reader hands each record of one file or dataset to the reader of its form."""

    def __init__(self, origin: Origin, options: LogOptions, loader: "_Loader") -> None:
        self._origin, self._options, self._loader = origin, options, loader
        self._paths = [path for path in options.named_fields if "." in path]
        self._messages = MessageReader(options, origin)
        self._calls = CallReader(self._messages, loader.outcomes)
        self._readers_of = lru_cache(1024)(self._find_readers)
        self._rows: RowReader | None = None
        """This read the latest row, if there has been one."""

    def read(self, where: str, record: Any, position: int) -> None:
        loader, rows, fault = self._loader, self._rows, None
        if isinstance(record, BadRecord):
            fault, record = record
            if record is None:
                raise PairError(fault)
        elif isinstance(record, Dialogue):
            loader.note_kind(False, where)
            loader.keep(Entry(record := _encodable(record), where, position, [record.id or self._origin.stem]))
            return
        if self._paths:
            record = with_nested_fields(record, self._paths)
        if rows and not fault and rows.layout.form == "message" and tuple(record) == rows.keys:
            rows.add(where, record, position)  # nearly every row of a table
            return
        if len(self._origin.columns) < 2:
            self._origin.columns |= dict.fromkeys(islice(record, 50))
        if not fault and (call := self._calls.read(record)):
            loader.note_kind(False, where)
            loader.calls.add(call, where, position)
            return
        record = rows.completed(record) if rows else record
        layout, rows = self._readers_of(shape_of(record))
        self._rows = rows or self._rows
        loader.note_kind(layout.form == "triple", where)
        if fault:
            raise PairError(fault)
        if rows:
            rows.add(where, record, position)
        elif layout.form == "triple":
            loader.triples.add(where, record, layout, self._messages)
        else:
            loader.keep(self._whole(where, record, position, layout))

    def note_bad(self, record: Any, position: int) -> None:
        """Drop a bad row's dialogue, and keep a bad record's outcome, to tell whether skipping skews the outcomes."""
        record = with_nested_fields(as_dict(record.part if isinstance(record, BadRecord) else record), self._paths)
        if self._rows:
            self._rows.discard_dialogue(record, position)
        with suppress(PairError):
            outcome = self._loader.outcomes.of_skipped(record, outcome_keys(record, self._options), self._origin)
            if outcome is not None:
                self._loader.skipped_outcomes.append(outcome)

    def _find_readers(self, shape: Shape) -> tuple[Layout, RowReader | None]:
        layout = find_layout(shape, self._options)
        layout.describe(self._origin)
        if not layout.is_row:
            return layout, None
        return layout, RowReader(shape[0], layout, self._messages, self._loader.outcomes, self._loader.rows)

    def _whole(self, where: str, record: Record, position: int, layout: Layout) -> Entry:
        """Read a record that is a whole dialogue."""
        origin, reader = self._origin, self._messages
        private_notes = origin.counts.get(PRIVATE_NOTES)
        messages = tuple(read_dialogue(record, layout, reader))
        if not messages and private_notes == origin.counts.get(PRIVATE_NOTES):
            raise PairError("the dialogue has no messages")
        name = identifier(record[layout.id]) if layout.id else ""
        group = identifier(record[layout.group]) if layout.group else ""
        outcome = self._loader.outcomes.of(record, layout.outcomes, origin)
        tools = reader.tools(record[layout.tools]) if layout.tools else ()
        model = read_model(record, reader) if layout.may_name_model else None
        # A field such as `conversation_id` vouches that its dialogues differ. A bare `id` may be a request's.
        snapshot = Snapshot.OF_ANY_ID if layout.id in (None, "id") else Snapshot.OF_ITS_ID
        if origin.container == "recorded conversations":
            snapshot = Snapshot.NEVER
        dialogue = Dialogue(name, messages, outcome, group or None, tools, model)
        return Entry(dialogue, where, position, [name or origin.stem], snapshot=snapshot)


class _Loader:
    """A loader collects the dialogues of all sources, and the rows, calls and triples that have yet to be joined."""

    def __init__(self, options: LogOptions, report: ReadReport) -> None:
        self._options, self._report = options, report
        self.outcomes = Outcomes(options, report)
        self.rows, self.calls, self.triples = RowBuffer(options, report), CallJoiner(report), TripleChainer()
        self.skipped_outcomes: list[float] = []
        self._builder = LogsBuilder(options, report)
        self._of_outcome_file = [condition for condition in self.outcomes.where if condition.was_found]
        self._first_of_kind: dict[bool, str] = {}
        """Where the first triple (True) and the first other record (False) are."""

    def filtered(self, records: RecordStream, origin: Origin) -> RecordStream:
        """Apply --where. A condition on the outcome file counts here too only if the first record has its field."""
        conditions = None
        for where, record in records:
            if isinstance(record, dict) and conditions is None:
                conditions = [c for c in self.outcomes.where if c not in self._of_outcome_file or c.key_in(record)]
                origin.columns |= dict.fromkeys(islice(record, 50))
            if isinstance(record, dict) and conditions and not meets(record, conditions):
                origin.counts["Records that --where left out"] += 1
            else:
                yield where, record

    def note_kind(self, is_triple: bool, where: str) -> None:
        self._first_of_kind.setdefault(is_triple, where)
        if len(self._first_of_kind) > 1:
            kinds = f"triples ({self._first_of_kind[True]}) and logs ({self._first_of_kind[False]})"
            raise AmbiguousError(f"{kinds} cannot be read together. Pass only one kind")

    def keep(self, entry: Entry) -> None:
        if self._options.outcome_file:
            outcome = self.outcomes.join(entry.names, entry.dialogue.outcome)
            entry = entry._replace(dialogue=replace(entry.dialogue, outcome=outcome))
        self._builder.add(entry)

    def finish(self) -> Logs | None:
        """Assemble the dialogues that came in pieces, and split them all."""
        columns = dict.fromkeys(column for origin in self._report.origins for column in origin.columns)
        fields = f"The fields are {listed(columns)}."
        for condition in self.outcomes.where:
            if not condition.was_found:
                raise PairError(f"--where {shown(condition.text)}: no record has that field. {fields}")
        collecting = gc.isenabled()
        gc.disable()  # rows come back as millions of lists with no cycles, and searching them costs a third more time
        try:
            for entry in chain(self.rows.finish(), self.calls.finish(), self.triples.finish()):
                try:
                    self.keep(entry)
                except PairError as error:
                    self._report.reject(entry.where, error)
        finally:
            if collecting:
                gc.enable()
        logs = self._builder.finish(from_triples=True in self._first_of_kind)
        if logs is not None:
            if columns:
                self._check_flags_were_used(fields)
            self._compare_skipped(logs)
            self.outcomes.finish(logs)
        return logs

    def _compare_skipped(self, logs: Logs) -> None:
        skipped, kept = self.skipped_outcomes, logs.outcomes[~np.isnan(logs.outcomes)]
        if len(kept) and len(skipped) > max(5, len(kept) / 20):
            self._report.notes.append(
                f"The bad records have a mean outcome of {np.mean(skipped):.2g}, and the others of {kept.mean():.2g}. "
                "If these differ, leaving them out skews what is learned."
            )

    def _check_flags_were_used(self, fields: str) -> None:
        """A misspelt field must not pass for one that is merely empty."""
        response = self._options.response_field
        if response not in (None, "none") and not any("call" in origin.forms for origin in self._report.origins):
            raise PairError(f"--response-field {shown(response)}: no record has a reply there. {fields}")
        used = {purpose for origin in self._report.origins for purpose in origin.fields}
        for purpose in ("id", "group", "model", "turn", "time", "outcome", "turn reward"):
            option = f"{purpose.replace(' ', '_')}_field"
            name = getattr(self._options, option)
            if name and purpose not in used and (purpose, name) != ("model", "none"):
                problem = "no record has a value there that could be used"
                raise PairError(f"{flag(option)} {shown(name)}: {problem}. {fields}")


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
    group = identifier(dialogue.group) or None
    model = identifier(dialogue.model) or None
    return Dialogue(identifier(dialogue.id), messages, number(dialogue.outcome), group, tuple(dialogue.tools), model)
