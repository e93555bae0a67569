"""The project's vocabulary: messages, dialogues, and the one way that they become text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Role = Literal["system", "user", "agent", "tool", "staff"]
"""`staff` is a person who took over from the agent: context for later turns, never an action."""

ROLES: tuple[Role, ...] = ("system", "user", "agent", "tool", "staff")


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

    @property
    def actions(self) -> list[int]:
        """The index in `messages` of each agent turn."""
        return [index for index, message in enumerate(self.messages) if message.role == "agent" and not message.context]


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
