"""A generator draws samples from a language model. Everything here is in OpenAI's chat form."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

from pair_agent.agent.samples import read_sample
from pair_agent.dialogue import Message, Record
from pair_agent.errors import PairError
from pair_agent.logs.values import shown
from pair_agent.logs.writing import to_openai


class SampledText(str):
    """A sample's content, without any thinking. It keeps its choice, which tells whether it was cut off."""

    choice: Record


class Draw(NamedTuple):
    completion: Record
    """A chat completion with a choice for each sample, in the order drawn."""

    @property
    def messages(self) -> list[Record]:
        return [choice["message"] for choice in self.completion["choices"]]

    @property
    def texts(self) -> list[str]:
        texts: list[str] = []
        for choice in self.completion["choices"]:
            text = SampledText(read_sample(choice, {}).action.content)
            text.choice = choice
            texts.append(text)
        return texts

    @property
    def usage(self) -> Record:
        """Return the tokens of all samples together. It is empty if the server gave none."""
        return self.completion.get("usage") or {}


class Generator(Protocol):
    def generate(self, messages: Sequence[Any], n: int = 1, **options: Any) -> Draw:
        """Draw from 1 to `n` replies. `options` have OpenAI's names, such as `temperature` and `tools`."""


def as_chat(messages: Sequence[Any]) -> list[Record]:
    """Turn SDK and `Message` objects into the dicts that a chat model takes. Dicts stay as they are."""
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


def with_seed_offset(options: Record, offset: int) -> Record:
    """Give a further request a seed of its own, as one seed would give one reply. A negative seed stays random."""
    seed = options.get("seed")
    return options | {"seed": seed + offset} if type(seed) is int and seed >= 0 else options


def total_usage(usages: Iterable[Any]) -> Record:
    """Add up the token counts of several answers, their nested details included."""
    return reduce(_added, [usage for usage in usages if isinstance(usage, dict)], {})


def _added(left: Any, right: Any) -> Any:
    if isinstance(left, dict) and isinstance(right, dict):
        return {name: _added(left.get(name), right.get(name)) for name in left | right}
    if type(left) in (int, float) and type(right) in (int, float):
        return left + right
    return right if left is None else left
