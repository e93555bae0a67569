"""Messages in OpenAI, Anthropic and ShareGPT form, read as `Message` objects and written back."""

from functools import lru_cache
from typing import Any, NamedTuple

from pair_agent.dialogue import Dialogue, Message, Role, link_results
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.content import (
    CALLS,
    RESULTS,
    THOUGHTS,
    Content,
    Result,
    call_id,
    call_ids,
    error_mark,
    plain,
    read_calls,
    read_content,
    read_result,
    reads_as_error,
    without_thinking,
)
from pair_agent.logs.names import CALLERS, Roles, with_nested_fields
from pair_agent.logs.options import DEFAULTS, LogOptions
from pair_agent.logs.records import Origin, Record
from pair_agent.logs.transcripts import split_turns
from pair_agent.logs.values import (
    check_dialogue,
    clean,
    identifier,
    is_blank,
    listed,
    number,
    parse_cell,
    scalar,
    shown,
)

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking", "thinking_blocks")


class _MessageKeys(NamedTuple):
    """This says which keys of a message serve which purpose."""

    roles: tuple[str, ...]
    texts: tuple[str, ...]
    calls: tuple[str, ...]
    reward: str | None
    simple: bool
    """A role and a text, and nothing else to read: nearly every message."""


@lru_cache(maxsize=1024)
def _message_keys_of(
    keys: tuple[Any, ...], role_field: str | None, text_field: str | None, reward_field: str | None
) -> _MessageKeys:
    roles = names.find(keys, (*names.ROLE, "type"), role_field)
    texts = names.find(keys, (*names.TEXT, "refusal"), text_field)
    calls = names.find(keys, names.TOOL_CALLS)
    reward = names.first(keys, (), reward_field)
    return _MessageKeys(roles, texts, calls, reward, bool(roles) and len(texts) == 1 and not calls and reward is None)


