"""Which form a record has, which of its fields serves which purpose, and the messages in those fields."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

from pair_agent.dialogue import Message, Record
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.bodies import api_replies, at, filled
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import BadRecord, Origin, RecordStream, peek
from pair_agent.logs.values import (
    COMPARISONS,
    AmbiguousError,
    check_dialogue,
    identifier,
    is_blank,
    listed,
    missing,
    number,
    parse_cell,
    shown,
)

Form = Literal["dialogue", "message", "exchange", "triple", "call"]
_IDS = (*names.MAIN_ID, *names.OTHER_ID)
_OF_A_MESSAGE = (
    *(*names.ROLE, *names.TEXT, *names.TOOL_CALLS, *names.TIME, *names.OUTCOME),
    *("name", "type", "tool_call_id", "refusal", "annotations", "audio", "weight"),
)
_SPAN_MARKS = (
    *(("run_type",), ("span_kind",), ("span_id",), ("context.span_id",), ("schema_type",), ("traces",)),
    *(("resource_spans",), ("resource_logs",), ("observation_id",), ("parent_observation_id",)),
    *(("trace_id", "start_time"), ("attributes", "start_time"), ("attributes", "context"), ("trace", "observations")),
    *(("input", "output", mark) for mark in ("observations", "project_id", "trace_id")),
    ("input", "output", "session_id", "tags"),
)
"""A record that has all the fields of one entry comes from a tracing tool."""
_CONDITION = re.compile(r"(?P<field>[^<>=!]+)(?P<operator>[<>!=]?=|[<>])(?P<wanted>.*)", re.DOTALL)


class FieldFlags(NamedTuple):
    """These are the options that name fields, in a form that can key a cache."""

    messages_field: str | None
    response_field: str | None
    id_field: str | None
    group_field: str | None
    model_field: str | None
    role_field: str | None
    text_field: str | None
    turn_field: str | None
    time_field: str | None
    outcome_field: str | None
    turn_reward_field: str | None

    @classmethod
    def of(cls, options: LogOptions) -> "FieldFlags":
        return cls(*(getattr(options, name) for name in cls._fields))


class Layout(NamedTuple):
    form: Form
    body: tuple[str, ...]
    """By form: the fields that may hold the messages; role and text; the two sides; prefix and action."""
    id: str | None
    group: str | None
    outcomes: tuple[str, ...]
    system: str | None = None
    turn: str | None = None
    times: tuple[str, ...] = ()
    """One column, or a date column and a time column."""
    turn_reward: str | None = None
    tools: str | None = None
    may_name_model: bool = False
    message_id: str | None = None
    advantage: str | None = None
    split: str | None = None
    only_a_message: bool = False
    """No field could be a dialogue's id under an unusual name."""

    def describe(self, origin: Origin) -> None:
        body = {"message": None, "dialogue": self.body[0]}.get(self.form, " + ".join(self.body))
        purposes = {"messages": body, "id": self.id, "group": self.group, "system": self.system, "turn": self.turn}
        purposes |= {"time": " + ".join(self.times), "turn reward": self.turn_reward}
        purposes |= {"advantage": self.advantage, "split": self.split}
        purposes["tools"] = self.tools
        origin.forms.add(self.form)
        origin.fields.update({purpose: key for purpose, key in purposes.items() if key})


def layout_of(record: Record, flags: FieldFlags) -> Layout:
    keys = tuple(record)
    lists = _message_keys(keys)
    return _layout(keys, flags, bool(lists) and any(isinstance(record[key], list) for key in lists))


@lru_cache(maxsize=1024)
def _message_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    return names.find(keys, names.MESSAGES)


@lru_cache(maxsize=1024)
def _layout(keys: tuple[str, ...], flags: FieldFlags, has_list: bool) -> Layout:
    form, body = _form(keys, flags, has_list)
    rest = [key for key in keys if key not in body or form == "dialogue"]
    reward = names.first(rest, (), flags.turn_reward_field)
    outcomes = tuple(key for key in names.find(rest, names.OUTCOME, flags.outcome_field) if key != reward)
    group = names.first(rest, names.GROUP, flags.group_field)
    layout = Layout(form, body, id_key(rest, flags.id_field, form), group, outcomes, turn_reward=reward)
    layout = layout._replace(may_name_model=bool(names.find(rest, (*names.MODEL, "metadata"), flags.model_field)))
    if form == "triple":
        return layout._replace(advantage=names.first(rest, ["advantage"]), split=names.first(rest, ["split"]))
    if form == "dialogue":
        if "requester_id" in keys and not flags.group_field:  # a ticket's `group_id` is the team that answered it
            layout = layout._replace(group=None)
        return layout._replace(system=names.first(rest, names.SYSTEM), tools=names.first(rest, names.TOOLS))
    times = _time_keys(rest, flags)
    return layout._replace(
        system=names.first(rest, names.SYSTEM) if form == "exchange" else None,
        turn=names.first(rest, names.TURN, flags.turn_field) if flags.turn_field or not flags.time_field else None,
        times=times,
        message_id=names.first(rest, names.MESSAGE_ID),
        only_a_message=set(rest) <= {*names.find(rest, _OF_A_MESSAGE), *times, *outcomes, reward},
    )


