"""Records of single model calls, as gateways and tracing tools write them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from pair_agent.dialogue import Message, Record
from pair_agent.errors import PairError
from pair_agent.logs import names
from pair_agent.logs.bodies import Reply, api_replies, at, filled, find_replies, find_request, is_empty
from pair_agent.logs.layout import FieldFlags, is_span, read_model, read_system, with_labels, with_rewards
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.options import LogOptions
from pair_agent.logs.ordering import read_timestamp, read_turn
from pair_agent.logs.outcomes import Outcomes
from pair_agent.logs.records import BadRecord, RecordStream
from pair_agent.logs.transcripts import opens_with_speaker
from pair_agent.logs.values import check_dialogue, check_nesting, identifier, missing, parse_cell, shown

Kind = Literal["model", "wrapper", "other"]
"""A wrapper is a chain, an agent or a whole trace: it repeats what its model calls hold, if those are logged too."""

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


def expand_spans(records: RecordStream, flags: FieldFlags) -> RecordStream:
    """Yield each span of a batch or a tree as a record of its own, with its attributes among its fields."""
    for where, record in records:
        if type(record) is not dict or _EXPANDED.isdisjoint(record) or not is_span(tuple(record), flags):
            yield where, record
            continue
        try:
            check_nesting(record)
            spans = list(_spans_in(record, flags))
        except PairError as error:
            yield where, BadRecord(str(error))
            continue
        for number, span in enumerate(spans, 1):
            yield where if len(spans) == 1 else f"{where}, span {number}", span


def _spans_in(record: Record, flags: FieldFlags) -> Iterator[Record]:
    if resources := filled(record, ("resource_spans", "resource_logs")):
        for resource in _objects(resources):
            for scope in _objects(filled(resource, ("scope_spans", "scope_logs", "instrumentation_library_spans"))):
                for span in _objects(filled(scope, ("spans", "log_records"))):
                    yield {"spanId": None} | _attributes(at(resource, "resource")) | span | _attributes(span)
        return
    yield record | _attributes(record)
    for key in _CHILDREN:
        for child in _objects(record.get(key)):
            if is_span(tuple(child), flags):
                yield from _spans_in(child, flags)


def _objects(value: Any) -> list[Record]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _attributes(span: Any) -> Record:
    attributes = parse_cell(at(span, "attributes"))
    return attributes if isinstance(attributes, dict) else _otlp_pairs(attributes)


def _otlp_pairs(pairs: Any) -> Record:
    return {str(pair.get("key")): _otlp_value(pair.get("value")) for pair in _objects(pairs)}


def _otlp_value(typed: Any) -> Any:
    """Read OTLP's `{"stringValue": "a"}` and its like."""
    if not isinstance(typed, dict) or len(typed) != 1:
        return None
    ((kind, value),) = typed.items()
    if names.fold(str(kind)) == "arrayvalue":
        return [_otlp_value(item) for item in _objects(at(value, "values"))]
    return _otlp_pairs(at(value, "values")) if names.fold(str(kind)) == "kvlistvalue" else value


class _CallKeys(NamedTuple):
    is_span: bool
    requests: tuple[str, ...]
    responses: tuple[str, ...]
    question: str | None
    """The newest user message, where it stands beside the history."""


@lru_cache(maxsize=1024)
def _call_keys(keys: tuple[Any, ...], flags: FieldFlags) -> _CallKeys | None:
    """Return the keys that may hold a request and its response, or None if these keys cannot be a call's."""
    if flags.response_field == "none":
        return None
    sides = names.exchange(keys)
    histories = names.find(keys, names.MESSAGES, flags.messages_field)
    requests = histories if flags.messages_field else (*names.find(keys, _REQUESTS), *histories, *sides[:1])
    responses = names.find(keys, names.RESPONSE, flags.response_field) or (() if flags.response_field else sides[1:])
    if not (is_span(keys, flags) or (requests and responses)):
        return None
    return _CallKeys(is_span(keys, flags), requests, responses, sides[0] if sides and histories else None)


