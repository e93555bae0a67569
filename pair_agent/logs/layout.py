"""Which form a record has, which of its fields serves which purpose, and the messages in those fields."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

from pair_agent.dialogue import Message, Record
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.bodies import api_replies, filled
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.names import at
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import BadRecord, Origin, RecordStream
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
Shape = tuple[tuple[str, ...], bool]
"""This is a record's keys, and whether one that usually holds messages holds a list."""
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

    @property
    def is_row(self) -> bool:
        """A message is a piece of a dialogue, and so is an exchange whose id names one."""
        if self.form != "exchange":
            return self.form == "message"
        return self.id is not None and (names.fold(self.id) != "id" or bool(self.turn))

    def describe(self, origin: Origin) -> None:
        body = {"message": None, "dialogue": self.body[0]}.get(self.form, " + ".join(self.body))
        purposes = {"messages": body, "id": self.id, "group": self.group, "system": self.system, "turn": self.turn}
        purposes |= {"time": " + ".join(self.times), "turn reward": self.turn_reward}
        purposes |= {"advantage": self.advantage, "split": self.split, "tools": self.tools}
        origin.forms.add(self.form)
        origin.fields.update({purpose: key for purpose, key in purposes.items() if key})


def shape_of(record: Record) -> Shape:
    keys = tuple(record)
    return keys, any(isinstance(record[key], list) for key in _message_keys(keys))


@lru_cache(maxsize=1024)
def _message_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    return names.find(keys, names.MESSAGES)


def find_layout(shape: Shape, options: LogOptions) -> Layout:
    """Work out the layout of all records of one shape."""
    keys, has_list = shape
    form, body = _form(keys, options, has_list)
    rest = [key for key in keys if key not in body or form == "dialogue"]
    reward, outcomes = names.first(rest, (), options.turn_reward_field), outcome_keys(rest, options)
    group = names.first(rest, names.GROUP, options.group_field)
    layout = Layout(form, body, id_key(rest, options.id_field, form), group, outcomes, turn_reward=reward)
    layout = layout._replace(may_name_model=bool(names.find(rest, (*names.MODEL, "metadata"), options.model_field)))
    if form == "triple":
        return layout._replace(advantage=names.first(rest, ["advantage"]), split=names.first(rest, ["split"]))
    if form == "dialogue":
        if "requester_id" in keys and not options.group_field:  # a ticket's `group_id` is the team that answered it
            layout = layout._replace(group=None)
        return layout._replace(system=names.first(rest, names.SYSTEM), tools=names.first(rest, names.TOOLS))
    times = _time_keys(rest, options)
    return layout._replace(
        system=names.first(rest, names.SYSTEM) if form == "exchange" else None,
        turn=names.first(rest, names.TURN, options.turn_field)
        if options.turn_field or not options.time_field
        else None,
        times=times,
        message_id=names.first(rest, names.MESSAGE_ID),
        only_a_message=set(rest) <= {*names.find(rest, _OF_A_MESSAGE), *times, *outcomes, reward},
    )


def outcome_keys(keys: Collection[str], options: LogOptions) -> tuple[str, ...]:
    rewards = names.find(keys, (), options.turn_reward_field)
    return tuple(key for key in names.find(keys, names.OUTCOME, options.outcome_field) if key not in rewards)


def _time_keys(keys: list[str], options: LogOptions) -> tuple[str, ...]:
    if sure := names.find(keys, names.SURE_TIME, options.time_field):
        return sure[:1]
    found, day = names.find(keys, names.TIME, options.time_field), names.find(keys, ["date"])[:1]
    rivals = tuple(key for key in found if key not in day)
    if len(rivals) > 1 and not names.find(keys, names.TURN, options.turn_field):
        raise AmbiguousError(f"any of {listed(rivals)} may order the rows. Choose one with --time-field")
    return day + found[:1] if found and names.fold(found[0]) == "time" else found[:1]


