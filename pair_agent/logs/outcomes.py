"""Outcomes as people record them: booleans, words, ratings and labels, in the logs or in a second file."""

import re
from collections.abc import Sequence
from typing import Any

from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.containers import origin_of, scan_file
from pair_agent.logs.corpus import Logs
from pair_agent.logs.layout import Condition, id_key, meets
from pair_agent.logs.names import with_nested_fields
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import BadRecord, Origin, ReadReport, RecordStream
from pair_agent.logs.values import COMPARISONS, AmbiguousError, identifier, listed, missing, number, scalar, shown

_GOOD = ("true", "t", "yes", "y", "success", "successful", "succeeded", "resolved", "solved", "pass", "passed", "good")
_BAD = ("false", "f", "no", "n", "failure", "unsuccessful", "failed", "unresolved", "unsolved", "fail", "bad")
_WORDS = dict.fromkeys((*_GOOD, "wahr", "vrai", "verdadero", "thumbsup", "👍"), 1.0)
_WORDS |= dict.fromkeys((*_BAD, "notresolved", "falsch", "faux", "falso", "thumbsdown", "👎"), 0.0)
_RATING = re.compile(
    r"\s*(?P<value>[\d.,]{1,20}) ?(?:(?:/|out of|of) ?(?P<scale>\d{1,3}))? ?(?P<unit>stars?|%)?\s*", re.IGNORECASE
)
_RATING_FIELD = re.compile(r"rating|csat|satisf|stars|nps|likert|grade", re.IGNORECASE)
_THRESHOLD = re.compile(
    r"(?P<operator>[<>]=?) *(?P<limit>[-+]?[\d.]+)%?|(?P<low>\d+(\.\d+)?) *(-|\.\.) *(?P<high>\d+(\.\d+)?)"
)
_PERCENT = -1.0
"""The scale of a percentage, until it is divided by 100."""
_REMEMBERED_ROWS = 1000
_Threshold = tuple[list[tuple[str, float]], float | None]
"""This is the comparisons that a number must pass, such as (">=", 4), and what it is then worth."""
_GOOD_SHARE = 0.8
"""An outcome is a success from this share of its scale on: 4 of 5, as CSAT counts it."""


