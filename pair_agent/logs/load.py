"""The one path from any source to `Logs`."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pair_agent.dialogue import Dialogue, Record, ToolCall
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.calls import CallJoiner
from pair_agent.logs.corpus import Logs, LogsBuilder, Snapshot
from pair_agent.logs.layout import FieldFlags, Layout, RecordFilter, layout_of, read_dialogue, read_model, unwrap
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.names import with_nested_fields
from pair_agent.logs.options import DEFAULTS, LogOptions
from pair_agent.logs.outcomes import Outcomes
from pair_agent.logs.records import BadRecord, Origin, ReadReport, RecordStream
from pair_agent.logs.rows import RowBuffer, RowReader
from pair_agent.logs.sources import open_sources
from pair_agent.logs.traces import CallReader, expand_spans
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
    """Explain a reading that gave no dialogue."""
    counts = [what for origin in report.origins for what in origin.counts]
    if not report.left_out:
        if counts or report.notes:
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


class _Loader:
    """A loader hands each record to the reader of its form, and collects the dialogues that come of them."""

    def __init__(self, options: LogOptions, report: ReadReport) -> None:
        self._options, self._report = options, report
        self._flags = FieldFlags.of(options)
        self._paths = [path for path in self._flags if path and "." in path]
        self._outcomes = Outcomes(options, report)
        self._builder = LogsBuilder(options, report)
        self._rows = RowBuffer(options, report)
        self._calls = CallJoiner(report)
        self._triples = TripleChainer()
        self._readers: list[MessageReader] = []
        self._first_of_kind: dict[bool, str] = {}
        """Where the first triple (True) and the first other record (False) are."""
        self._conditions_found: set[str] = set()
        self._skipped_outcomes: list[float] = []

    def read(self, origin: Origin, scan: RecordStream, advance: Callable[[int], None]) -> None:
        """Read one source."""
        report, source = self._report, len(self._readers)
        reader = MessageReader(self._options, origin)
        report.origins.append(origin)
        self._readers.append(reader)
        calls = CallReader(reader, self._outcomes, self._options)
        # By the keys too: rows with and without `tool_calls` share a layout, and only the latter are plain text.
        row_reader = lru_cache(64)(lambda layout, _: RowReader(layout, reader, self._outcomes, self._options, source))
        layout, rows, row_keys = None, None, ()
        records = expand_spans(unwrap(scan, self._flags), self._flags)
        for where, record in self._filtered(records, origin) if self._options.where else records:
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
                if rows and not rows.is_exchange and tuple(record) == row_keys:  # nearly every row of a table
                    rows.add(where, record, report.records, self._rows, fault)
                    continue
                if len(origin.columns) < 2:
                    origin.columns |= dict.fromkeys(islice(record, 50))
                if not fault and (call := calls.read(record)):
                    self._note_kind(False, where)
                    self._calls.add(call, where, report.records)
                    continue
                if rows:
                    record = rows.completed(record)
                found = layout_of(record, self._flags)
                if found is not layout:
                    layout = found
                    found.describe(origin)
                    self._note_kind(found.form == "triple", where)
                if _is_row(found):
                    row_keys = tuple(record)
                    rows = row_reader(found, row_keys)
                    rows.add(where, record, report.records, self._rows, fault)
                elif fault:
                    raise PairError(fault)
                else:
                    self._read_whole(where, record, found, source)
            except PairError as error:
                report.reject(where, error)
                self._note_skipped(record, origin)
                if rows and (key := rows.owner(record)) is not None:
                    self._rows.discard(key, report.records)

    def _filtered(self, records: RecordStream, origin: Origin) -> RecordStream:
        """Apply --where. A condition on the outcome file counts here too only if the first record has its field."""
        record_filter = None
        for where, record in records:
            if isinstance(record, dict):
                if record_filter is None:
                    probe = RecordFilter(self._options.where)
                    probe.keeps(record)
                    elsewhere = self._outcomes.filtered_by - probe.found
                    record_filter = RecordFilter(text for text in self._options.where if text not in elsewhere)
                    origin.columns |= dict.fromkeys(islice(record, 50))
                is_kept = record_filter.keeps(record)
                self._conditions_found |= record_filter.found
                if not is_kept:
                    origin.counts["Records that --where left out"] += 1
                    continue
            yield where, record

    def _read_whole(self, where: str, record: Record, layout: Layout, source: int) -> None:
        reader = self._readers[source]
        if layout.form == "triple":
            self._triples.add(where, record, layout, reader)
            return
        dropped = sum(reader.origin.counts.values())
        messages = tuple(read_dialogue(record, layout, reader))
        if not messages and dropped == sum(reader.origin.counts.values()):  # else all were private notes
            raise PairError("the dialogue has no messages")
        name, group = (identifier(record[key]) if key else "" for key in (layout.id, layout.group))
        outcome = self._outcomes.of(record, layout.outcomes, reader.origin)
        tools = reader.tools(record[layout.tools]) if layout.tools else ()
        model = read_model(record, self._options.model_field, reader.origin) if layout.may_name_model else None
        # A field such as `conversation_id` vouches that its dialogues differ. A bare `id` may be a request's.
        snapshot = Snapshot.OF_ANY_ID if layout.id in (None, "id") else Snapshot.OF_ITS_ID
        if reader.origin.container == "recorded conversations":
            snapshot = Snapshot.NEVER
        self._keep(
            Dialogue(name, messages, outcome, group or None, tools, model),
            where,
            self._report.records,
            source,
            snapshot,
        )

    def _note_skipped(self, record: Any, origin: Origin) -> None:
        """Keep a bad record's outcome, to tell whether skipping changes the rate of success."""
        if isinstance(record, dict):
            with suppress(PairError):
                keys = names.find(record, names.OUTCOME, self._options.outcome_field)
                if (outcome := self._outcomes.of(record, keys, origin)) is not None:
                    self._skipped_outcomes.append(outcome)

    def _note_kind(self, is_triple: bool, where: str) -> None:
        self._first_of_kind.setdefault(is_triple, where)
        if len(self._first_of_kind) > 1:
            raise AmbiguousError(
                f"triples ({self._first_of_kind[True]}) and logs ({self._first_of_kind[False]}) cannot be read "
                "together. Pass only one kind"
            )

    def _keep(
        self, dialogue: Dialogue, where: str, position: int, source: int, snapshot: Snapshot = Snapshot.NEVER
    ) -> None:
        if self._options.outcome_file:
            # A dialogue that is a file of its own goes by the file's name.
            name = dialogue.id or Path(self._readers[source].origin.name.removesuffix(".gz")).stem
            dialogue = replace(dialogue, outcome=self._outcomes.join([name], dialogue.outcome))
        self._builder.add(dialogue, where, position, snapshot=snapshot)

    def _keep_calls(self) -> None:
        for dialogue, where, position, ids, ties in self._calls.finish():
            try:
                outcome = self._outcomes.join(ids, dialogue.outcome) if self._options.outcome_file else dialogue.outcome
                self._builder.add(replace(dialogue, outcome=outcome), where, position, ties=ties)
            except PairError as error:
                self._report.reject(where, error)

    def finish(self) -> Logs | None:
        """Assemble the dialogues that came in pieces, and split them all."""
        self._check_conditions_were_used()
        collecting = gc.isenabled()
        gc.disable()  # rows come back as millions of lists with no cycles, and searching them costs a third more time
        try:
            self._rows.finish(self._readers, self._keep)
            self._keep_calls()
            self._triples.finish(self._builder)
        finally:
            if collecting:
                gc.enable()
        logs = self._builder.finish(from_triples=True in self._first_of_kind)
        if logs is not None:
            self._check_flags_were_used()
            self._compare_skipped(logs)
            self._outcomes.finish(logs)
        return logs

    def _compare_skipped(self, logs: Logs) -> None:
        skipped, kept = self._skipped_outcomes, logs.outcomes[~np.isnan(logs.outcomes)]
        if len(kept) and len(skipped) > max(5, len(kept) / 20):
            self._report.notes.append(
                f"The bad records have a mean outcome of {np.mean(skipped):.2g}, and the others of {kept.mean():.2g}. "
                "If these differ, leaving them out skews what is learned."
            )

    def _check_conditions_were_used(self) -> None:
        columns = dict.fromkeys(column for origin in self._report.origins for column in origin.columns)
        for text in self._options.where:
            if text not in self._conditions_found | self._outcomes.filtered_by:
                raise PairError(f"--where {shown(text)}: no record has that field. The fields are {listed(columns)}.")

    def _check_flags_were_used(self) -> None:
        """A misspelt field must not pass for one that is merely empty."""
        used = {purpose for origin in self._report.origins for purpose in origin.fields}
        columns = dict.fromkeys(column for origin in self._report.origins for column in origin.columns)
        response = self._options.response_field
        if response not in (None, "none") and not any("call" in origin.forms for origin in self._report.origins):
            raise PairError(
                f"--response-field {shown(response)}: no record has a reply there. The fields are {listed(columns)}."
            )
        if self._options.model_field == "none":
            used.add("model")
        for purpose in ("id", "group", "model", "turn", "time", "outcome", "turn reward"):
            flag = f"{purpose.replace(' ', '_')}_field"
            name = getattr(self._options, flag)
            if name and columns and purpose not in used:
                raise PairError(
                    f"--{flag.replace('_', '-')} {shown(name)}: no record has a value there that could be used. "
                    f"The fields are {listed(columns)}."
                )


def _is_row(layout: Layout) -> bool:
    """A message is a piece of a dialogue, and so is an exchange whose id names one."""
    if layout.form != "exchange":
        return layout.form == "message"
    return layout.id is not None and (names.fold(layout.id) != "id" or bool(layout.turn))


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
