"""The project's vocabulary: messages, dialogues, and the one way that they become text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from xxhash import xxh3_64

Role = Literal["system", "user", "agent", "tool", "staff"]
"""`staff` is a person who took over from the agent: context for later turns, never an action."""

ROLES: tuple[Role, ...] = ("system", "user", "agent", "tool", "staff")

Record = dict[str, Any]
"""A JSON object, such as a line of a log, a raw message or a request's body."""


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """Canonical JSON, or the logged text where that was not JSON."""


class Message(NamedTuple):
    role: Role
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    reward: float | None = None
    """A reward for this turn alone. Only agent messages have one."""
    advantage: float | None = None
    """The advantage that a triples file gave this action."""
    context: bool = False
    """True for an agent message that a triples file shows only inside prefixes: it is not an action."""
    labels: tuple[tuple[str, str], ...] = ()
    """Names and classes that the logs give an agent message, such as ("skill", "refund")."""
    is_error: bool = False
    """True for a tool result that reports a failure."""
    calls_back: int | None = None
    """Which call a tool result answers, where the order alone would mislead: 1 is the latest call before it."""

    @property
    def text(self) -> str:
        """What the model reads: the content, then each tool call as `name(arguments)`."""
        if not self.tool_calls:
            return self.content
        calls = [f"{call.name}({call.arguments})" for call in self.tool_calls]
        return "\n".join([self.content, *calls] if self.content else calls)


@dataclass(frozen=True, slots=True)
class Dialogue:
    id: str
    messages: tuple[Message, ...]
    outcome: float | None = None
    """Higher is better. None is unknown, which is not failure."""
    group: str | None = None
    """Dialogues that share a group stay in one split."""
    tools: tuple[str, ...] = ()
    """The tools on offer, each as canonical JSON with its `name`, `description` and `parameters`."""
    model: str | None = None
    """The model or version of the agent that spoke. It is never part of what a reward model reads."""

    @property
    def actions(self) -> list[int]:
        """The index in `messages` of each agent turn."""
        return [index for index, message in enumerate(self.messages) if message.role == "agent" and not message.context]


def turn_keys(dialogue: Dialogue) -> list[tuple[int, int]]:
    """Return, for each action, a hash of its prefix and a hash of prefix and action.

    They are equal in logs and in their triples, and ignore what an export may change: spacing and system prompts.
    """
    running, keys = xxh3_64(), []
    for message in dialogue.messages:
        prefix = running.intdigest()
        running.update(_hashed_form(message))
        if message.role == "agent" and not message.context:
            keys.append((prefix, running.intdigest()))
    return keys


def dialogue_key(dialogue: Dialogue) -> str:
    """Return what ties a label to its dialogue in any export of the logs: a hash that ignores what `turn_keys` does."""
    return xxh3_64(b"".join(map(_hashed_form, dialogue.messages))).hexdigest()


def _hashed_form(message: Message) -> bytes:
    return b"" if message.role == "system" else f"{message.role} {' '.join(message.text.split())}\n".encode()


def failed_calls(messages: Sequence[Message]) -> list[tuple[bool, ...]]:
    """Tell, for each message, which of its tool calls were answered with an error.

    Entry `i` has one flag for each of `messages[i].tool_calls`. A call with no result has not failed.
    """
    failed = [[False] * len(message.tool_calls) for message in messages]
    for result, (caller, call) in answered_calls(messages).items():
        failed[caller][call] |= messages[result].is_error
    return [tuple(flags) for flags in failed]


def answered_calls(messages: Sequence[Message]) -> dict[int, tuple[int, int]]:
    """Map the index of each tool result to its call: the index of the agent's message, and of the call within it."""
    matcher = _CallMatcher()
    answered = {}
    for index, message in enumerate(messages):
        number = matcher.step(index, message)
        if number is not None:
            answered[index] = matcher.calls[number]
    return answered


def link_results(messages: list[Message], call_ids: Mapping[int, Sequence[str]]) -> None:
    """Set `calls_back` where a result's id names another call than its place does.

    `call_ids` maps a message's index to the ids of its calls, or to the one id of a result. Messages keep no ids, so
    that equal replies are equal whatever the server called them.
    """
    matcher = _CallMatcher()
    unanswered: dict[str, list[int]] = {}
    for index, message in enumerate(messages):
        ids = call_ids.get(index, ())
        if message.tool_calls:
            batch: dict[str, list[int]] = {}
            for number, call_id in enumerate(ids, len(matcher.calls)):
                batch.setdefault(call_id, []).append(number)
            unanswered |= batch  # some servers use one id again and again
        elif ids and ids[0] and unanswered.get(ids[0]):
            number = unanswered[ids[0]].pop(0)
            if number != next(iter(matcher.waiting), None):
                message = messages[index] = message._replace(calls_back=len(matcher.calls) - number)
        matcher.step(index, message)


class _CallMatcher:
    """Walks through a dialogue, and gives each result the oldest waiting call unless it names another."""

    def __init__(self) -> None:
        self.calls: list[tuple[int, int]] = []
        self.waiting: dict[int, None] = {}
        """Indices into `calls`, oldest first."""
        self._last_role = ""

    def step(self, index: int, message: Message) -> int | None:
        """Take in the next message. For a result, return the index of its call in `calls`."""
        last_role, self._last_role = self._last_role, message.role
        if message.role == "tool":
            number = len(self.calls) - message.calls_back if message.calls_back else next(iter(self.waiting), -1)
            self.waiting.pop(number, None)
            return number if number >= 0 else None
        if message.role == "agent" and last_role != "agent":  # calls that were never answered wait no longer
            self.waiting.clear()
        for call in range(len(message.tool_calls)):
            self.waiting[len(self.calls)] = None
            self.calls.append((index, call))
        return None


_TAGS = {f"[{role.title()}]:": role for role in ROLES}
_TAG = "|".join(map(re.escape, _TAGS))
_ANY_TAG = re.compile(f"(?={_TAG})")
_ESCAPED_TAG = re.compile(rf"\\(?={_TAG})")
_TURN_START = re.compile(rf"(?:^|\s)({_TAG}) ?")


def render_message(message: Message) -> str:
    """`[Role]: text`. A tag inside the text gains a backslash, so it can never be read as a new turn."""
    return f"[{message.role.title()}]: " + _ANY_TAG.sub(r"\\", message.text)


def render(messages: Iterable[Message]) -> str:
    """`[User]: ... [Agent]: ...`, which `parse_rendered` reverses exactly."""
    return " ".join(map(render_message, messages))


def parse_rendered(prefix: str) -> list[Message]:
    """The roles and texts of a rendered prefix. Text before the first tag is a user message."""
    untagged, *parts = _TURN_START.split(prefix)
    turns: list[tuple[Role, str]] = [("user", untagged)] if untagged.strip() else []
    turns += [(_TAGS[tag], text) for tag, text in zip(parts[::2], parts[1::2], strict=True)]
    return [Message(role, _ESCAPED_TAG.sub("", text)) for role, text in turns]
