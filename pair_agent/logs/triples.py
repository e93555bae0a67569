"""Rows of (prefix, action, advantage), chained back into the dialogues that they were cut from."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64, xxh3_64_intdigest

from pair_agent.dialogue import Dialogue, Message, Record, ToolCall, answered_calls
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.corpus import SPLITS, Entry
from pair_agent.logs.layout import Layout
from pair_agent.logs.messages import MessageReader, parse_candidate
from pair_agent.logs.transcripts import RENDERED, opens_with_speaker, split_rendered
from pair_agent.logs.values import (
    check_dialogue,
    from_json,
    grouped,
    identifier,
    missing,
    number,
    parse_cell,
    scalar,
    shown,
)
from pair_agent.logs.writing import Spool, pack, unpack

_SPLIT_NAMES = {name: name for name in SPLITS} | dict.fromkeys(("val", "valid", "dev", "eval"), "validation")
_SPLIT_NAMES |= {"training": "train", "testing": "test"}
_CALL = re.compile(r"([\w.:/-]+)\((\{.*\})\)")


class _Triple(NamedTuple):
    length: int
    key: int
    """A hash of the dialogue's id and split, the prefix and the action."""
    advantage: float | None
    labels: tuple[tuple[str, str], ...]
    failed_calls: list[int] | None
    """Which of the action's calls failed. None where the file does not say, and the results' texts decide."""


class TripleChainer:
    """The longest rows become dialogues, and each takes in the rows that are its earlier turns.

    So the rows' order does not matter, and the work is linear in the size of the file.
    """

    def __init__(self) -> None:
        self._spool = Spool()
        self._triples: list[_Triple] = []
        self._last: tuple[str, list[Any], list[bytes]] = ("", [], [])

    def add(self, where: str, record: Record, layout: Layout, reader: MessageReader) -> None:
        prefix, action = (record[key] for key in layout.body)
        action = _with_calls(parse_candidate(action if isinstance(action, dict) else scalar(action)))
        packed, pieces = self._read_prefix(prefix, reader)
        check_dialogue(len(packed) + 1)
        name, group = (identifier(record[key]) if key else "" for key in (layout.id, layout.group))
        split = _read_split(record[layout.split] if layout.split else None)
        advantage = number(record[layout.advantage], reader.origin.decimal_mark) if layout.advantage else None
        if not layout.advantage:
            reader.origin.note("The triples have no `advantage` column, so they teach the fit only.")
        failed = _read_failed_calls(record.get("failed_calls"))
        key = xxh3_64_intdigest(b"".join([orjson.dumps((name, group, split)), *pieces, _bytes(action)]))
        self._spool.append((where, name, group, split, packed + pack([action])))
        labels = reader.labelled(action, record).labels
        self._triples.append(_Triple(len(packed) + 1, key, advantage, labels, failed))

    def _read_prefix(self, prefix: Any, reader: MessageReader) -> tuple[list[Any], list[bytes]]:
        """Return packed messages and their bytes. Most prefixes extend the one before, and only the rest is parsed."""
        last, packed, pieces = self._last
        rendered = isinstance(prefix, str) and RENDERED.match(prefix)
        if rendered and last and prefix.startswith(f"{last} [") and RENDERED.match(prefix, len(last)):
            check_dialogue(0, len(prefix))
            messages = _parse_prefix(prefix[len(last) + 1 :], reader)
        else:
            messages, packed, pieces = _parse_prefix(prefix, reader), [], []
        self._last = (prefix if rendered else "", packed + pack(messages), [*pieces, *map(_bytes, messages)])
        return self._last[1:]

    def finish(self) -> Iterator[Entry]:
        waiting = grouped(reversed(range(len(self._triples))), lambda index: self._triples[index].key)
        chains = []
        for index in sorted(range(len(self._triples)), key=lambda index: -self._triples[index].length):
            if waiting[self._triples[index].key][-1:] == [index]:
                chains.append((index, *self._chain(index, waiting)))
        # Without ids, a dialogue that ends at a prefix at which another has an action is a branch of that other.
        branch_points = {prefixes[-1] for _, _, prefixes in chains if prefixes}
        for index, taken, prefixes in chains:
            where, name, group, split, packed = self._spool[index]
            messages = _marked(list(unpack(packed)), {turn: self._triples[row] for turn, row in taken.items()})
            ties = branch_points.intersection(prefixes)
            yield Entry(Dialogue(name, messages, None, group or None), where, min(taken.values()), (), ties, split)

    def _chain(self, index: int, waiting: dict[int, list[int]]) -> tuple[dict[int, int], list[int]]:
        """Return the row from which each action of this dialogue comes, and the hashes of those rows' prefixes."""
        _, name, group, split, packed = self._spool[index]
        running, text = xxh3_64(orjson.dumps((name, group, split))), xxh3_64()
        taken, prefixes, user_spoke = {}, [], False
        for turn, message in enumerate(unpack(packed)):
            running.update(data := _bytes(message))
            if message.role == "agent" and (rows := waiting.get(running.intdigest())):
                taken[turn] = rows.pop()
                if user_spoke and not name:
                    prefixes.append(text.intdigest())
            text.update(data)
            user_spoke = user_spoke or message.role == "user"
        return taken, prefixes