def _time_keys(keys: list[str], flags: FieldFlags) -> tuple[str, ...]:
    if sure := names.find(keys, names.SURE_TIME, flags.time_field):
        return sure[:1]
    found, day = names.find(keys, names.TIME, flags.time_field), names.find(keys, ["date"])[:1]
    rivals = tuple(key for key in found if key not in day)
    if len(rivals) > 1 and not names.find(keys, names.TURN, flags.turn_field):
        raise AmbiguousError(f"any of {listed(rivals)} may order the rows. Choose one with --time-field")
    return day + found[:1] if found and names.fold(found[0]) == "time" else found[:1]


def _form(keys: tuple[str, ...], flags: FieldFlags, has_list: bool) -> tuple[Form, tuple[str, ...]]:
    messages = names.find(keys, names.MESSAGES, flags.messages_field)
    if messages and (has_list or flags.messages_field):
        return "dialogue", messages
    if not flags.messages_field:
        if len(triple := names.find(keys, ["prefix", "action"])) == 2:
            return "triple", triple
        roles, texts = names.find(keys, names.ROLE, flags.role_field), names.find(keys, names.TEXT, flags.text_field)
        if roles and len(texts) > 1:
            raise AmbiguousError(f"any of {listed(texts)} may hold the text. Choose one with --text-field")
        if roles and (texts or names.find(keys, names.TOOL_CALLS)):
            return "message", (roles[0], *texts)
        if not messages and (sides := names.exchange(keys)):
            return "exchange", _with_instruction(keys, sides)
        if not roles and (transcript := messages + texts):
            return "dialogue", transcript
        if messages and names.fold(messages[0]) not in names.ROW_ID:
            return "dialogue", messages
    raise PairError(
        f"found no messages among the fields {listed(keys)}. Name the field that holds them with --messages-field or, "
        "if each row is one message, its columns with --id-field, --role-field and --text-field"
    )


def _with_instruction(keys: tuple[str, ...], sides: tuple[str, ...]) -> tuple[str, ...]:
    """In instruction data, the user's message is the `instruction` followed by its `input` or `context`."""
    instruction = names.find(keys, ["instruction"])[:1]
    if not instruction:
        return sides
    return *dict.fromkeys([*instruction, *names.find(keys, ["context", "input"]), sides[0]]), sides[1]


@lru_cache(maxsize=1024)
def is_span(keys: tuple[Any, ...], flags: FieldFlags) -> bool:
    """Tell whether a record with these keys comes from a tracing tool, and is no dialogue or message itself."""
    is_message = names.find(keys, names.ROLE, flags.role_field) and names.find(keys, names.TEXT, flags.text_field)
    if is_message or _message_keys(keys) or len(names.find(keys, ["prefix", "action"])) == 2:
        return False
    if any(str(key).startswith(("gen_ai.", "attributes.gen_ai", "llm.input", "attributes.llm")) for key in keys):
        return True
    return any(len(names.find(keys, marks)) >= len(marks) for marks in _SPAN_MARKS)


def id_key(keys: Any, flag: str | None, form: Form) -> str | None:
    if flag:
        return names.first(keys, (), flag)
    if form in ("dialogue", "triple"):
        return names.first(keys, (*names.MAIN_ID, *names.OTHER_ID[:2], "id", *names.OTHER_ID[2:]))
    if main := names.first(keys, names.MAIN_ID):
        return main
    others = names.find(keys, names.OTHER_ID) or names.find(keys, names.ROW_ID)
    if len(others) > 1:
        raise AmbiguousError(f"any of {listed(others)} may identify the dialogue. Choose one with --id-field")
    return others[0] if others else names.first(keys, ["id"])


def first_filled(record: Record, keys: tuple[str, ...]) -> Any:
    """Return the first of these fields that could hold messages: `turns` may be a count, and `chat` an id."""
    values = [record[key] for key in keys if not is_blank(record[key])] or [None]
    value = next((v for v in values if isinstance(v, list | dict) or (isinstance(v, str) and ":" in v)), values[0])
    if is_blank(value):
        raise PairError(f"the field {shown(keys[0])} is empty")
    return value


