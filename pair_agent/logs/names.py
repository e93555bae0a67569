"""The usual names of fields and of roles, and how a log's own names are matched to them."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from pair_agent.dialogue import ROLES, Record, Role
from pair_agent.errors import PairError
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import Origin
from pair_agent.logs.values import AmbiguousError, encodable, is_blank, parse_cell, scalar, shown

# Each list is in order of preference.
MAIN_ID = ("conversation_id", "dialogue_id", "dialog_id", "conv_id", "convo_id")
OTHER_ID = ("chat_id", "ticket_id", "thread_id", "session_id", "case_id", "episode_id", "trace_id", "interaction_id")
ROW_ID = ("conversation", "dialogue", "dialog", "ticket", "ticket_number", "chat", "thread", "session")
"""In a table of messages these name the dialogue; elsewhere they hold it."""
GROUP = ("group", "group_id", "task_id")
MODEL = ("agent_version", "model", "model_name", "model_id", "provided_model_name", "ls_model_name")
MESSAGES = (
    *("messages", "conversations", "conversation", "traj", "trajectory", "turns", "dialogue", "dialog"),
    *("transcript", "chat", "chat_history", "history", "utterances", "contents", "comments"),
)
SYSTEM = ("system", "system_prompt", "system_instruction", "system_instructions")
TOOLS = ("tools", "tool_config", "functions", "tool_definitions")
RESPONSE = ("response", "response_body", "completion", "output", "outputs", "choices", "assistant_response", "reply")
ROLE = (
    *("role", "speaker_role", "speaker_type", "author_role", "author_type", "sender_role", "sender_type"),
    *("speaker", "from", "sender", "author"),
)
TEXT = ("content", "text", "message", "message_text", "utterance", "body", "msg", "value", "parts")
TOOL_CALLS = ("tool_calls", "function_call")
TURN = (
    *("turn", "turn_index", "turn_idx", "turn_number", "turn_num", "turn_no", "turn_order", "turn_id"),
    *("message_index", "message_number", "message_order", "seq", "sequence", "step", "position", "order"),
)
MESSAGE_ID = ("utterance_id", "utterance_idx", "utterance_index", "message_id", "msg_id", "comment_id")
SURE_TIME = (
    *("timestamp", "timestamp_utc", "timestamp_ms", "message_timestamp", "message_time", "event_time"),
    *("sent_at", "sent_time", "time_sent", "datetime"),
)
TIME = (*SURE_TIME, "time", "ts", "created_at", "created", "created_on", "create_time", "message_date", "date")
OUTCOME = (
    *("reward", "success", "successful", "is_success", "resolved", "is_resolved", "solved", "outcome"),
    *("rating", "csat", "satisfaction"),
)
EXCHANGES = (
    *(("query", "response"), ("prompt", "completion"), ("prompt", "response"), ("request", "response")),
    *(("question", "answer"), ("input", "output"), ("user", "assistant"), ("user", "bot")),
    *(("instruction", "output"), ("instruction", "response"), ("inputs", "outputs"), ("request_body", "response_body")),
    *(("user_message", "bot_response"), ("user_message", "agent_response"), ("user_message", "assistant_message")),
)
TRIPLE = ("prefix", "action", "advantage", "split")
COLUMNS = (
    *(*MAIN_ID, *OTHER_ID, *ROW_ID, "id", *GROUP, *MESSAGES, *ROLE, *TEXT, *TURN, *TIME, *OUTCOME, *TRIPLE),
    *(name for pair in EXCHANGES if pair[0] != "user" for name in pair),
    "candidates",
)

_FLATTENED_LISTS = ("tool_calls", "contents")
"""Inside a flattened message, these lists hold objects that are flattened too."""
_NOT_A_LETTER = re.compile(r"[\W_]+")
_POSITION = re.compile(r"-?\d{1,9}")


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Fold a name, so that `Ticket ID`, `ticket_id` and `ticketId` are equal. One of symbols alone stays itself."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return _NOT_A_LETTER.sub("", folded) or folded


def find(keys: Iterable[Any], usual: Iterable[str], flag: str | None = None) -> tuple[str, ...]:
    """Return the keys that go by one of the usual names, best first; or those that go by the name in a flag."""
    return _find(tuple(keys), tuple(usual), flag)


@lru_cache(maxsize=4096)
def _find(all_keys: tuple[Any, ...], usual: tuple[str, ...], flag: str | None) -> tuple[str, ...]:
    keys = [key for key in all_keys if isinstance(key, str)]
    if flag and flag in keys:
        return (flag,)
    by_name: dict[str, list[str]] = {}
    for key in keys:
        by_name.setdefault(fold(key), []).append(key)
    return tuple(key for name in ([flag] if flag else usual) for key in by_name.get(fold(name), ()))


def exchange(keys: Iterable[Any]) -> tuple[str, ...]:
    """Return the two keys that hold what the user said and what the agent answered, if there are such."""
    return next((sides for pair in EXCHANGES if len(sides := find(keys, pair)) == 2), ())


def first(keys: Iterable[Any], usual: Iterable[str], flag: str | None = None) -> str | None:
    return next(iter(find(keys, usual, flag)), None)


def at(value: Any, path: str, default: Any = None) -> Any:
    """Return what lies at a path such as `meta.ratings.0`, which may lead through JSON text."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for step in path.split("."):
        value = parse_cell(value)
        if isinstance(value, dict) and (keys := find(value, (), step)):
            value = value[keys[0]]
        elif isinstance(value, list) and _POSITION.fullmatch(step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return default
    return value


def with_nested_fields(record: Record, paths: Iterable[str]) -> Record:
    """Return the record with each nested field that it has also at the top, under its path."""
    return record | {path: value for path in paths if (value := at(record, path, ...)) is not ...}


def nest(flat: Any) -> Any:
    """Undo the flattening of a span's attributes: `{"a.0.b": 1}` becomes `{"a": [{"b": 1}]}`."""
    if isinstance(flat, list):
        return [nest(item) for item in flat]
    if not isinstance(flat, dict):
        return flat
    nested: Record = {}
    branches: dict[str, Record] = {}
    for key, value in flat.items():
        head, dot, rest = str(key).partition(".")
        if is_blank(value):  # a table has a column for each attribute of any span
            continue
        if dot and rest.count(".") < 20:
            branches.setdefault(head, {})[rest] = value
        else:
            nested[str(key)] = nest(value) if isinstance(value, list) and key in _FLATTENED_LISTS else value
    for head, branch in branches.items():
        own = nested.get(head)
        nested[head] = nest(own | branch if isinstance(own, dict) else branch)
    if nested and all(key.isdecimal() and len(key) < 9 for key in nested):
        return [nested[key] for key in sorted(nested, key=int)]
    return nested


CALLERS = ("functioncall", "toolcall")
"""ShareGPT's roles for an agent message whose text is a tool call."""

_SUPPORT = ("support", "supportagent", "supportteam", "customersupport", "techsupport", "customerservice", "helpdesk")
"""These name the agent, unless it has another name in the same dialogue."""

_NAMES: dict[Role, tuple[str, ...]] = {
    "user": ("user", "customer", "human", "client", "caller", "visitor", "guest", "enduser", "prompter", "usr"),
    "agent": (
        *("assistant", "agent", "bot", "chatbot", "ai", "gpt", "chatgpt", "claude", "model"),
        *("virtualagent", "aiagent", "aiassistant", *_SUPPORT, *CALLERS),
    ),
    "system": ("system", "developer"),
    "tool": ("tool", "function", "observation", "functionresponse", "toolresponse", "toolresult", "ipython"),
    "staff": ("staff",),
}
_USUAL: dict[str, Role | None] = {name: role for role, names in _NAMES.items() for name in names}
_USUAL |= {
    f"{name}message{chunk}": _USUAL[name]
    for name in ("human", "ai", "system", "tool", "function")
    for chunk in ("", "chunk")
}
_USUAL |= dict.fromkeys(("internalnote", "privatenote"))
_MACHINES = frozenset(["bot", "chatbot", "ai", "virtualagent", "aiagent", "aiassistant"])


class Roles:
    """This maps labels to roles. None is a role that is ignored."""

    def __init__(self, options: LogOptions, origin: Origin) -> None:
        self._origin = origin
        self._flagged: dict[str, Role | None] = {}
        for role in (*ROLES, None):
            for name in getattr(options, f"{role or 'ignore'}_role"):
                if self._flagged.setdefault(fold(name), role) != role:
                    raise AmbiguousError(f"The role {shown(name)} is given to two of the --...-role flags")
        self._by_name = _USUAL | self._flagged
        self._by_label: dict[str, Role | None] = {}
        self._last_labels: set[str] = set()
        self.speakers: dict[str, Role] = {}
        """The labels seen so far whose messages are speech, and so neither a call nor a result."""

    def knows(self, label: str) -> bool:
        return fold(label) in self._by_name

    def is_support(self, label: str) -> bool:
        """Tell whether a label is one such as `Support`, which no flag has given a role."""
        return fold(label) in _SUPPORT and fold(label) not in self._flagged

    def of(self, label: Any) -> Role | None:
        try:
            return self._by_label[label]
        except (KeyError, TypeError):
            pass
        if is_blank(label):
            raise PairError("a message has no role")
        name = scalar(label)
        if len(name) > 200 or name != encodable(name) or not self.knows(name):
            raise PairError(
                f"unknown role {shown(name)}. Say who that is with --user-role, --agent-role, --staff-role (a person "
                "who takes over), --system-role, --tool-role or --ignore-role"
            )
        role = self._by_label[name] = self._by_name[fold(name)]
        if role not in (None, "tool") and fold(name) not in CALLERS:
            self.speakers[name] = role
        self._origin.roles[name.strip()] = role or "ignored"
        return role

    def check_takeover(self, labels: set[str]) -> None:
        """Look for a person who took over, among the labels of one dialogue. Most have the same as the last."""
        if labels == self._last_labels:
            return
        names = {fold(label) for label in labels}
        unflagged = names - self._flagged.keys()
        if "human" in unflagged and any(self._by_name.get(name) == "user" for name in names - {"human"}):
            raise AmbiguousError(
                "'human' speaks beside another user, so it may be a person who took over from the bot. "
                "Pass --staff-role human, --agent-role human or --user-role human"
            )
        support = unflagged.intersection(_SUPPORT)
        if support and any(self._by_name.get(name) == "agent" for name in names.difference(_SUPPORT, CALLERS)):
            raise AmbiguousError(
                f"{shown(min(support))} speaks beside another agent, so it may be a person who took over from the bot. "
                f"Pass --staff-role {min(support)} or --agent-role {min(support)}"
            )
        if "agent" in unflagged and names & _MACHINES:
            self._origin.note(
                "Some dialogues have both a bot and an 'agent', and the turns of both are actions. "
                "If 'agent' is a person who takes over, pass --staff-role agent."
            )
        self._last_labels = labels
