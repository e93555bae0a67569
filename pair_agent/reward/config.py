"""Settings of `pair build` and `pair train`."""

from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from pair_agent.logs.options import LogOptions


class BuildConfig(LogOptions):
    model_config = ConfigDict(title="Advantages and encoding")

    expert: bool = False
    """Take logs without outcomes as demonstrations."""
    estimator: Literal["gae", "monte-carlo", "moving-average", "fqe"] = "gae"
    """How outcomes become advantages: GAE, the return less V(prefix) or a moving average, or fitted Q evaluation."""
    gamma: float = Field(default=1.0, gt=0, le=1)
    """The discount for each agent turn. Below 1, it rewards whatever ends a dialogue sooner."""
    gae_lambda: float = Field(default=0.4, ge=0, le=1)
    """0 credits a turn with the change in V(prefix) that follows it, and 1 with the whole outcome."""
    encoder: str | None = None
    """A Hugging Face encoder, by name or folder. By default it is chosen by the logs' language."""
    encoder_layers: NonNegativeInt | None = None
    """Use only the encoder's first layers; 0 is all of them. Large logs get fewer of a default encoder."""
    message_tokens: int = Field(default=384, ge=16)
    """How much of a user or agent message the encoder reads: half from each end."""
    tool_tokens: int = Field(default=128, ge=16)
    """The same for a tool result. The word overlap still sees all of it."""
    system_tokens: int = Field(default=64, ge=16)
    """The same for a system message."""
    cache_dir: Path | None = None
    """Where message vectors are kept between runs. By default $PAIR_CACHE, or the user's cache folder."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Equal seeds give equal results. Splits do not depend on it."""


class TrainConfig(BuildConfig):
    model_config = ConfigDict(title="Training")

    epochs: PositiveInt | None = None
    """The most passes over the logs. By default 3 to 30, and fewer for larger logs."""
    patience: PositiveInt = 4
    """Stop after this many epochs without a better validation loss."""
    batch_actions: int | None = Field(default=None, ge=2, le=400)
    """About how many agent turns a step takes. They are each other's negatives. By default 48 to 128, by size."""
    learning_rate: PositiveFloat = 3e-3
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0.05
    """Decoupled weight decay."""
    dropout: float = Field(default=0.15, ge=0, le=0.5)
    """The share of inputs and hidden units dropped in training."""
    width: int = Field(default=256, ge=16)
    """The size of the model's hidden states."""
    overwrite: bool = False
    """Replace the model that is already in the output folder."""