class CallReader:
    """A call reader recognises the records of one source that each hold a model call, and reads them."""

    def __init__(self, reader: MessageReader, outcomes: Outcomes, options: LogOptions) -> None:
        self._reader, self._origin = reader, reader.origin
        self._outcomes, self._options = outcomes, options
        self._flags = FieldFlags.of(options)

    def read(self, record: Record) -> LoggedCall | None:
        """Return None for a record of any other form."""
        keys = _call_keys(tuple(record), self._flags)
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
        return self._with_messages(self._identified(record, "model", body), record, fields, body, history, response)

    def _read_span(self, span: Record, keys: _CallKeys) -> LoggedCall:
        fields = self._sides(span, keys)
        if not self._options.messages_field:
            for request_path, response_path in _CONVENTIONS:
                if not is_empty(_at_path(span, request_path)):
                    fields = (request_path, self._options.response_field or response_path)
                    break
        request, response = (_at_path(span, field) for field in fields)
        kind = _kind_of(span, fields[0], response)
        if kind == "other" or is_empty(request):
            return self._identified(span, kind, {})
        if fields[0] == "llm.input_messages":
            request, response = _unwrapped(request), _unwrapped(response)
        body = find_request(request)
        if body is None and isinstance(parse_cell(request), str) and (kind == "model" or not _has_parent(span)):
            body = {"messages": [{"role": "user", "content": request}]}
        call = self._identified(span, kind, body or {})
        if body is None:
            if kind == "model" and not filled(request, ("input_content_type",)):  # Bedrock keeps large bodies in S3
                raise PairError(f"found no messages in the request {shown(request)}. Name them with --messages-field")
            return call
        return self._with_messages(call, span, fields, body, self._history(span, body, keys), response)

    def _sides(self, record: Record, keys: _CallKeys) -> tuple[str, str]:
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

    def _with_messages(
        self,
        call: LoggedCall,
        record: Record,
        fields: tuple[str, str],
        body: Record,
        history: list[Message],
        response: Any,
    ) -> LoggedCall:
        replies = []
        for raw in find_replies(response, of_a_model=call.kind == "model"):
            history, reply = self._reply(history, raw)
            check_dialogue(len(history) + len(reply))
            if any(message.role == "agent" for message in reply):
                replies.append(reply)
        if replies:
            replies[0] = self._annotated(history, replies[0], record)
        schemas = [item["content"] for item in body["messages"] if _is_schema(item)]
        settings = [_at_path(record, path) for path in ("gen_ai.request", "extra.metadata", *_SETTINGS_PATHS)]
        self._origin.forms.add("call")
        self._origin.fields.setdefault("messages", " + ".join(filter(None, fields)))
        return call._replace(
            history=history,
            replies=replies,
            tools=self._reader.tools(schemas or _setting(record, body, names.TOOLS)),
            model=read_model(record, self._options.model_field, self._origin, body, *settings),
            response_id=identifier(at(response, "id") or at(record, "gen_ai", "response", "id")),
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
        options = self._options
        key = self._field(record, "turn reward", (), options.turn_reward_field)
        fields = names.find(record, options.label_field) + ((key,) if key else ())
        are_lists = any(isinstance(parse_cell(record[field]), list) for field in fields)
        last = max(index for index, message in enumerate(reply) if message.role == "agent")
        messages = history + reply if are_lists else [reply[last]]
        messages = with_labels(with_rewards(messages, record, key, self._origin), record, self._reader)
        if not are_lists:
            return [*reply[:last], *messages, *reply[last + 1 :]]
        history[:] = messages[: len(history)]
        return messages[len(history) :]

    def _identified(self, record: Record, kind: Kind, body: Record) -> LoggedCall:
        """Read what places a call: its ids, its outcome, its group and its time."""
        options = self._options
        own_id = identifier(filled(record, ("id", "request_id", "span_id")) or at(record, "context", "span_id"))
        trace = identifier(filled(record, ("trace_id",)) or at(record, "context", "trace_id"))
        conversation = self._conversation(record, body)
        turn = self._field(record, "turn", names.TURN, options.turn_field) if not options.time_field else None
        if not conversation and (turn or (kind == "wrapper" and not _declared_kind(record))):
            conversation = trace or (own_id if turn else "")
        if not conversation and (trace or own_id):
            self._origin.fields.setdefault(
                "call id", names.first(record, ("trace_id", "id", "request_id")) or "context"
            )
        keys = names.find(record, names.OUTCOME, options.outcome_field)
        keys = tuple(key for key in keys if key not in names.find(record, (), options.turn_reward_field))
        group = self._field(record, "group", names.GROUP, options.group_field)
        return LoggedCall(
            kind=kind,
            conversation=conversation,
            trace=trace or (own_id if kind == "wrapper" else ""),
            id=own_id,
            outcome=self._outcomes.of(record, keys, self._origin),
            group=identifier(record[group]) if group else "",
            order=0.0 if options.keep_row_order else self._order(record, turn),
        )

    def _conversation(self, record: Record, body: Record) -> str:
        if self._options.id_field:
            key = self._field(record, "id", (), self._options.id_field)
            return identifier(record[key]) if key else ""
        # LangSmith's own `session_id` is the project.
        usual = tuple(name for name in _CONVERSATION_IDS if name != "session_id" or "run_type" not in record)
        places = {key: record[key] for key in names.find(record, usual)}
        places |= {path: _at_path(record, path) for path in _CONVERSATION_PATHS}
        holders = {path: parse_cell(_at_path(record, path)) for path in _METADATA_PATHS}
        holders["request.metadata"] = parse_cell(body.get("metadata"))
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


def _at_path(record: Record, path: str) -> Any:
    if path in record:
        return record[path]
    steps = path.split(".")
    return at(record, *steps) if names.find(record, steps[:1]) else None


def _declared_kind(span: Record) -> str:
    kinds = (_at_path(span, path) for path in _KIND_PATHS)
    return next((names.fold(kind[:50]) for kind in kinds if isinstance(kind, str) and kind), "")


def _kind_of(span: Record, request_field: str, response: Any) -> Kind:
    kind = _declared_kind(span)
    if any(word in kind for word in _OTHER_KINDS) or filled(
        at(response, "output_body_json"), ("embedding", "embeddings")
    ):
        return "other"
    if kind in _MODEL_KINDS or "schemaType" in span:
        return "model"
    is_convention = request_field.startswith(("gen_ai.", "llm."))
    return "model" if is_convention and kind in ("", "unknown") else "wrapper"


def _has_parent(span: Record) -> bool:
    return bool(filled(span, ("parent_id", "parent_run_id", "parent_span_id", "parent_observation_id")))


def _unwrapped(messages: Any) -> Any:
    """Take OpenInference's messages out of their `message` objects."""
    messages = parse_cell(messages)
    if not isinstance(messages, list):
        return messages
    opened = [at(names.nest(message), "message") or message for message in messages]
    return [{"content": None} | message if isinstance(message, dict) else message for message in opened]


def _setting(record: Record, body: Record, usual: tuple[str, ...]) -> Any:
    """Return a setting of the request, from its body or from where a tracing tool moved it."""
    for holder in (body, body.get("config"), record):
        if (value := filled(holder, usual)) is not None:
            return value
    for path in _SETTINGS_PATHS:
        if (value := filled(parse_cell(_at_path(record, path)), usual)) is not None:
            return value
    return _at_path(record, "gen_ai.tool.definitions") if usual == names.TOOLS else None


def _is_schema(message: Any) -> bool:
    """Langfuse lists the tools of a LangChain call as messages after the history."""
    if not isinstance(message, dict) or message.get("role") != "tool" or "tool_call_id" in message:
        return False
    content = message.get("content")
    return isinstance(content, dict) and (isinstance(content.get("function"), dict) or "input_schema" in content)
