"""What draws candidates from a language model. Everything here is in OpenAI's chat form."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from pair_agent.dialogue import Message
from pair_agent.errors import PairError
from pair_agent.logs.messages import to_openai
from pair_agent.logs.records import Record
from pair_agent.logs.values import shown


class Draw(NamedTuple):
    completion: Record
    """A chat completion with a choice for each sample, in the order drawn."""

    @property
    def messages(self) -> list[Record]:
        return [choice["message"] for choice in self.completion["choices"]]

    @property
    def texts(self) -> list[str]:
        return [message.get("content") or "" for message in self.messages]

    @property
    def usage(self) -> Record:
        """The tokens of all samples together. Empty if the server gave none."""
        return self.completion.get("usage") or {}


class Generator(Protocol):
    def generate(self, messages: Sequence[Any], n: int = 1, **options: Any) -> Draw:
        """From 1 to `n` replies. `options` have OpenAI's names, such as `temperature`, `max_tokens` and `tools`."""


def as_chat(messages: Sequence[Any]) -> list[Record]:
    """Dicts as they are, and SDK and `Message` objects as the dicts that a chat model takes."""
    if not isinstance(messages, list | tuple) or not messages:
        raise PairError(f"messages must be a list of at least one message, not {shown(messages)}")
    chat: list[Record] = []
    unanswered: list[str] = []
    for position, message in enumerate(messages):
        if isinstance(message, Message):
            role = "agent" if message.role == "staff" else message.role
            message = to_openai(message._replace(role=role, reward=None, labels=()))
            message = {key: value for key, value in message.items() if key not in ("is_error", "calls_back")}
            # Logs keep no ids of calls, and servers demand them.
            for number, call in enumerate(message.get("tool_calls", ())):
                call["id"] = f"{position:06}{number:03}"
                unanswered.append(call["id"])
            if role == "tool" and unanswered:
                message["tool_call_id"] = unanswered.pop(0)
        elif hasattr(message, "model_dump"):
            message = message.model_dump(exclude_none=True)
        elif not isinstance(message, dict):
            raise PairError(f"message {position + 1} must have a role and content, but is {shown(message)}")
        chat.append(message)
    return chat