def _bytes(message: Message) -> bytes:
    return orjson.dumps((message.role, message.text))


def _parse_prefix(prefix: Any, reader: MessageReader) -> list[Message]:
    if isinstance(prefix, list | tuple):
        return reader.dialogue(prefix)
    text = scalar(prefix)
    check_dialogue(0, len(text))
    if not RENDERED.match(text) and (text.lstrip().startswith('[{"') or opens_with_speaker(text, reader.roles)):
        return reader.dialogue(text)
    return [_with_calls(reader.spoken(role, content)) for role, content in split_rendered(text)]  # type: ignore[arg-type]


def _with_calls(message: Message) -> Message:
    """Turn the last lines of an action's text, where they are `name({...})`, back into tool calls."""
    if message.role != "agent" or message.tool_calls or not message.content.endswith("})"):
        return message
    lines = message.content.split("\n")
    calls: list[ToolCall] = []
    while lines and (call := _CALL.fullmatch(lines[-1])):
        try:
            from_json(call[2])
        except ValueError:
            break
        calls.append(ToolCall(call[1], call[2]))
        lines.pop()
    return message._replace(content="\n".join(lines), tool_calls=tuple(reversed(calls)))


def _read_failed_calls(value: Any) -> list[int] | None:
    value = parse_cell(value)
    if missing(value):
        return None
    if not isinstance(value, list) or not all(type(index) is int for index in value):
        raise PairError(f"`failed_calls` must list positions among the action's calls, such as [0], not {shown(value)}")
    return value


def _marked(messages: list[Message], triples: dict[int, _Triple]) -> tuple[Message, ...]:
    """Give each action what its row says, and mark the failed calls' results. Other agent messages are context."""
    for turn, message in enumerate(messages):
        if turn in triples:
            messages[turn] = message._replace(advantage=triples[turn].advantage, labels=triples[turn].labels)
        elif message.role == "agent":
            messages[turn] = message._replace(context=True)
    if triples[len(messages) - 1].failed_calls:  # no prefix shows the last action's results, so empty ones stand in
        messages += [Message("tool", "")] * len(messages[-1].tool_calls)
    for result, (caller, call) in answered_calls(messages).items():
        if caller in triples and (failed := triples[caller].failed_calls) is not None:
            messages[result] = messages[result]._replace(is_error=call in failed)
    return tuple(messages)


def _read_split(value: Any) -> str:
    if missing(value):
        return ""
    if (name := names.fold(scalar(value)[:100])) not in _SPLIT_NAMES:
        raise PairError(f"the split {shown(value)} is not train, validation or test")
    return _SPLIT_NAMES[name]