def _form(keys: tuple[str, ...], options: LogOptions, has_list: bool) -> tuple[Form, tuple[str, ...]]:
    messages = names.find(keys, names.MESSAGES, options.messages_field)
    if messages and (has_list or options.messages_field):
        return "dialogue", messages
    if not options.messages_field:
        if len(triple := names.find(keys, ["prefix", "action"])) == 2:
            return "triple", triple
        roles, texts = (
            names.find(keys, names.ROLE, options.role_field),
            names.find(keys, names.TEXT, options.text_field),
        )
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


def is_span(keys: tuple[Any, ...], options: LogOptions) -> bool:
    """Tell whether a record with these keys comes from a tracing tool, and is no dialogue or message itself."""
    is_message = names.find(keys, names.ROLE, options.role_field) and names.find(keys, names.TEXT, options.text_field)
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


def _first_filled(record: Record, keys: tuple[str, ...]) -> Any:
    """Return the first of these fields that could hold messages: `turns` may be a count, and `chat` an id."""
    if type(record[keys[0]]) is list:
        return record[keys[0]]
    values = [record[key] for key in keys if not is_blank(record[key])] or [None]
    value = next((v for v in values if isinstance(v, list | dict) or (isinstance(v, str) and ":" in v)), values[0])
    if is_blank(value):
        raise PairError(f"the field {shown(keys[0])} is empty")
    return value


def unwrap(scan: RecordStream, options: LogOptions) -> RecordStream:
    """A file that is one JSON object around all its records, such as `{"data": [...]}`, gives those records."""
    for index, (where, record) in enumerate(scan):  # pages of one export, or one page a line
        inner = list(_inner_records(where, record, options)) if isinstance(record, dict) else []
        yield from inner or [(where, record)]
        if index == 0 and not inner:
            break
    yield from scan


def _inner_records(where: str, wrapper: Record, options: LogOptions) -> Iterator[tuple[str, Any]]:
    where = where.removesuffix(", record 1")
    own = _layout_if_any(wrapper, options)
    if own is None and len(wrapper) > 1 and all(_is_dialogue(item, options) for item in islice(wrapper.values(), 2)):
        for key, item in wrapper.items():
            yield f"{where}, key {shown(key)}", {"id": key} | (item if isinstance(item, dict) else {"messages": item})
        return
    for key, items in wrapper.items():
        if not isinstance(items, list) or not items or (inner := _layout_if_any(items[0], options)) is None:
            continue
        if inner.form == "dialogue" and not _message_keys(inner.body) and not _is_transcript(items[0], inner):
            continue
        if (own is None and inner.form != "message") or (
            (own is None or key in own.body) and _are_several_dialogues(items, inner, options)
        ):
            for position, item in enumerate(items, 1):
                record = item if isinstance(item, dict) else BadRecord(f"expected a JSON object, found {shown(item)}")
                yield f"{where}, item {position} of {shown(key)}", record


def _is_transcript(record: Record, layout: Layout) -> bool:
    """Tell whether a lone text field holds a whole dialogue, and not one message whose role has an unusual name."""
    return any(isinstance(record[key], list | dict) or ":" in str(record[key])[:200] for key in layout.body)


def _is_dialogue(value: Any, options: LogOptions) -> bool:
    if not isinstance(value, list):
        return _layout_if_any(value, options) is not None
    layout = _layout_if_any(value[0], options) if value else None
    return layout is not None and layout.form == "message" and not _are_several_dialogues(value, layout, options)


def _layout_if_any(item: Any, options: LogOptions) -> Layout | None:
    if isinstance(item, dict) and is_span(tuple(item), options):
        return Layout("call", (), None, None, ())
    try:
        return find_layout(shape_of(item), options) if isinstance(item, dict) else None
    except PairError:
        return None


def _are_several_dialogues(items: list[Any], layout: Layout, options: LogOptions) -> bool:
    """Tell whether a list called `messages` or `conversations` is a whole export, and not one dialogue's turns."""
    if layout.form == "dialogue":
        return bool(_message_keys(layout.body))
    if layout.form in ("triple", "call") or (layout.form == "exchange" and layout.outcomes):
        return True
    key = names.first(items[0], (*names.MAIN_ID, *names.OTHER_ID, *names.ROW_ID), options.id_field)
    return key is not None and len({repr(item.get(key)) for item in items if isinstance(item, dict)}) > 1


