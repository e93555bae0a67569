"""A tool call as structure: a name, and values that each came from somewhere.

`CallContext.features` states facts about a call, such as "the user gave this value two messages ago", "its record says
status=pending" or "this call failed before". Nothing here knows any particular tool: `call_model.py` learns from the
logs what each fact is worth, for all tools and for each one.
"""

import random
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations, islice
from typing import Any, NamedTuple

import orjson

from pair_agent.dialogue import Message, ToolCall, answered_calls
from pair_agent.logs.values import to_json
from pair_agent.reward.text import normalise_numbers

HISTORY_MESSAGES = 120
"""Values are looked for this far back, which keeps the cost linear in a dialogue's length."""
_MAX_CHARACTERS, _MAX_DEPTH, _MAX_VALUES = 100_000, 8, 24
_DESCRIBING_CHARACTERS, _MAX_RECORD_VALUES = 20_000, 64
"""A record's values are each searched for in the latest text, so both are bounded."""
_WORD = re.compile(r"(?<!\w)-\d[\d.]*\d|(?<!\w)-\d|[^\W_]+(?:\.\d+)?")
_ID = re.compile(r"\d{3}")
"""A key with three digits in a row names a record, as in {"variants": {"4579334072": {...}}}, and not a field."""
_STATE = re.compile(r"[^\d]{1,24}")


class Argument(NamedTuple):
    """One value of a call. A list gives one for each of its items."""

    name: str
    value: Any
    words: str
    """The value as `_words` writes it."""


@dataclass(eq=False)
class Record:
    """One JSON object of a tool's result."""

    kind: str
    """The key that it stands under."""
    siblings: list["Record"]
    """All the records of its list, itself included."""
    values: set[str] = field(default_factory=set)
    states: list[str] = field(default_factory=list)
    """Its fields that may be categories, such as "status=pending" and "available=False"."""


class Field(NamedTuple):
    """A place in a tool's result that holds a value."""

    key: str
    value: Any
    record: Record


class Result(NamedTuple):
    tool: str
    fields: dict[str, list[Field]]
    """The keys are the values' words."""


class EarlierCall(NamedTuple):
    call: ToolCall
    failed: bool


