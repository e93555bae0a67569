"""What the proxy needs to know of a protocol. A new one is a subclass of `Protocol`, listed in `proxy.PROTOCOLS`.

A request goes upstream in its own protocol, and an answer comes back as the upstream wrote it. They are translated
into OpenAI's chat form only to be checked, scored and recorded, so that all of that is written once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from pair_agent.dialogue import Record


class Protocol(ABC):
    path: str
    """The route, below /v1."""
    has_n = False
    """Whether one request can ask for several samples."""
    stream_end = b""
    """What follows the last event of a stream."""

    @abstractmethod
    def chat_request(self, body: Record) -> Record:
        """Translate a request's messages, tools, tool choice and format."""

    def obstacle(self, body: Record) -> str | None:
        """Name what makes it wrong to draw several samples for this request, if anything does."""
        return None

    @abstractmethod
    def chat_choices(self, answer: Record) -> list[Record]:
        """Translate an answer's replies, each into a `message` and a `finish_reason`. An error has none."""

    @abstractmethod
    def fixed_answer(self, text: str, model: Any) -> Record:
        """Write an answer that says `text`, for the fallback reply."""

    @abstractmethod
    def events(self, answer: Record, body: Record) -> Iterator[Record]:
        """Turn a finished answer into the events of a stream."""

    @abstractmethod
    def assemble(self, events: list[Record]) -> Record:
        """Turn a stream's events into the finished answer."""

    @abstractmethod
    def has_output(self, event: Record) -> bool:
        """Say whether an event holds part of the reply or of its thinking."""

    def is_last(self, event: Record) -> bool:
        """Say whether a client takes this event as the end of the stream."""
        return False
