"""Records of single model calls, as gateways and tracing tools write them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any, Literal, NamedTuple

from pair_agent.dialogue import Message, Record
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.bodies import Reply, api_replies, filled, find_replies, find_request, is_empty
from pair_agent.logs.layout import annotated, is_span, outcome_keys, read_model, read_system
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.names import at
from pair_agent.logs.options import LogOptions
from pair_agent.logs.ordering import read_timestamp, read_turn
from pair_agent.logs.outcomes import Outcomes
from pair_agent.logs.records import BadRecord, RecordStream
from pair_agent.logs.transcripts import opens_with_speaker
from pair_agent.logs.values import (
    as_dict,
    check_dialogue,
    check_nesting,
    dicts_in,
    identifier,
    missing,
    parse_cell,
    shown,
)

Kind = Literal["model", "wrapper", "other"]
"""A wrapper is a chain, an agent or a whole trace: it repeats what its model calls hold, if those are logged too."""
Sides = tuple[str, str]
"""These are the fields of a request and of its response."""

_CONVENTIONS = (
    ("gen_ai.input.messages", "gen_ai.output.messages"),
    ("llm.input_messages", "llm.output_messages"),
    ("gen_ai.prompt", "gen_ai.completion"),
    ("input.value", "output.value"),
)
"""Where OpenTelemetry, OpenInference and OpenLLMetry put a span's request and response."""
_REQUESTS = ("proxy_server_request", "request", "request_body", "input", "inputs")
_KIND_PATHS = ("run_type", "span_kind", "openinference.span.kind", "gen_ai.operation.name", "call_type", "type")
_MODEL_KINDS = frozenset(
    [
        *("llm", "chatmodel", "generation", "chat", "textcompletion", "generatecontent", "completion", "acompletion"),
        *("atextcompletion", "responses", "aresponses", "anthropicmessages"),
    ]
)
_OTHER_KINDS = ("tool", "embed", "retriev", "rerank", "parser", "prompt", "guardrail", "evaluator", "event", "image")
_CONVERSATION_IDS = (*names.MAIN_ID, *(name for name in names.OTHER_ID if name != "trace_id"))
_CONVERSATION_PATHS = ("gen_ai.conversation.id", "session.id", "langfuse.session.id")
_METADATA_PATHS = ("metadata", "extra.metadata", "request_metadata", "metadata.requester_metadata", "properties")
_SETTINGS_PATHS = ("gen_ai", "llm", "llm.request", "extra.invocation_params", "model_parameters")
_TIMES = ("start_time", "start_time_unix_nano", "time_unix_nano", *names.TIME)
_CHILDREN = ("trace", "traces", "observations", "child_runs", "spans")
_PARENTS = ("parent_id", "parent_run_id", "parent_span_id", "parent_observation_id")
_EXPANDED = frozenset([*_CHILDREN, "attributes", "resourceSpans", "resourceLogs", "resource_spans", "resource_logs"])


class LoggedCall(NamedTuple):
    """This is what one record says of a call. It has no `history` and no `replies` if it holds no conversation."""

    kind: Kind
    conversation: str
    trace: str
    id: str
    outcome: float | None
    group: str = ""
    order: float = 0.0
    history: list[Message] = []  # noqa: RUF012 - never changed
    replies: list[list[Message]] = []  # noqa: RUF012
    tools: tuple[str, ...] = ()
    model: str | None = None
    response_id: str = ""
    previous_response_id: str = ""


def expand_spans(records: RecordStream, options: LogOptions) -> RecordStream:
    """Yield each span of a batch or a tree as a record of its own, with its attributes among its fields."""
    for where, record in records:
        if type(record) is not dict or _EXPANDED.isdisjoint(record) or not is_span(tuple(record), options):
            yield where, record
            continue
        try:
            check_nesting(record)
            spans = list(_spans_in(record, options))
        except PairError as error:
            yield where, BadRecord(str(error))
            continue
        for number, span in enumerate(spans, 1):
            yield where if len(spans) == 1 else f"{where}, span {number}", span


def _spans_in(record: Record, options: LogOptions) -> Iterator[Record]:
    if resources := filled(record, ("resource_spans", "resource_logs")):
        for resource in dicts_in(resources):
            for scope in dicts_in(filled(resource, ("scope_spans", "scope_logs", "instrumentation_library_spans"))):
                for span in dicts_in(filled(scope, ("spans", "log_records"))):
                    yield {"spanId": None} | _attributes(at(resource, "resource")) | span | _attributes(span)
        return
    yield record | _attributes(record)
    for key in _CHILDREN:
        for child in dicts_in(record.get(key)) or dicts_in([record.get(key)]):
            if is_span(tuple(child), options):
                yield from _spans_in(child, options)