class CallContext:
    """What a prefix holds that a call could draw on."""

    def __init__(self, prefix: Sequence[Message]) -> None:
        messages = prefix[-HISTORY_MESSAGES:]
        answered = answered_calls(messages)
        failed = {place for index, place in answered.items() if messages[index].is_error}
        self._said: dict[str, list[str]] = defaultdict(list)
        """The words of each role's messages, oldest first. Errors count as a role."""
        self._results: list[Result] = []
        self._calls: list[EarlierCall] = []
        self._last = "start"
        for index, message in enumerate(messages):
            role = "error" if message.is_error else message.role
            tool = ""
            if index in answered:
                caller, number = answered[index]
                tool = messages[caller].tool_calls[number].name
            content = message.content[:_MAX_CHARACTERS]
            if content:
                self._said[role].append(_cached_words(content))
            if role == "tool":
                self._results.append(Result(tool, _read_result(content)))
            for number, call in enumerate(message.tool_calls):
                self._calls.append(EarlierCall(_shortened(call), (index, number) in failed))
            self._last = f"{role} {tool}"

    def features(self, call: ToolCall) -> set[str]:
        """Return each fact about the call in general, for this tool, and for the argument that it concerns."""
        call = _shortened(call)
        arguments = _arguments(call.arguments)
        facts = {*self._call_facts(call), *self._joint_facts(call, arguments)}
        for argument in arguments:
            for fact in self._value_facts(call, argument, arguments):
                facts |= {fact, f"{argument.name}: {fact}"}
            facts |= {f"{argument.name}: {fact}" for fact in self._origin_facts(argument)}
        return facts | {f"{call.name}| {fact}" for fact in facts}

    def near_miss(self, call: ToolCall, rng: random.Random) -> ToolCall | None:
        """Return the call with one value replaced by another from the same field of a result, if there is one."""
        parsed = _parse(call.arguments)
        if not isinstance(parsed, dict) or not parsed:
            return None
        holder: Any = parsed
        place: Any = rng.choice(list(parsed))
        if isinstance(parsed[place], list) and parsed[place]:
            holder, place = parsed[place], rng.randrange(len(parsed[place]))
        words = _words(holder[place])
        keys = {found.key for _, found in self._find(words)}
        others = [
            found.value
            for result in self._results
            for other_words, fields in result.fields.items()
            for found in fields
            if found.key in keys and other_words != words
        ]
        if not others:
            return None
        holder[place] = rng.choice(others)
        return ToolCall(call.name, to_json(parsed))

    def _call_facts(self, call: ToolCall) -> Iterator[str]:
        """What came just before the call, and whether it was made before."""
        yield "call"
        yield f"after {self._last}"
        yield f"after role {self._last.split()[0]}"
        same_tool = [earlier for earlier in self._calls if earlier.call.name == call.name]
        yield f"tool failed last time: {same_tool[-1].failed if same_tool else None}"
        same_call = [earlier for earlier in same_tool if earlier.call == call]
        if same_call:
            yield f"made before, and failed: {same_call[-1].failed}"

    def _value_facts(self, call: ToolCall, argument: Argument, arguments: Sequence[Argument]) -> Iterator[str]:
        """Who gave the value and how lately, and whether the conversation is about its record."""
        yield f"shape {_shape(argument.value)}"
        ages = {role: self._age(role, argument.words) for role in ("user", "agent", "tool", "error", "system")}
        sources = [role for role, age in ages.items() if age is not None]
        yield f"from {sources}"
        if not {"user", "tool", "system"} & set(sources):
            yield "invented"
        for role in ("user", "agent", "tool"):
            age = ages[role]
            yield f"{role} age {None if age is None else bisect_left((0, 1, 2, 4, 8), age)}"
        for earlier in self._calls_with(argument):
            yield f"used by the same tool: {earlier.call.name == call.name}, which failed: {earlier.failed}"

        fields = [found for _, found in self._find(argument.words)]
        yield f"in a field: {bool(fields)}"
        if not fields:
            return
        keys = {found.key for found in fields}
        yield f"field named alike: {any(_name_parts(key) <= _name_parts(argument.name) for key in keys)}"
        used = {other.words for other in arguments}
        yield from self._description_facts(self._record_of(argument), used)
        for role in ("agent", "user"):
            left_out = any(key in keys and words not in used for words, key in self._just_named[role])
            yield f"{role} just named it: {argument.words in self._latest(role)}, and another of its kind: {left_out}"

    def _origin_facts(self, argument: Argument) -> Iterator[str]:
        """Which tools and fields the value has been through, and the state of its record."""
        yield "given"
        for earlier in self._calls_with(argument):
            yield f"used by {earlier.call.name}, which failed: {earlier.failed}"
        found_in = self._find(argument.words)
        for result, found in found_in:
            yield f"found in {result.tool} {found.record.kind} {found.key}"
        if found_in:
            yield from self._record_of(argument).states

    def _description_facts(self, record: Record, used: set[str]) -> Iterator[str]:
        """Whether recent messages describe this record, such as "the blue one", better than others of its list."""
        if len(record.siblings) < 2 or not record.values:
            return
        unused = [other for other in record.siblings[:100] if other is not record and not other.values & used]
        texts = {
            "agent": self._latest("agent"),
            "user": self._latest("user"),
            "any user message": self._latest("user", HISTORY_MESSAGES),
            "both lately": self._latest("user", 2) + self._latest("agent", 2),
        }
        for name, text in texts.items():
            mentions = [sum(value in text for value in each.values) for each in (record, *unused)]
            lead = mentions[0] - max(mentions[1:], default=0)
            yield f"{name} describes it, with a lead of {max(-2, min(2, lead))}"
            yield f"{name} describes {4 * mentions[0] // len(record.values)} quarters of it"

    def _joint_facts(self, call: ToolCall, arguments: Sequence[Argument]) -> Iterator[str]:
        """Whether values repeat, whether one result holds them together, and whether lists match."""
        in_results = {argument.words for argument in arguments if self._together(argument.words, argument.words)}
        for one, other in combinations(arguments, 2):
            if one.words == other.words:
                yield from ("repeated value", f"repeated value in {one.name} and {other.name}")
            elif one.name != other.name and {one.words, other.words} <= in_results:
                together = self._together(one.words, other.words)
                yield f"{one.name} and {other.name} in one result: {together}"
                if not together:
                    yield "values from different results"
        parsed = _parse(call.arguments)
        lists = [value for value in parsed.values() if isinstance(value, list)] if isinstance(parsed, dict) else []
        if lists:
            lengths = set(map(len, lists))
            yield f"lists of one length: {len(lengths) == 1}, the shortest {min(*lengths, 3)}"
        for first, second in combinations(lists[:4], 2):
            for one_item, other_item in islice(zip(first, second, strict=False), _MAX_VALUES):
                yield f"paired items in one result: {self._together(_words(one_item), _words(other_item))}"

    @cached_property
    def _just_named(self) -> dict[str, set[tuple[str, str]]]:
        """For the agent and the user, list the results' values that its last message names, each with its key."""
        named = {role: {f" {word} " for word in self._latest(role).split()} for role in ("agent", "user")}
        return {role: {(words, found.key) for words in named[role] for _, found in self._find(words)} for role in named}

    def _age(self, role: str, words: str) -> int | None:
        """Count the role's messages since it last said these words."""
        return next((age for age, text in enumerate(reversed(self._said[role])) if words in text), None)

    def _latest(self, role: str, count: int = 1) -> str:
        return "".join(self._said[role][-count:])[-_DESCRIBING_CHARACTERS:]

    def _find(self, words: str) -> list[tuple[Result, Field]]:
        return [(result, found) for result in self._results for found in result.fields.get(words, ())]

    def _together(self, words: str, other_words: str) -> bool:
        return any(words in result.fields and other_words in result.fields for result in self._results)

    def _record_of(self, argument: Argument) -> Record:
        """Return the fullest record that holds the value, in the newest result that does."""
        newest = next(result for result in reversed(self._results) if argument.words in result.fields)
        return max((found.record for found in newest.fields[argument.words]), key=lambda record: len(record.values))

    def _calls_with(self, argument: Argument) -> list[EarlierCall]:
        return [
            earlier
            for earlier in self._calls
            if any(used.words == argument.words for used in _arguments(earlier.call.arguments))
        ]


