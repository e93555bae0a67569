"""The settings of `pair chat`."""

from pathlib import Path

from pydantic import ConfigDict, Field, PositiveInt

from pair_agent.agent.config import AgentConfig, GeneratorConfig

PASSWORD_VARIABLE = "PAIR_PASSWORD"
TEMPERATURE = 0.85


class ChatConfig(AgentConfig, GeneratorConfig):
    model_config = ConfigDict(title="Demo")

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a password in $PAIR_PASSWORD."""
    port: int = Field(default=7860, ge=0, le=65535)
    """0 takes any free port."""
    system: str | None = None
    """The system prompt. With neither one nor a model, the agent works at a flight desk."""
    always_n: bool = True
    """Draw all --n samples at every turn, so that the page has them to show."""
    temperature: float | None = Field(default=None, gt=0, le=2)
    """Where the page's control starts. By default it is 0.85. An upstream then gets none until the control is moved."""
    max_tokens: PositiveInt | None = None
    """The longest reply. By default it is 60 at the desk, 256 with another local model, and an upstream's own."""
    record: Path = Path("runs/chats.sqlite")
    """Where a chat is saved once it is marked as resolved or not."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """Equal seeds give equal chats, unless an upstream ignores them."""
