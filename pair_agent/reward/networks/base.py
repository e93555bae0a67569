"""What every architecture takes and gives, so that one trainer and one reranker serve them all."""

from typing import ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from pair_agent.reward.batch import Batch, History
from pair_agent.reward.config import Architecture, Fusion
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.texts import Index

UNSCORED = -1e4
"""The fit logit of a pair that does not count."""


class Design(BaseModel):
    """All that decides which weights a model has. Format 1 names only the first two, and has these defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    vocabulary_size: int
    width: int
    architecture: Architecture = "turn-wise"
    fusion: Fusion = "concat"
    history_tokens: int = 256
    separate_encoders: bool = False
    labels: dict[str, list[str]] = {}
    """The classes of each label."""


class Output(NamedTuple):
    fit: Tensor
    """(P, A) Logits, not yet calibrated. A network may leave a pair that was not chosen UNSCORED."""
    advantage: Tensor
    """(P, K) For the chosen candidates, in the units of the targets."""
    prefixes: Tensor
    actions: Tensor
    """(P, 1 or K, width) and (P, K, width) What the label heads see."""
    answers: Tensor | None = None
    """(messages heard, A) Logits for: this message answers this candidate."""
    history: History | None = None


class Network(nn.Module):
    reads_tokens: ClassVar[bool] = False
    """Whether it runs the encoder on each prefix itself, in place of taking one vector for each message."""
    scores_all_pairs: ClassVar[bool] = True

    def forward(self, batch: Batch, choices: Index, encoder: TextEncoder, vectors: Tensor) -> Output:
        """`choices`, (P, K), picks the candidates that each prefix is asked about. `vectors` has the table's rows."""
        raise NotImplementedError