def _attributes(span: Any) -> Record:
    attributes = parse_cell(at(span, "attributes"))
    return attributes if isinstance(attributes, dict) else _otlp_pairs(attributes)


def _otlp_pairs(pairs: Any) -> Record:
    return {str(pair.get("key")): _otlp_value(pair.get("value")) for pair in dicts_in(pairs)}


def _otlp_value(typed: Any) -> Any:
    """Read OTLP's `{"stringValue": "a"}` and its like."""
    if not isinstance(typed, dict) or len(typed) != 1:
        return None
    ((kind, value),) = typed.items()
    if names.fold(str(kind)) == "arrayvalue":
        return [_otlp_value(item) for item in dicts_in(at(value, "values"))]
    return _otlp_pairs(at(value, "values")) if names.fold(str(kind)) == "kvlistvalue" else value


class _CallKeys(NamedTuple):
    is_span: bool
    requests: tuple[str, ...]
    responses: tuple[str, ...]
    question: str | None
    """The newest user message, where it stands beside the history."""


def _call_keys(keys: tuple[Any, ...], options: LogOptions) -> _CallKeys | None:
    """Return the keys that may hold a request and its response, or None if these keys cannot be a call's."""
    if options.response_field == "none":
        return None
    sides = names.exchange(keys)
    histories = names.find(keys, names.MESSAGES, options.messages_field)
    requests = histories if options.messages_field else (*names.find(keys, _REQUESTS), *histories, *sides[:1])
    responses = names.find(keys, names.RESPONSE, options.response_field) or (
        () if options.response_field else sides[1:]
    )
    if not (is_span(keys, options) or (requests and responses)):
        return None
    return _CallKeys(is_span(keys, options), requests, responses, sides[0] if sides and histories else None)


