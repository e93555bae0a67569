"""The settings of `pair serve`."""

from pathlib import Path
from typing import Self

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from pair_agent.agent.config import AgentConfig, UpstreamConfig

KEY_VARIABLE = "PAIR_API_KEY"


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