def unwrap(scan: RecordStream, flags: FieldFlags) -> RecordStream:
    """A file that is one JSON object around all its records, such as `{"data": [...]}`, gives those records."""
    top, scan = peek(scan, 1)
    if not top or not isinstance(top[0][1], dict) or not (inner := list(_inner_records(*top[0], flags))):
        yield from scan
        return
    yield from inner
    next(scan)
    for where, record in scan:  # pages of one export, or one page a line
        yield from (isinstance(record, dict) and list(_inner_records(where, record, flags))) or [(where, record)]


def _inner_records(where: str, wrapper: Record, flags: FieldFlags) -> Iterator[tuple[str, Any]]:
    where = where.removesuffix(", record 1")
    own = _layout_if_any(wrapper, flags)
    if own is None and len(wrapper) > 1 and all(_is_dialogue(item, flags) for item in islice(wrapper.values(), 2)):
        for key, item in wrapper.items():
            yield f"{where}, key {shown(key)}", {"id": key} | (item if isinstance(item, dict) else {"messages": item})
        return
    for key, items in wrapper.items():
        if not isinstance(items, list) or not items or (inner := _layout_if_any(items[0], flags)) is None:
            continue
        if inner.form == "dialogue" and not _message_keys(inner.body) and not _is_transcript(items[0], inner):
            continue
        if (own is None and inner.form != "message") or (
            (own is None or key in own.body) and _are_several_dialogues(items, inner, flags)
        ):
            for position, item in enumerate(items, 1):
                record = item if isinstance(item, dict) else BadRecord(f"expected a JSON object, found {shown(item)}")
                yield f"{where}, item {position} of {shown(key)}", record


def _is_transcript(record: Record, layout: Layout) -> bool:
    """Tell whether a lone text field holds a whole dialogue, and not one message whose role has an unusual name."""
    return any(isinstance(record[key], list | dict) or ":" in str(record[key])[:200] for key in layout.body)


def _is_dialogue(value: Any, flags: FieldFlags) -> bool:
    if not isinstance(value, list):
        return _layout_if_any(value, flags) is not None
    layout = _layout_if_any(value[0], flags) if value else None
    return layout is not None and layout.form == "message" and not _are_several_dialogues(value, layout, flags)


def _layout_if_any(item: Any, flags: FieldFlags) -> Layout | None:
    if isinstance(item, dict) and is_span(tuple(item), flags):
        return Layout("call", (), None, None, ())
    try:
        return layout_of(item, flags) if isinstance(item, dict) else None
    except PairError:
        return None


def _are_several_dialogues(items: list[Any], layout: Layout, flags: FieldFlags) -> bool:
    """Tell whether a list called `messages` or `conversations` is a whole export, and not one dialogue's turns."""
    if layout.form == "dialogue":
        return bool(_message_keys(layout.body))
    if layout.form in ("triple", "call") or (layout.form == "exchange" and layout.outcomes):
        return True
    key = names.first(items[0], (*_IDS, *names.ROW_ID), flags.id_field)
    return key is not None and len({repr(item.get(key)) for item in items if isinstance(item, dict)}) > 1


class RecordFilter:
    """A filter keeps the records for which every condition of --where holds."""

    def __init__(self, conditions: Iterable[str]) -> None:
        self.conditions: dict[str, tuple[str, str, str]] = {}
        """Each condition's field, operator and value, by how it was written."""
        self.found: set[str] = set()
        """The conditions whose field some record had."""
        for text in conditions:
            match = _CONDITION.fullmatch(text)
            if match is None or (match["operator"] in COMPARISONS and _as_number(match["wanted"]) is None):
                raise PairError(f"--where {shown(text)}: write FIELD=VALUE, FIELD!=VALUE, or a limit such as score>=4.")
            self.conditions[text] = (match["field"].strip(), match["operator"], match["wanted"])

    def keeps(self, record: Record) -> bool:
        verdicts = [self._holds(text, record) for text in self.conditions]  # all of them, to note their fields
        return all(verdicts)

    def _holds(self, text: str, record: Record) -> bool:
        field, operator, wanted = self.conditions[text]
        record = names.with_nested_fields(record, [field])
        key = names.first(record, (), field) or names.first(record, (), f"attributes.{field}")
        if key:
            self.found.add(text)
        value = record[key] if key else None
        if operator in COMPARISONS:
            amount, limit = _as_number(value), _as_number(wanted)
            return amount is not None and limit is not None and COMPARISONS[operator](amount, limit)
        values = value if isinstance(value, list) else [value]
        choices = {identifier(choice).casefold() for choice in wanted.split("|")}
        is_equal = any(identifier(item).casefold() in choices for item in values)
        return is_equal != (operator == "!=")