class CallReader:
    """A call reader recognises the records of one source that each hold a model call, and reads them."""

    def __init__(self, reader: MessageReader, outcomes: Outcomes) -> None:
        self._reader, self._origin, self._options, self._outcomes = reader, reader.origin, reader.options, outcomes
        self._keys = lru_cache(1024)(partial(_call_keys, options=reader.options))

    def read(self, record: Record) -> LoggedCall | None:
        """Return None for a record of any other form."""
        keys = self._keys(tuple(record))
        if keys is None:
            return None
        if keys.is_span:
            return self._read_span(_nested(record), keys)
        fields = self._sides(record, keys)
        body = find_request(record[fields[0]]) if fields[0] else None
        is_empty_list = any(record[key] in ([], "[]") for key in keys.requests if isinstance(record[key], list | str))
        if body is None and is_empty_list and fields[0] in ("", keys.question):
            body = {"messages": []}  # the history is still empty
        if body is None:
            return None
        response = record[fields[1]]
        history = self._history(record, body, keys)
        # After the agent's last word, a field such as `output` is no further reply unless an API returned it.
        if history and history[-1].role == "agent" and not api_replies(response):
            return None
        if is_empty(response) and fields[0] in names.find(record, names.MESSAGES) and "call_type" not in record:
            return None
        return self._call(record, "model", fields, body, history)

    def _read_span(self, span: Record, keys: _CallKeys) -> LoggedCall:
        fields = self._sides(span, keys)
        if not self._options.messages_field:
            for request_path, response_path in _CONVENTIONS:
                if not is_empty(at(span, request_path)):
                    fields = (request_path, self._options.response_field or response_path)
                    break
        request, kind = at(span, fields[0]), _kind_of(span, *fields)
        if kind == "other" or is_empty(request):
            return self._identified(span, kind)
        if fields[0] == "llm.input_messages":
            span = span | {field: _unwrapped(at(span, field)) for field in fields}
            request = span[fields[0]]
        body = find_request(request)
        if body is None and isinstance(parse_cell(request), str) and (kind == "model" or not filled(span, _PARENTS)):
            body = {"messages": [{"role": "user", "content": request}]}
        if body is None:
            if kind == "model" and not filled(request, ("input_content_type",)):  # Bedrock keeps large bodies in S3
                raise PairError(f"found no messages in the request {shown(request)}. Name them with --messages-field")
            return self._identified(span, kind)
        return self._call(span, kind, fields, body, self._history(span, body, keys))

    def _sides(self, record: Record, keys: _CallKeys) -> Sides:
        """Choose the fields of the request and the response. A history comes before a bare text."""
        requests = [key for key in keys.requests if not is_empty(record.get(key))]
        if len(requests) > 1:
            requests.sort(key=lambda key: find_request(record[key]) is None)
        responses = sorted(keys.responses, key=lambda key: is_empty(record.get(key)))
        return next(iter(requests), ""), next(iter(responses), "")

    def _history(self, record: Record, body: Record, keys: _CallKeys) -> list[Message]:
        """Read what the model was shown, with its system prompt from wherever the API keeps that."""
        reader, raw = self._reader, body["messages"]
        if isinstance(raw, list):
            history = reader.dialogue([item for item in raw if not _is_schema(item)])
        elif opens_with_speaker(raw, reader.roles):
            history = [message for message in reader.dialogue(raw) if message.text]
        else:
            history = reader.text("user", raw)
        if keys.question and isinstance(question := parse_cell(record.get(keys.question)), str):
            asked = reader.text("user", question)
            history += asked if not history or history[-1].role == "agent" else []
        if not history or history[0].role != "system":
            history = read_system(_setting(record, body, (*names.SYSTEM, "instructions")), reader) + history
        return history

    def _call(self, record: Record, kind: Kind, fields: Sides, body: Record, history: list[Message]) -> LoggedCall:
        """Read the rest of a call whose request has been found."""
        call, response = self._identified(record, kind, body.get("metadata")), at(record, fields[1])
        replies = []
        for raw in find_replies(response, of_a_model=kind == "model"):
            history, reply = self._reply(history, raw)
            check_dialogue(len(history) + len(reply))
            if any(message.role == "agent" for message in reply):
                replies.append(reply)
        if replies:
            replies[0] = self._annotated(history, replies[0], record)
        schemas = [item["content"] for item in dicts_in(body["messages"]) if _is_schema(item)]
        settings = [at(record, path) for path in ("gen_ai.request", "extra.metadata", *_SETTINGS_PATHS)]
        self._origin.forms.add("call")
        self._origin.fields.setdefault("messages", " + ".join(filter(None, fields)))
        return call._replace(
            history=history,
            replies=replies,
            tools=self._reader.tools(schemas or _setting(record, body, names.TOOLS)),
            model=read_model(record, self._reader, body, *settings),
            response_id=identifier(at(response, "id") or at(record, "gen_ai.response.id")),
            previous_response_id=identifier(_setting(record, body, ("previous_response_id",))),
        )

    def _reply(self, history: list[Message], raw: Reply) -> tuple[list[Message], list[Message]]:
        """Read one answer. A graph returns its whole state, which is then a fuller history and the answer."""
        reply = self._reader.dialogue(raw)
        if history and history[-1].role != "agent" and history[-1] in reply:
            end = len(reply) - reply[::-1].index(history[-1])
            system = [message for message in history[:1] if message.role == "system" != reply[0].role]
            return max(history, system + reply[:end], key=len), reply[end:]
        return history, reply

    def _annotated(self, history: list[Message], reply: list[Message], record: Record) -> list[Message]:
        """Give the record's turn reward and labels to the reply, unless they are lists for the whole dialogue."""
        key = self._field(record, "turn reward", (), self._options.turn_reward_field)
        fields = names.find(record, self._options.label_field) + ((key,) if key else ())
        if any(isinstance(parse_cell(record[field]), list) for field in fields):
            messages = annotated(history + reply, record, key, self._reader)
            history[:] = messages[: len(history)]
            return messages[len(history) :]
        last = max(index for index, message in enumerate(reply) if message.role == "agent")
        return [*reply[:last], *annotated([reply[last]], record, key, self._reader), *reply[last + 1 :]]

    def _identified(self, record: Record, kind: Kind, metadata: Any = None) -> LoggedCall:
        """Read what places a call: its ids, its outcome, its group and its time. `metadata` is the request's."""
        options = self._options
        own_id = identifier(filled(record, ("id", "request_id", "span_id")) or at(record, "context.span_id"))
        trace = identifier(filled(record, ("trace_id",)) or at(record, "context.trace_id"))
        conversation = self._conversation(record, metadata)
        turn = self._field(record, "turn", names.TURN, options.turn_field) if not options.time_field else None
        if not conversation and (turn or (kind == "wrapper" and not _declared_kind(record))):
            conversation = trace or (own_id if turn else "")
        if not conversation and (trace or own_id):
            id_field = names.first(record, ("trace_id", "id", "request_id"))
            self._origin.fields.setdefault("call id", id_field or "context")
        group = self._field(record, "group", names.GROUP, options.group_field)
        return LoggedCall(
            kind=kind,
            conversation=conversation,
            trace=trace or (own_id if kind == "wrapper" else ""),
            id=own_id,
            outcome=self._outcomes.of(record, outcome_keys(record, options), self._origin),
            group=identifier(record[group]) if group else "",
            order=0.0 if options.keep_row_order else self._order(record, turn),
        )

    def _conversation(self, record: Record, metadata: Any) -> str:
        if self._options.id_field:
            key = self._field(record, "id", (), self._options.id_field)
            return identifier(record[key]) if key else ""
        # LangSmith's own `session_id` is the project.
        usual = tuple(name for name in _CONVERSATION_IDS if name != "session_id" or "run_type" not in record)
        places = {key: record[key] for key in names.find(record, usual)}
        places |= {path: at(record, path) for path in _CONVERSATION_PATHS}
        holders = {path: parse_cell(at(record, path)) for path in _METADATA_PATHS}
        holders["request.metadata"] = parse_cell(metadata)
        for path, holder in holders.items():
            if isinstance(holder, dict):
                places |= {f"{path}.{key}": holder[key] for key in names.find(holder, _CONVERSATION_IDS)}
        for path, value in places.items():
            if not missing(value):
                self._origin.fields.setdefault("id", path)
                return identifier(value)
        return ""

    def _order(self, record: Record, turn: str | None) -> float:
        """Return the call's turn or time. Histories order most calls, so one that cannot be read is no error."""
        time = self._field(record, "time", _TIMES, self._options.time_field)
        with suppress(PairError):
            if turn and (self._options.turn_field or not time):
                return read_turn(record[turn], self._origin.decimal_mark) or 0.0
            if time and (seconds := read_timestamp(record[time], self._origin.date_orders)):
                return seconds[self._options.date_order == "month-first"]
        return 0.0

    def _field(self, record: Record, purpose: str, usual: tuple[str, ...], flag: str | None) -> str | None:
        key = names.first(record, usual, flag)
        if key:
            self._origin.fields.setdefault(purpose, key)
        return key


