"""Dialogues written out: in OpenAI's chat form for other programs, and packed into a spool on disk for this one."""

import json
import os
import threading
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import orjson

from pair_agent.dialogue import Dialogue, Message, Record, ToolCall
from pair_agent.files import temporary_file
from pair_agent.logs.tool_errors import reads_as_error

PLAIN = Message("user", "")[2:]
"""These are the other fields of a message that has only a role and a text."""
_new = tuple.__new__  # half the cost of calling Message, which every pass over the logs pays for each message


def to_record(dialogue: Dialogue) -> Record:
    """Return the dialogue in OpenAI log form, which reads back equal."""
    known = {"id": dialogue.id, "group": dialogue.group, "reward": dialogue.outcome, "model": dialogue.model}
    record: Record = {name: value for name, value in known.items() if value is not None}
    record["messages"] = [to_openai(message) for message in dialogue.messages]
    if dialogue.tools:
        schemas = [json.loads(tool) for tool in dialogue.tools]
        record["tools"] = [tool if "type" in tool else {"type": "function", "function": tool} for tool in schemas]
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


class Spool:
    """A spool is an append-only list on disk. The file has no name, and goes when this object does."""

    def __init__(self) -> None:
        self._file = temporary_file()
        self._ends = array("q", [0])
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, value: Any) -> int:
        """Store a value, and return its index. Tuples come back as lists."""
        data = orjson.dumps(value, default=tuple, option=orjson.OPT_SERIALIZE_NUMPY)
        self._ends.append(self._ends[-1] + self._file.write(data))
        return len(self._ends) - 2

    def __getitem__(self, index: int) -> Any:
        start, size = self._ends[index], self._ends[index + 1] - self._ends[index]
        self._file.flush()
        if hasattr(os, "pread"):  # leaves the file's position alone, which forked workers share
            return orjson.loads(os.pread(self._file.fileno(), size, start))
        with self._lock:
            self._file.seek(start)
            data = self._file.read(size)
            self._file.seek(0, os.SEEK_END)
        return orjson.loads(data)


def pack(messages: Iterable[Message]) -> list[Sequence[Any]]:
    """Return messages as a spool stores them. Most are only a role and a text."""
    return [message[:2] if message[2:] == PLAIN else message[:] for message in messages]


def unpack(rows: Iterable[Sequence[Any]]) -> tuple[Message, ...]:
    return tuple([_new(Message, tuple(row) + PLAIN) if len(row) == 2 else _unpack_in_full(*row) for row in rows])


def _unpack_in_full(role: Any, content: str, calls: list[list[str]], *rest: Any) -> Message:
    message = Message(role, content, tuple(ToolCall(*call) for call in calls), *rest)
    return message._replace(labels=tuple((name, value) for name, value in message.labels))