def _words(value: Any) -> str:
    """Write a value or a text as lower-case words between spaces, so that `in` finds whole words only."""
    text = normalise_numbers(str(value)[:_MAX_CHARACTERS]).casefold()
    return f" {' '.join(_WORD.findall(text))} "


_cached_words = lru_cache(2 * HISTORY_MESSAGES)(_words)


def _shortened(call: ToolCall) -> ToolCall:
    return call._replace(arguments=call.arguments[:_MAX_CHARACTERS])


def _parse(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return text


@lru_cache(2 * HISTORY_MESSAGES)
def _arguments(text: str) -> list[Argument]:
    def flatten(name: str, value: Any, depth: int) -> Iterator[Argument]:
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            for key in sorted(value):
                yield from flatten(key, value[key], depth + 1)
        elif isinstance(value, list) and depth < _MAX_DEPTH:
            for item in value:
                yield from flatten(name, item, depth + 1)
        elif not isinstance(value, dict | list):
            yield Argument(name, value, _words(value))

    return list(islice(flatten("", _parse(text), 0), _MAX_VALUES))


@lru_cache(HISTORY_MESSAGES)
def _read_result(content: str) -> dict[str, list[Field]]:
    """Index a tool's result by its values. One that is not JSON is a single value."""
    fields: dict[str, list[Field]] = defaultdict(list)

    def read(value: Any, key: str, parent: Record, siblings: list[Record] | None, depth: int) -> None:
        """`siblings` is None unless the value is one of a list, or of a table by id."""
        if depth > _MAX_DEPTH:
            return
        if isinstance(value, list):
            items: list[Record] = []
            for item in value:
                read(item, key, parent, items, depth + 1)
        elif isinstance(value, dict):
            record = Record(key, [] if siblings is None else siblings)
            record.siblings.append(record)
            by_id: list[Record] = []
            for name, item in value.items():
                if _ID.search(name):
                    fields[_words(name)].append(Field(key, name, record))
                    read(item, key, record, by_id, depth + 1)
                else:
                    read(item, name, record, None, depth + 1)
            # A part such as "options" describes the record around it.
            if siblings is None and parent.kind and len(parent.values) < _MAX_RECORD_VALUES:
                parent.values |= record.values
        else:
            words = _words(value)
            fields[words].append(Field(key, value, parent))
            if len(parent.values) < _MAX_RECORD_VALUES:
                parent.values.add(words)
            if _STATE.fullmatch(str(value)) and len(parent.states) < _MAX_RECORD_VALUES:
                parent.states.append(f"{key}={value}")

    read(_parse(content), "", Record("", []), None, 0)
    return dict(fields)


def _shape(value: Any) -> str:
    """Outline a value: "#W5490111" gives "#a0", and "mia_garcia_4516" gives "a_a_0"."""
    if not isinstance(value, str):
        return "number" if type(value) in (int, float) else str(value)
    letters_merged = re.sub(r"[^\W\d_]+(?: [^\W\d_]+)*", "a", value[:60])
    return re.sub(r"\d+", "0", letters_merged)[:8]


def _name_parts(name: str) -> set[str]:
    """Split "itemIds" and "item_id" alike."""
    return {part.lower().rstrip("s") for part in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
