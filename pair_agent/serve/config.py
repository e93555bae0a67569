"""Settings of `pair serve` and `pair chat`."""

from pathlib import Path
from typing import Self

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from pair_agent.agent.config import AgentConfig, GeneratorConfig, UpstreamConfig

KEY_VARIABLE, PASSWORD_VARIABLE = "PAIR_API_KEY", "PAIR_PASSWORD"


class ServeConfig(AgentConfig, UpstreamConfig):
    model_config = ConfigDict(title="Server")

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in $PAIR_API_KEY."""
    port: int = Field(default=8000, ge=0, le=65535)
    """0 takes any free port."""
    device: str | None = None
    """Where PAIR runs, such as cpu or cuda:1. By default a GPU, if there is one."""
    temperature: float | None = Field(default=None, gt=0, le=2)
    """Draw the candidates at this temperature, whatever a request says. Held-out conversations keep their own."""
    holdout: float = Field(default=0, ge=0, le=1)
    """The share of conversations to leave unreranked. Requests then need an X-Conversation-Id header."""
    record: Path | None = None
    """A SQLite file in which to keep conversations and outcomes. Requests then need an X-Conversation-Id header."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Which conversations are held out. Servers with equal seeds agree."""
    max_megabytes: PositiveFloat = 8
    """The largest request body."""
    max_candidates: int = Field(default=128, ge=1, le=1024)
    """The most candidates in one rerank request."""
    max_queue: PositiveInt = 128
    """The most requests that may wait for scores, for the upstream, or for the store. Large ones get an eighth."""

    @model_validator(mode="after")
    def _check_proxy(self) -> Self:
        for name in ("llm", "temperature", *AgentConfig.model_fields):
            if not self.upstream and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"--{name.replace('_', '-')} is a setting of the proxy, which needs --upstream")
        return self


class ChatConfig(AgentConfig, GeneratorConfig):
    model_config = ConfigDict(title="Demo")

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a password in $PAIR_PASSWORD."""
    port: int = Field(default=7860, ge=0, le=65535)
    """0 takes any free port."""
    system: str | None = None
    """The system prompt. Without one, the demo model brings a flight desk's, with example turns."""
    temperature: float = Field(default=0.85, gt=0, le=2)
    """Where the page's control starts."""
    max_tokens: PositiveInt | None = None
    """The longest reply. By default 40 with the demo model, and 256 with your own."""
    record: Path = Path("runs/chats.sqlite")
    """Where a chat is saved once it is marked as resolved or not."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """Equal seeds give equal chats, unless an upstream ignores them."""