class Condition:
    """This is one condition of --where, such as `env=prod`."""

    def __init__(self, text: str) -> None:
        match = _CONDITION.fullmatch(text)
        if match is None or (match["operator"] in COMPARISONS and _as_number(match["wanted"]) is None):
            raise PairError(f"--where {shown(text)}: write FIELD=VALUE, FIELD!=VALUE, or a limit such as score>=4.")
        self.text, self._field, self._operator = text, match["field"].strip(), match["operator"]
        self._limit = _as_number(match["wanted"])
        self._choices = {identifier(choice).casefold() for choice in match["wanted"].split("|")}
        self.was_found = False
        """Whether any record has had the field."""

    def key_in(self, record: Record) -> str | None:
        key = names.first(record, (), self._field) or names.first(record, (), f"attributes.{self._field}")
        return key or (self._field if at(record, self._field, ...) is not ... else None)

    def holds(self, record: Record) -> bool:
        key = self.key_in(record)
        self.was_found |= bool(key)
        value = at(record, key) if key else None
        if self._operator in COMPARISONS:
            return (amount := _as_number(value)) is not None and COMPARISONS[self._operator](amount, self._limit)
        items = value if isinstance(value, list) else [value]
        is_equal = any(identifier(item).casefold() in self._choices for item in items)
        return is_equal != (self._operator == "!=")


def meets(record: Record, conditions: list[Condition]) -> bool:
    verdicts = [condition.holds(record) for condition in conditions]  # all of them, so that each notes its field
    return all(verdicts)


def _as_number(value: Any) -> float | None:
    try:
        return number(value, "point")
    except PairError:
        return None


def read_model(record: Record, reader: MessageReader, *holders: Any) -> str | None:
    """Return the name of the agent's model, from a record, its metadata, or the further objects given."""
    flag = reader.options.model_field
    if flag == "none":
        return None
    for holder in (record,) if flag else (record, record.get("metadata"), *holders):
        holder = parse_cell(holder)
        for key in names.find(holder, names.MODEL, flag) if isinstance(holder, dict) else ():
            if isinstance(holder[key], str | int | float) and not missing(holder[key]):
                reader.origin.fields.setdefault("model", key)
                return identifier(holder[key])
    return None


def read_dialogue(record: Record, layout: Layout, reader: MessageReader) -> list[Message]:
    """Read the messages of a record that is a whole dialogue or an exchange, with their rewards and labels."""
    if layout.form == "exchange":
        messages = _read_exchange(record, layout, reader)
    else:
        messages = reader.dialogue(_with_roles(_first_filled(record, layout.body), record))
    if messages and layout.system and messages[0].role != "system":
        messages = read_system(record[layout.system], reader) + messages
    check_dialogue(len(messages))
    return annotated(messages, record, layout.turn_reward, reader)


def read_system(value: Any, reader: MessageReader) -> list[Message]:
    """Read a system prompt that stands beside the messages: a text, a list of parts, or an object with parts."""
    parsed = parse_cell(value)
    if isinstance(parsed, dict):
        parsed = filled(parsed, ("parts", "content", "text"))
    if isinstance(parsed, list) and at(parsed, "0.role"):
        return reader.dialogue(parsed)
    if isinstance(value, str) and not (isinstance(parsed, list) and isinstance(at(parsed, "0"), dict)):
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


def annotated(messages: list[Message], record: Record, reward_key: str | None, reader: MessageReader) -> list[Message]:
    """Give the agent's messages the rewards and the labels that the record lists for them."""
    for index, reward in _per_action_values(messages, record, reward_key, "rewards"):
        messages[index] = messages[index]._replace(reward=number(reward, reader.origin.decimal_mark))
    for name in reader.options.label_field:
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