def _nested(span: Record) -> Record:
    """Return a span with its dotted attributes also as nested objects. Tables put `attributes.` before each."""
    dotted = {str(key).removeprefix("attributes."): value for key, value in span.items() if "." in str(key)}
    nested = names.nest(dotted)
    return span | dotted | nested if isinstance(nested, dict) else span


def _declared_kind(span: Record) -> str:
    kinds = (at(span, path) for path in _KIND_PATHS)
    return next((names.fold(kind[:50]) for kind in kinds if isinstance(kind, str) and kind), "")


def _kind_of(span: Record, request_field: str, response_field: str) -> Kind:
    kind = _declared_kind(span)
    is_embedding = filled(at(at(span, response_field), "output_body_json"), ("embedding", "embeddings"))
    if is_embedding or any(word in kind for word in _OTHER_KINDS):
        return "other"
    is_convention = request_field.startswith(("gen_ai.", "llm.")) and kind in ("", "unknown")
    return "model" if kind in _MODEL_KINDS or "schemaType" in span or is_convention else "wrapper"


def _unwrapped(messages: Any) -> Any:
    """Take OpenInference's messages out of their `message` objects."""
    messages = parse_cell(messages)
    if not isinstance(messages, list):
        return messages
    opened = [at(names.nest(message), "message") or message for message in messages]
    return [{"content": None} | message if isinstance(message, dict) else message for message in opened]


def _setting(record: Record, body: Record, usual: tuple[str, ...]) -> Any:
    """Return a setting of the request, from its body or from where a tracing tool moved it."""
    moved = (parse_cell(at(record, path)) for path in _SETTINGS_PATHS)
    for holder in chain([body, body.get("config"), record], moved):
        if (value := filled(holder, usual)) is not None:
            return value
    return at(record, "gen_ai.tool.definitions") if usual == names.TOOLS else None


def _is_schema(message: Any) -> bool:
    """Langfuse lists the tools of a LangChain call as messages after the history."""
    if not isinstance(message, dict) or message.get("role") != "tool" or "tool_call_id" in message:
        return False
    content = as_dict(message.get("content"))
    return isinstance(content.get("function"), dict) or "input_schema" in content