class Outcomes:
    """This reads each record's outcome, and joins the outcome file's."""

    def __init__(self, options: LogOptions, report: ReadReport) -> None:
        self._options, self._report = options, report
        self._labels, self._thresholds = _read_map(options.outcome_map)
        self._used_map = False
        self._joined: dict[str, float | None] = {}
        self._faulty: set[str] = set()
        """Ids with a bad row in the outcome file, which gives them no outcome."""
        self._used: set[str] = set()
        self._wanted: list[str] = []
        self._best = (-1.0, "")
        """The highest share of its scale that any outcome reached, and how that outcome was written."""
        self._scales: dict[float | None, str] = {}
        """An example of each scale seen, where None is a bare value. Ratings are kept on the first until the end."""
        self.where = [Condition(text) for text in options.where]
        """These are shared with the logs. Until those are read, one that `was_found` applies to the outcome file."""
        if options.outcome_file:
            self._read_file(origin_of(options.outcome_file, options))

    def of(self, record: Record, keys: tuple[str, ...], origin: Origin) -> float | None:
        """Return the record's outcome. Of the fields in `keys`, only one may ever be filled in a source."""
        outcome = None
        for key in keys:
            value = record[key]
            if missing(value) and not (self._labels and isinstance(value, str) and _label(value) in self._labels):
                continue
            known = origin.fields.setdefault("outcome", key)
            if known != key and names.fold(known) != names.fold(key):
                raise AmbiguousError(
                    f"both {shown(known)} and {shown(key)} may be the outcome. Choose one with --outcome-field"
                )
            outcome = self._read(key, value, origin)
        return outcome

    def of_skipped(self, record: Record, keys: tuple[str, ...], origin: Origin) -> float | None:
        """Return the outcome of a record that is left out. It says nothing of whether the others succeeded."""
        best, outcome = self._best, self.of(record, keys, origin)
        self._best = best
        return outcome

    def _read(self, key: str, value: Any, origin: Origin) -> float | None:
        if isinstance(value, dict | list):
            example = f"{key}.{next(iter(value), 'score') if isinstance(value, dict) else 0}"
            raise PairError(
                f"the outcome {shown(value)} is not one value. Name the nested field with --outcome-field, as in "
                f"{shown(example)}, or a list of rewards for each turn with --turn-reward-field"
            )
        if self._labels and _label(value) in self._labels:
            self._used_map = True
            outcome, scale, is_mapped = self._labels[_label(value)], None, True
        else:
            written, scale = _read_rating(value, origin.decimal_mark)
            outcome, is_mapped = self._mapped(written)
        if outcome is None:
            return None
        if scale == _PERCENT and not is_mapped:
            outcome, scale = outcome / 100, 1.0
        scale = None if is_mapped else scale
        if self._best[0] < _GOOD_SHARE:
            share = outcome if is_mapped else _share(key, value, outcome, scale)
            self._best = max(self._best, (share, f"{shown(key)} is {shown(value)}"))
        if scale not in self._scales:
            self._scales[scale] = shown(value)
        unit = self._unit()
        return round(outcome / scale * unit, 12) if scale and scale != unit else outcome

    def _mapped(self, value: float | None) -> tuple[float | None, bool]:
        """Apply the numbers and thresholds of --outcome-map, and tell whether one applied."""
        if value is None or not self._options.outcome_map:
            return value, False
        worths = [self._labels[label]] if (label := _label(value)) in self._labels else []
        for limits, worth in self._thresholds:
            if all(COMPARISONS[operator](value, limit) for operator, limit in limits):
                worths.append(worth)
        if not worths and self._thresholds:
            raise AmbiguousError(f"the outcome {value:g} is under none of the thresholds. Add one to --outcome-map")
        self._used_map |= bool(worths)
        return (worths[0], True) if worths else (value, False)

    def _unit(self) -> float:
        return next(filter(None, self._scales), 1.0)

    def _read_file(self, origin: Origin) -> None:
        options = self._options
        self._report.origins.append(origin)
        origin.forms.add("outcome")
        columns: tuple[str, ...] = ()
        first_rows: dict[str, Record] = {}
        conflicts: dict[str, tuple[str, PairError]] = {}
        for where, record in self._rows(origin):
            name = ""
            try:
                if columns != tuple(record):
                    columns = tuple(record)
                    key, keys = self._columns(record, origin)
                if not (name := identifier(record[key])):
                    raise PairError(f"the id {shown(key)} is empty")
                outcome, earlier = self.of(record, keys, origin), self._joined.get(name)
            except PairError as error:
                self._report.reject(where, error)
                self._faulty.add(name)
                continue
            if outcome is not None and earlier not in (None, outcome):
                advice = _how_to_choose(first_rows.get(name, {}), record, keys)
                cause = f"conflicting outcomes for the id {shown(name)}: {earlier:g} and {outcome:g}. {advice}"
                conflicts.setdefault(name, (where, PairError(cause)))
            elif outcome is not None or name not in self._joined:
                self._joined[name] = outcome
                if len(first_rows) < _REMEMBERED_ROWS:
                    first_rows[name] = record
        for name, (where, conflict) in conflicts.items():
            # Many ids have several rows by design, and only those whose rows happen to agree would be left.
            is_by_design = len(conflicts) > max(1, len(self._joined) / 20)
            self._report.reject(where, AmbiguousError(str(conflict)) if is_by_design else conflict)
            self._faulty.add(name)
        if "outcome" not in origin.fields:
            if not columns and (options.outcome_where or any(condition.was_found for condition in self.where)):
                raise PairError(f"No row of {origin.name} meets the conditions of --where and --outcome-where.")
            advice = f"Name their column with --outcome-field: {listed(columns)}."
            raise PairError(f"{origin.name} has no outcomes. {advice}")

    def _rows(self, origin: Origin) -> RecordStream:
        """Yield the outcome file's rows that pass the filters. Of --where, the conditions on its own columns count."""
        options = self._options.model_copy(update={"sheet": self._options.outcome_sheet})
        paths = [path for path in (options.outcome_field, options.outcome_id_field) if path and "." in path]
        own, conditions = [Condition(text) for text in options.outcome_where], None
        for where, record in _unwrapped(scan_file(options.outcome_file or "", origin, options)):
            self._report.records += 1
            if isinstance(record, BadRecord):
                self._report.reject(where, PairError(record.reason))
                continue
            if conditions is None:
                conditions = [condition for condition in self.where if condition.key_in(record)] + own
            if meets(record, conditions):
                yield where, with_nested_fields(record, paths)
        for condition in own:
            if not condition.was_found:
                raise PairError(f"--outcome-where {shown(condition.text)}: no row of {origin.name} has that field.")

    def _columns(self, record: Record, origin: Origin) -> tuple[str, tuple[str, ...]]:
        options = self._options
        if options.outcome_id_field:
            key = names.first(record, (), options.outcome_id_field)
        else:
            key = names.first(record, (), options.id_field) or id_key(record, None, "dialogue")
            key = key or names.first(record, names.ROW_ID)
        if key is None:
            raise AmbiguousError(f"no id among {listed(record)}. Name its column with --outcome-id-field")
        origin.fields["id"] = key
        return key, names.find(record, names.OUTCOME, options.outcome_field)

    def join(self, ids: Sequence[str], own: float | None) -> float | None:
        """Return the outcome of a dialogue that goes by these ids, best first, given the one in its own record."""
        listed_ids = [name for name in ids if name in self._joined]
        if not listed_ids:
            self._wanted += ids[:1][: 3 - len(self._wanted)]
            return own
        self._used.update(listed_ids)
        known = (self._joined[name] for name in listed_ids if name not in self._faulty)
        outcome = next((value for value in known if value is not None), None)
        if own is not None and outcome is not None and own != outcome:
            raise PairError(
                f"conflicting outcomes: {own:g} here and {outcome:g} in the --outcome-file. "
                "If they are different measures, name the one to use with --outcome-field"
            )
        return own if outcome is None else outcome

    def finish(self, logs: Logs) -> None:
        """Put ratings of several scales on one from 0 to 1, and check that the outcome file and the map were of use."""
        notes = self._report.notes
        if len(self._scales.keys() - {None}) > 1:
            examples = ", ".join(self._scales.values())
            if None in self._scales:
                raise PairError(
                    f"The outcomes have several scales ({examples}), and that of "
                    f"{self._scales[None]} is not given. Say what each is worth with --outcome-map."
                )
            logs.rescale_outcomes(self._unit())
            notes.append(f"The ratings have several scales ({examples}), so each became a share of its own.")
        if self._best[1] and self._best[0] < _GOOD_SHARE:
            logs.low_outcome = self._best[1]
        if self._options.outcome_map and self._scales and not self._used_map:
            notes.append("No outcome has a label that --outcome-map names, so the map changed nothing.")
        if self._joined and not self._used:
            raise PairError(
                f"No id in the outcome file matches a dialogue: it has {listed(self._joined, 3)} and the logs have "
                f"{listed(self._wanted)}. Name the two id columns with --id-field and --outcome-id-field."
            )
        if unused := [name for name in self._joined if name not in self._used]:
            notes.append(f"Ids in the outcome file that match no dialogue: {len(unused):,} ({listed(unused, 3)}).")


