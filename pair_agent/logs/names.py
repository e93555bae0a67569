"""The usual names of fields, and how a record's own names are matched to them."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

# Each list is in order of preference.
MAIN_ID = ("conversation_id", "dialogue_id", "dialog_id", "conv_id", "convo_id")
OTHER_ID = ("chat_id", "ticket_id", "thread_id", "session_id", "case_id", "episode_id", "trace_id", "interaction_id")
ROW_ID = ("conversation", "dialogue", "dialog", "ticket", "ticket_number", "chat", "thread", "session")
"""In a table of messages these name the dialogue; elsewhere they hold it."""
GROUP = ("group", "group_id", "task_id")
MESSAGES = (
    *("messages", "conversations", "conversation", "traj", "trajectory", "turns", "dialogue", "dialog"),
    *("transcript", "chat", "chat_history", "history", "utterances", "contents", "comments"),
)
SYSTEM = ("system", "system_prompt")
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
    *(("user_message", "bot_response"), ("user_message", "agent_response"), ("user_message", "assistant_message")),
)
TRIPLE = ("prefix", "action", "advantage", "split")
COLUMNS = (
    *(*MAIN_ID, *OTHER_ID, *ROW_ID, "id", *GROUP, *MESSAGES, *ROLE, *TEXT, *TURN, *TIME, *OUTCOME, *TRIPLE),
    *(name for pair in EXCHANGES if pair[0] != "user" for name in pair),
    "candidates",
)

_NOT_A_LETTER = re.compile(r"[\W_]+")


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """The same for `Ticket ID`, `ticket_id` and `ticketId`. A name with no letter or digit stays itself."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return _NOT_A_LETTER.sub("", folded) or folded


def find(keys: Iterable[Any], usual: Iterable[str], flag: str | None = None) -> tuple[str, ...]:
    """The keys that go by one of the usual names, best first; or those that go by the name in a flag."""
    keys = [key for key in keys if isinstance(key, str)]
    if flag and flag in keys:
        return (flag,)
    by_name: dict[str, list[str]] = {}
    for key in keys:
        by_name.setdefault(fold(key), []).append(key)
    return tuple(key for name in ([flag] if flag else usual) for key in by_name.get(fold(name), ()))


def exchange(keys: Iterable[Any]) -> tuple[str, ...]:
    """The two keys that hold what the user said and what the agent answered, if there are such."""
    return next((sides for pair in EXCHANGES if len(sides := find(keys, pair)) == 2), ())


def first(keys: Iterable[Any], usual: Iterable[str], flag: str | None = None) -> str | None:
    return next(iter(find(keys, usual, flag)), None)
