"""Outcomes as people record them: booleans, words, ratings and labels, in the logs or in a second file."""

import re
from typing import Any

from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.containers import origin_of, scan_file
from pair_agent.logs.layout import id_key
from pair_agent.logs.names import with_nested_fields
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import BadRecord, Origin, ReadReport, Record
from pair_agent.logs.values import AmbiguousError, identifier, listed, missing, number, scalar, shown

_GOOD = ("true", "t", "yes", "y", "success", "successful", "succeeded", "resolved", "solved", "pass", "passed", "good")
_BAD = ("false", "f", "no", "n", "failure", "unsuccessful", "failed", "unresolved", "unsolved", "fail", "bad")
_WORDS = dict.fromkeys((*_GOOD, "wahr", "vrai", "verdadero", "thumbsup", "👍"), 1.0)
_WORDS |= dict.fromkeys((*_BAD, "notresolved", "falsch", "faux", "falso", "thumbsdown", "👎"), 0.0)
_RATING = re.compile(
    r"\s*(?P<value>[\d.,]{1,20}) ?(?:(?:/|out of|of) ?(?P<scale>\d{1,3}))? ?(?P<unit>stars?|%)?\s*", re.IGNORECASE
)
_RATING_FIELD = re.compile(r"rating|csat|satisf|stars|nps|likert|grade", re.IGNORECASE)
_GOOD_SHARE = 0.8
"""An outcome is a success from this share of its scale on: 4 of 5, as CSAT counts it."""


class Outcomes:
    """This reads each record's outcome, and joins the outcome file's."""

    def __init__(self, options: LogOptions, report: ReadReport) -> None:
        self._options, self._report = options, report
        self._labels = dict(map(_mapping, options.outcome_map))
        self._joined: dict[str, float | None] = {}
        self._faulty: set[str] = set()
        """Ids with a bad row in the outcome file, which gives them no outcome."""
        self._used: set[str] = set()
        self._wanted: list[str] = []
        self._best = (-1.0, "")
        """The highest share of its scale that any outcome reached, and how that outcome was written."""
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
            outcome = self._read(value, origin)
            if outcome is not None and self._best[0] < _GOOD_SHARE:
                self._best = max(self._best, (self._share(key, value, outcome), f"{shown(key)} is {shown(value)}"))
        return outcome

    def _share(self, key: str, value: Any, outcome: float) -> float:
        """Return how far up its scale an outcome is. A bare rating is taken to be out of 5, 10 or 100."""
        rating = _RATING.fullmatch(scalar(value)[:100])
        if rating is None or _label(value) in self._labels or rating["unit"] == "%":
            return outcome
        if int(rating["scale"] or 0):
            return outcome / int(rating["scale"])
        if outcome >= 1 and (rating["unit"] or _RATING_FIELD.search(key)):
            return outcome / next((scale for scale in (5, 10) if outcome <= scale), 100)
        return outcome

    def why_no_success(self) -> str | None:
        """If even the best outcome is low on its scale, say what it is."""
        share, written = self._best
        return written if written and share < _GOOD_SHARE else None

    def _read(self, value: Any, origin: Origin) -> float | None:
        if isinstance(value, dict | list):
            raise PairError(
                f"the outcome {shown(value)} is not one value. Name the nested field with --outcome-field, as in "
                "outcome.score, or a list of rewards for each turn with --turn-reward-field"
            )
        if self._labels and (label := _label(value)) in self._labels:
            return self._labels[label]
        if not isinstance(value, str):
            return number(value)
        if names.fold(value[:100]) in _WORDS:
            return _WORDS[names.fold(value[:100])]
        rating = _RATING.fullmatch(value[:100])
        try:
            worth = number(rating["value"] if rating else value, origin.decimal_mark)
        except AmbiguousError:
            raise
        except PairError:
            raise PairError(
                f"the outcome {shown(value)} is not a finite number or a yes or no. "
                "Say what each label is worth with --outcome-map, as in solved=1,escalated=0,open=unknown"
            ) from None
        return worth / 100 if worth is not None and rating and rating["unit"] == "%" else worth

    def _read_file(self, origin: Origin) -> None:
        options = self._options
        paths = [path for path in (options.outcome_field, options.outcome_id_field) if path and "." in path]
        self._report.origins.append(origin)
        origin.forms.add("outcome")
        columns: tuple[str, ...] | None = None
        for where, record in scan_file(
            options.outcome_file or "", origin, options.model_copy(update={"sheet": options.outcome_sheet})
        ):
            self._report.records += 1
            if isinstance(record, BadRecord):
                self._report.reject(where, PairError(record.reason))
                continue
            record, name = with_nested_fields(record, paths), ""
            try:
                if columns != tuple(record):
                    columns, (key, keys) = tuple(record), self._columns(record, origin)
                if not (name := identifier(record[key])):
                    raise PairError(f"the id {shown(key)} is empty")
                outcome, earlier = self.of(record, keys, origin), self._joined.get(name)
                if outcome is not None and earlier not in (None, outcome):
                    raise PairError(f"conflicting outcomes for the id {shown(name)}: {earlier:g} and {outcome:g}")
                self._joined[name] = earlier if outcome is None else outcome
            except PairError as error:
                self._report.reject(where, error)
                self._faulty.add(name)
        if "outcome" not in origin.fields:
            raise PairError(
                f"{origin.name} has no outcomes. Name their column with --outcome-field: {listed(columns or ())}."
            )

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

    def join(self, name: str, own: float | None) -> float | None:
        """Return the outcome of the dialogue with this id, given the one in its own record."""
        if name not in self._joined:
            self._wanted += [name][: 3 - len(self._wanted)]
            return own
        self._used.add(name)
        outcome = None if name in self._faulty else self._joined[name]
        if own is not None and outcome is not None and own != outcome:
            raise PairError(
                f"conflicting outcomes: {own:g} here and {outcome:g} in the --outcome-file. "
                "If they are different measures, name the one to use with --outcome-field"
            )
        return own if outcome is None else outcome

    def finish(self) -> None:
        if self._joined and not self._used:
            raise PairError(
                f"No id in the outcome file matches a dialogue: it has {listed(self._joined, 3)} and the logs have "
                f"{listed(self._wanted)}. Name the two id columns with --id-field and --outcome-id-field."
            )
        if unused := [name for name in self._joined if name not in self._used]:
            self._report.notes.append(
                f"Ids in the outcome file that match no dialogue: {len(unused):,} ({listed(unused, 3)})."
            )


def _label(value: Any) -> str:
    """Letter case and spacing do not tell labels apart, but a number's sign and point do."""
    text = scalar(value).strip()[:200]
    return text.casefold().removesuffix(".0") if re.search(r"[\d+]", text) else names.fold(text)


def _mapping(entry: str) -> tuple[str, float | None]:
    label, equals, worth = entry.rpartition("=")
    try:
        if equals:
            return _label(label), _WORDS[names.fold(worth)] if names.fold(worth) in _WORDS else number(worth)
    except PairError:
        pass
    raise PairError(f"--outcome-map {shown(entry)}: write LABEL=NUMBER or LABEL=unknown, as in solved=1,escalated=0.")