def _as_number(value: Any) -> float | None:
    try:
        return number(value, "point")
    except PairError:
        return None


def read_model(record: Record, flag: str | None, origin: Origin, *holders: Any) -> str | None:
    """Return the name of the agent's model, from a record, its metadata, or the further objects given."""
    if flag == "none":
        return None
    for holder in (record,) if flag else (record, record.get("metadata"), *holders):
        holder = parse_cell(holder)
        for key in names.find(holder, names.MODEL, flag) if isinstance(holder, dict) else ():
            if isinstance(holder[key], str | int | float) and not missing(holder[key]):
                origin.fields.setdefault("model", key)
                return identifier(holder[key])
    return None


def read_dialogue(record: Record, layout: Layout, reader: MessageReader) -> list[Message]:
    """Read the messages of a record that is a whole dialogue or an exchange, with their rewards and labels."""
    if layout.form == "exchange":
        messages = _read_exchange(record, layout, reader)
    else:
        messages = reader.dialogue(_with_roles(first_filled(record, layout.body), record))
    if messages and layout.system and messages[0].role != "system":
        messages = read_system(record[layout.system], reader) + messages
    check_dialogue(len(messages))
    return with_labels(with_rewards(messages, record, layout.turn_reward, reader.origin), record, reader)


def read_system(value: Any, reader: MessageReader) -> list[Message]:
    """Read a system prompt that stands beside the messages: a text, a list of parts, or an object with parts."""
    parsed = parse_cell(value)
    if isinstance(parsed, dict):
        parsed = filled(parsed, ("parts", "content", "text"))
    if isinstance(parsed, list) and at(parsed, 0, "role"):
        return reader.dialogue(parsed)
    if isinstance(value, str) and not (isinstance(parsed, list) and isinstance(at(parsed, 0), dict)):
        parsed = value
    return reader.text("system", parsed) if isinstance(parsed, str | list) and parsed else []


def _read_exchange(record: Record, layout: Layout, reader: MessageReader) -> list[Message]:
    *asked, answer = (record[key] for key in layout.body)
    parts = [message for part in asked for message in reader.text("user", part)]
    if len(parts) > 1:
        parts = [reader.spoken("user", "\n\n".join(part.content for part in parts))]
    replies = api_replies(answer)
    if replies is None:
        return parts + reader.text("agent", answer)
    return parts + reader.dialogue(replies[0] if replies else [])


def _with_roles(comments: Any, ticket: Record) -> Any:
    """Give roles to a ticket's comments, which name only their authors. Its requester and those copied in are users."""
    if "requester_id" not in ticket or not isinstance(comments := parse_cell(comments), list):
        return comments
    copied = [parse_cell(ticket.get(key)) for key in ("collaborator_ids", "email_cc_ids")]
    users = [ticket["requester_id"], *(user for ids in copied if isinstance(ids, list) for user in ids)]
    customers = set(map(identifier, users)) - {identifier(ticket.get("assignee_id"))}
    named = []
    for comment in comments:
        if isinstance(comment, dict) and not names.find(comment, names.ROLE):
            author = identifier(filled(comment, ("author_id", "user_id")))
            comment = comment | {"role": "user" if author in customers else "agent"} if author else comment
        named.append(comment)
    return named


def with_rewards(messages: list[Message], record: Record, key: str | None, origin: Origin) -> list[Message]:
    for index, reward in _per_action_values(messages, record, key, "rewards"):
        messages[index] = messages[index]._replace(reward=number(reward, origin.decimal_mark))
    return messages


def with_labels(messages: list[Message], record: Record, reader: MessageReader) -> list[Message]:
    for name in reader.label_fields:
        for index, label in _per_action_values(messages, record, names.first(record, (), name), "labels"):
            messages[index] = reader.labelled(messages[index], {name: label})
    return messages


def _per_action_values(messages: list[Message], record: Record, key: str | None, what: str) -> list[tuple[int, Any]]:
    """Pair each agent turn with its value, from a list that has one for each agent turn or for each message."""
    if not key or is_blank(values := parse_cell(record[key])):
        return []
    values = values if isinstance(values, list) else [values]
    actions = [index for index, message in enumerate(messages) if message.role == "agent"]
    if len(values) == len(messages):
        values = [values[index] for index in actions]
    if len(values) != len(actions):
        raise PairError(f"{shown(key)} has {len(values)} {what} for {len(actions)} agent turns")
    return list(zip(actions, values, strict=True))