class MessageReader:
    """A reader reads the messages of one source."""

    def __init__(self, options: LogOptions, origin: Origin) -> None:
        self.origin = origin
        self.roles = Roles(options, origin)
        self._fields = (options.role_field, options.text_field, options.turn_reward_field or "reward")
        self._row_fields = (options.role_field, options.text_field, options.turn_reward_field)
        self.label_fields = options.label_field
        self._paths = [path for path in (*self._fields, *self.label_fields) if path and "." in path]
        self._last_keys: _MessageKeys | None = None
        self._error_pattern = options.tool_error_pattern
        self.call_ids: dict[int, tuple[str, ...]] = {}
        """The ids of calls and results in the last dialogue or row, by the index of their message."""
        self.was_plain = False
        """Whether the last row was nothing but a role and a text."""

    def dialogue(self, raw: Any) -> list[Message]:
        """Read a list of messages, its JSON text, or a transcript."""
        raw = _message_list(parse_cell(raw))
        messages: list[Message] = []
        self.call_ids = {}
        if isinstance(raw, str):
            turns = split_turns(raw, self.roles, self.origin)
            messages = [self.spoken(role, text) for label, text in turns if (role := self.roles.of(label))]
            labels = {label for label, _ in turns}
        elif isinstance(raw, list | tuple):
            check_dialogue(len(raw))
            labels = set()
            for position, item in enumerate(raw, 1):
                try:
                    labels.add(self._read(item, self._fields, messages))
                except PairError as error:
                    raise type(error)(f"message {position}: {error}") from None
        else:
            raise PairError(f"expected a list of messages, found {shown(raw)}")
        check_dialogue(len(messages), sum([len(message.content) for message in messages]))
        self.roles.check_takeover(labels)
        if self.call_ids:
            link_results(messages, self.call_ids)
        return messages

    def row(self, row: Record | Message) -> tuple[str, list[Message]]:
        """Return a row's speaker and messages. The row's `reward` is the dialogue's, and not a turn's."""
        messages: list[Message] = []
        self.was_plain, self.call_ids = True, {}
        return self._read(row, self._row_fields, messages), messages

    def text(self, role: Role, content: Any) -> list[Message]:
        """Read content whose speaker is known from its place in the record."""
        return [] if is_blank(content) else self._messages(role, read_content(content, self.origin.padded), None, 0)

    def spoken(self, role: Role, text: str) -> Message:
        """Make a message of plain text."""
        text = clean(text)
        if role == "tool":
            return Message(role, text, is_error=reads_as_error(text, self._error_pattern))
        return Message(role, without_thinking(text) if role == "agent" else text)

    def _messages(self, role: Role, content: Content, reward: float | None, start: int) -> list[Message]:
        """Tool results are messages of their own: before the user's words that carry them, after the agent's calls."""
        entries: list[tuple[Message, tuple[str, ...]]] = []
        for text, mark, result_id in content.results:
            message = self.spoken("tool", text) if mark is None else Message("tool", text, is_error=mark)
            entries.append((message, (result_id,)))
        if content.text or content.calls or not entries:
            message = self.spoken(role, content.text)._replace(tool_calls=content.calls, reward=reward)
            entries.insert(0 if role == "agent" else len(entries), (message, content.call_ids))
        self.call_ids |= {index: ids for index, (_, ids) in enumerate(entries, start) if any(ids)}
        return [message for message, _ in entries]

    def labelled(self, message: Message, fields: Record) -> Message:
        """Return an agent message, with the labels that these fields give it. Classes ignore case."""
        if message.role != "agent":
            return message
        fields = with_nested_fields(fields, self._paths)
        values = {name: fields[key] for name in self.label_fields if (key := names.first(fields, (), name))}
        if nested := [name for name, value in values.items() if isinstance(value, list | dict)]:
            raise PairError(f"the label {shown(nested[0])} must be one value, not {shown(values[nested[0]])}")
        labels = [(name, identifier(value).casefold()) for name, value in values.items() if not is_blank(value)]
        return message._replace(labels=(*message.labels, *labels))

    def _read(self, raw: Any, fields: tuple[str | None, ...], out: list[Message]) -> str:
        """Append what one raw message holds to `out`, and return its speaker's label."""
        if type(raw) is not dict:
            if isinstance(raw, Message):
                out.append(raw)
                return raw.role
            if not isinstance(raw := plain(raw), dict):
                raise PairError(f"expected an object with a role and content, found {shown(raw)}")
        if self._paths:
            raw = with_nested_fields(raw, self._paths)
        shape = _message_keys_of(tuple(raw), *fields)
        if shape is not self._last_keys:
            self._remember(shape)
        if shape.simple and not self.label_fields:
            label, text = raw[shape.roles[0]], raw[shape.texts[0]]
            if type(label) is str and type(text) is str and "call" not in label.lower():
                role = self.roles.of(label)
                if role == "tool":
                    return self._read_in_full(raw, shape, out)
                if role:
                    out.append(self.spoken(role, text))
                return label
        return self._read_in_full(raw, shape, out)

    def _read_in_full(self, raw: Record, shape: _MessageKeys, out: list[Message]) -> str:
        self.was_plain = False
        if not shape.roles and (sides := names.exchange(raw)):
            out += self.text("user", raw[sides[0]]) + self.text("agent", raw[sides[1]])
            return ""
        if not shape.roles:
            raise PairError(f"no role among the fields {listed(raw)}. Name its field with --role-field")
        label = next((raw[key] for key in shape.roles if not is_blank(raw[key])), None)
        if isinstance(label, dict):  # an author such as {"role": "user", "name": ...}
            label = label.get(names.first(label, (*names.ROLE, "type")), label)
        label, padded = scalar(label), self.origin.padded
        if label == raw.get("type") and label in (*THOUGHTS, *CALLS, *RESULTS):  # an item of the Responses API
            out += self._messages("agent", read_content(raw, padded), None, len(out)) if label not in THOUGHTS else []
            return ""
        if (role := self.roles.of(label)) is None:
            return label
        if not shape.texts and not shape.calls and raw.keys().isdisjoint(_REASONING_FIELDS):
            raise PairError(f"no text among the fields {listed(raw)}. Name its field with --text-field")
        value = next((raw[key] for key in shape.texts if not is_blank(raw[key])), None)
        if role == "tool":
            content = Content("", results=(Result(read_result(value, padded), _own_mark(raw, value), call_id(raw)),))
        elif names.fold(label) in CALLERS:
            content = _call_in_text(value, padded)
        else:
            content = read_content(value, padded)
        calls = tuple(call for key in shape.calls for call in read_calls(raw[key], padded))
        reward = number(raw[shape.reward], self.origin.decimal_mark) if shape.reward and role == "agent" else None
        ids = tuple(name for key in shape.calls for name in call_ids(raw[key]))
        content = content._replace(calls=content.calls + calls, call_ids=content.call_ids + ids)
        found = self._messages(role, content, reward, len(out))
        if role == "tool" and isinstance(raw.get("calls_back"), int) and raw["calls_back"] > 0:
            found[0] = found[0]._replace(calls_back=raw["calls_back"])
        out += [self.labelled(message, raw) for message in found] if self.label_fields else found
        return label

    def _remember(self, shape: _MessageKeys) -> None:
        self._last_keys = shape
        for purpose, keys in (("role", shape.roles), ("text", shape.texts), ("turn reward", [shape.reward])):
            if keys and keys[0]:
                self.origin.fields.setdefault(purpose, keys[0])