def _label(value: Any) -> str:
    """Letter case and spacing do not tell labels apart, but a number's sign and point do."""
    text = scalar(value).strip()[:200]
    return text.casefold().removesuffix(".0") if re.search(r"[\d+]", text) else names.fold(text)


def _read_rating(value: Any, decimal_mark: str | None) -> tuple[float | None, float | None]:
    """Return an outcome's number, and its scale if that is written too, as in `4/5`."""
    if not isinstance(value, str):
        return number(value), None
    if names.fold(value[:100]) in _WORDS:
        return _WORDS[names.fold(value[:100])], None
    rating = _RATING.fullmatch(value[:100])
    try:
        amount = number(rating["value"] if rating else value, decimal_mark)
    except AmbiguousError:
        raise
    except PairError:
        raise PairError(
            f"the outcome {shown(value)} is not a finite number or a yes or no. "
            "Say what each label is worth with --outcome-map, as in solved=1,escalated=0,open=unknown"
        ) from None
    if rating is None:
        return amount, None
    return amount, _PERCENT if rating["unit"] == "%" else float(rating["scale"] or 0) or None


def _share(key: str, value: Any, outcome: float, scale: float | None) -> float:
    """Return how far up its scale an outcome is. A bare rating is taken to be out of 5, 10 or 100."""
    if scale:
        return outcome / scale
    rating = _RATING.fullmatch(scalar(value)[:100])
    if rating and outcome >= 1 and (rating["unit"] or _RATING_FIELD.search(key)):
        return outcome / next((top for top in (5, 10) if outcome <= top), 100)
    return outcome


def _read_map(entries: list[str]) -> tuple[dict[str, float | None], list[_Threshold]]:
    """Read --outcome-map as the worth of each label, and its thresholds in their order."""
    labels, thresholds = {}, []
    for entry in entries:
        label, equals, written = entry.rpartition("=")
        bound = _THRESHOLD.fullmatch(label.strip().replace("≥", ">=").replace("≤", "<="))
        try:
            if not equals or (bound is None and re.match(r" *[<>!=]+ *[-\d]| *[<>]=?$", label)):
                raise PairError(entry)
            worth = _WORDS[names.fold(written)] if names.fold(written) in _WORDS else number(written)
            if bound and bound["operator"]:
                thresholds.append(([(bound["operator"], float(bound["limit"]))], worth))
            elif bound:
                thresholds.append(([(">=", float(bound["low"])), ("<=", float(bound["high"]))], worth))
        except (PairError, ValueError):
            raise PairError(
                f"--outcome-map {shown(entry)}: write LABEL=NUMBER or LABEL=unknown, as in solved=1,escalated=0, or a "
                "threshold, as in '>=4=1,<4=0'."
            ) from None
        labels[_label(label)] = worth
    return labels, thresholds


def _unwrapped(scan: RecordStream) -> RecordStream:
    """Look inside the `{"data": [...]}` in which APIs return their rows."""
    for where, record in scan:
        rows = record.get("data") if isinstance(record, dict) else None
        if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows) and "id" not in record:
            yield from ((f"{where}, item {position}", row) for position, row in enumerate(rows, 1))
        else:
            yield where, record


def _how_to_choose(one: Record, other: Record, outcome_keys: tuple[str, ...]) -> str:
    """Advise on two rows of one id, by a column of words that tells them apart."""
    for key, value in other.items():
        is_word = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w-]{0,30}", value)
        if is_word and key not in outcome_keys and isinstance(one.get(key), str) and one[key] != value:
            first, second = (f"--where {shown(f'{key}={word}')}" for word in (one[key], value))
            return f"Choose the row that counts with {first} or {second}"
    return "Keep one row for each id, or choose it with --where COLUMN=VALUE"
