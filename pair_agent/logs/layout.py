"""Which form a record has, which of its fields serves which purpose, and the messages in those fields."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

from pair_agent.dialogue import Message
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.content import plain
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import BadRecord, Origin, Record, RecordStream, peek
from pair_agent.logs.values import AmbiguousError, check_dialogue, is_blank, listed, number, parse_cell, shown

Form = Literal["dialogue", "message", "exchange", "triple"]
_IDS = (*names.MAIN_ID, *names.OTHER_ID)
_OF_A_MESSAGE = (
    *(*names.ROLE, *names.TEXT, *names.TOOL_CALLS, *names.TIME, *names.OUTCOME),
    *("name", "type", "tool_call_id", "refusal", "annotations", "audio", "weight"),
)


class FieldFlags(NamedTuple):
    """These are the options that name fields, in a form that can key a cache."""

    messages_field: str | None
    id_field: str | None
    group_field: str | None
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
    advantage: str | None = None
    split: str | None = None
    only_a_message: bool = False
    """No field could be a dialogue's id under an unusual name."""

    def describe(self, origin: Origin) -> None:
        body = {"message": None, "dialogue": self.body[0]}.get(self.form, " + ".join(self.body))
        purposes = {"messages": body, "id": self.id, "group": self.group, "system": self.system, "turn": self.turn}
        purposes |= {"time": " + ".join(self.times), "turn reward": self.turn_reward}
        purposes |= {"advantage": self.advantage, "split": self.split}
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
    if form == "triple":
        return layout._replace(advantage=names.first(rest, ["advantage"]), split=names.first(rest, ["split"]))
    if form == "dialogue":
        return layout._replace(system=names.first(rest, names.SYSTEM))
    times = _time_keys(rest, flags)
    return layout._replace(
        system=names.first(rest, names.SYSTEM) if form == "exchange" else None,
        turn=names.first(rest, names.TURN, flags.turn_field) if flags.turn_field or not flags.time_field else None,
        times=times,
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
            return "exchange", sides
        if not roles and (transcript := messages + texts):
            return "dialogue", transcript
        if messages and names.fold(messages[0]) not in names.ROW_ID:
            return "dialogue", messages
    raise PairError(
        f"found no messages among the fields {listed(keys)}. Name the field that holds them with --messages-field or, "
        "if each row is one message, its columns with --id-field, --role-field and --text-field"
    )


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
        if (own is None and inner.form != "message") or (
            (own is None or key in own.body) and _are_several_dialogues(items, inner, flags)
        ):
            for position, item in enumerate(items, 1):
                record = item if isinstance(item, dict) else BadRecord(f"expected a JSON object, found {shown(item)}")
                yield f"{where}, item {position} of {shown(key)}", record


def _is_dialogue(value: Any, flags: FieldFlags) -> bool:
    if not isinstance(value, list):
        return _layout_if_any(value, flags) is not None
    layout = _layout_if_any(value[0], flags) if value else None
    return layout is not None and layout.form == "message" and not _are_several_dialogues(value, layout, flags)


def _layout_if_any(item: Any, flags: FieldFlags) -> Layout | None:
    try:
        return layout_of(item, flags) if isinstance(item, dict) else None
    except PairError:
        return None


def _are_several_dialogues(items: list[Any], layout: Layout, flags: FieldFlags) -> bool:
    """Tell whether a list called `messages` or `conversations` is a whole export, and not one dialogue's turns."""
    if layout.form == "dialogue":
        return bool(_message_keys(layout.body))
    if layout.form == "triple" or (layout.form == "exchange" and layout.outcomes):
        return True
    key = names.first(items[0], (*_IDS, *names.ROW_ID), flags.id_field)
    return key is not None and len({repr(item.get(key)) for item in items if isinstance(item, dict)}) > 1


def read_dialogue(record: Record, layout: Layout, reader: MessageReader) -> list[Message]:
    if layout.form == "exchange":
        messages = read_exchange(record, layout, reader)
    else:
        messages = reader.dialogue(first_filled(record, layout.body))
    if not messages:
        raise PairError("the dialogue has no messages")
    if layout.system and isinstance(system := record[layout.system], str | list) and messages[0].role != "system":
        messages = _side("system", system, reader) + messages
    return with_labels(with_rewards(messages, record, layout, reader.origin), record, reader)


def read_exchange(record: Record, layout: Layout, reader: MessageReader) -> list[Message]:
    messages = _side("user", record[layout.body[0]], reader) + _side("agent", record[layout.body[1]], reader)
    check_dialogue(len(messages))
    return messages


def _side(role: Any, value: Any, reader: MessageReader) -> list[Message]:
    """Read one side of an exchange: a text, messages, or an API's request or response."""
    if isinstance(value, dict) and isinstance(choices := value.get("choices"), list) and choices:
        value = choices[0].get("message") if isinstance(choices[0], dict) else choices[0]
    if isinstance(value, dict) and names.find(value, names.MESSAGES):
        return reader.dialogue(value)
    items = value if isinstance(value, list) else [value]
    if items and isinstance(head := plain(items[0]), dict) and names.find(head, names.ROLE):
        return reader.dialogue(items)
    return reader.text(role, value)


def with_rewards(messages: list[Message], record: Record, layout: Layout, origin: Origin) -> list[Message]:
    for index, reward in _per_action_values(messages, record, layout.turn_reward, "rewards"):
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