def _message_list(raw: Any) -> Any:
    """Look inside `{"messages": [...]}`, and turn Arrow's object of lists into a list of objects."""
    if not isinstance(raw, dict):
        return raw
    if key := names.first(raw, names.MESSAGES):
        return parse_cell(raw[key])
    if all(isinstance(column, list) for column in raw.values()) and len(set(map(len, raw.values()))) == 1:
        return [dict(zip(raw, cells, strict=True)) for cells in zip(*raw.values(), strict=True)]
    return raw


def _call_in_text(value: Any, padded: bool) -> Content:
    """A model's malformed call is still what it did, so it stays as text."""
    try:
        return Content("", read_calls(value, padded))
    except PairError:
        return Content(read_result(value, padded))


def _own_mark(raw: Record, content: Any) -> bool | None:
    """A tool message's mark is on the message, or on the result that is its content."""
    parts = content if isinstance(content, list) else []
    holders = [raw, *(part for part in parts if isinstance(part, dict) and part.get("type") in RESULTS)]
    return next((mark for mark in map(error_mark, holders) if mark is not None), None)


def parse_messages(raw: Any) -> list[Message]:
    """Read a conversation so far: OpenAI, Anthropic or ShareGPT messages, SDK objects or `Message` objects."""
    if not isinstance(raw := parse_cell(raw), list | tuple):
        raise PairError(f"expected a list of messages, found {shown(raw)}")
    return MessageReader(DEFAULTS, Origin("messages")).dialogue(raw)


def parse_candidate(raw: Any) -> Message:
    """Read one possible reply: a string, or an assistant message that may have tool calls and null content."""
    if isinstance(raw, str):
        return Message("agent", without_thinking(clean(raw)))
    raw = plain(raw)
    if not isinstance(raw, dict | Message):
        raise PairError(f"a candidate must be a string or an assistant message, not {shown(raw)}")
    if isinstance(raw, dict) and not names.find(raw, (*names.ROLE, "type")):
        raw = {"role": "assistant", **raw}
    _, messages = MessageReader(DEFAULTS, Origin("candidate")).row(raw)
    if not messages or messages[0].role != "agent":
        raise PairError(f"a candidate must be an assistant message, not {shown(raw)}")
    return messages[0]


def to_record(dialogue: Dialogue) -> Record:
    """Return the dialogue in OpenAI log form, which reads back equal."""
    known = {"id": dialogue.id, "group": dialogue.group, "reward": dialogue.outcome}
    record: Record = {name: value for name, value in known.items() if value is not None}
    record["messages"] = [to_openai(message) for message in dialogue.messages]
    return record


def to_openai(message: Message) -> Record:
    raw: Record = {"role": "assistant" if message.role == "agent" else message.role, "content": message.content}
    if message.tool_calls:
        raw["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in message.tool_calls]
    if message.reward is not None:
        raw["reward"] = message.reward
    if message.role == "tool" and message.is_error != reads_as_error(message.content):
        raw["is_error"] = message.is_error
    if message.calls_back:
        raw["calls_back"] = message.calls_back
    return dict(message.labels) | raw
