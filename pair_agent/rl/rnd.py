"""Random network distillation (Burda et al. 2018): what a predictor has not yet learned to imitate is new."""

from typing import Any

import torch
from torch import Tensor, nn

from pair_agent.rl.mlp import mlp
from pair_agent.rl.normalise import RunningNorm


class RND(nn.Module):
    """Novelty of vectors. It has its own optimiser, and no gradient flows from it into what made the vectors.

    `state_dict` is all that scoring needs; `training_state` adds the optimiser, to go on fitting exactly.
    """

    def __init__(self, features: int, generator: torch.Generator, width: int = 64, learning_rate: float = 1e-3) -> None:
        super().__init__()
        self.inputs = RunningNorm((features,))
        self.errors = RunningNorm()
        self.target = mlp([features, width, width], generator).requires_grad_(False)
        self.predictor = mlp([features, width, width, width], generator)
        self.optimiser = torch.optim.Adam(self.predictor.parameters(), learning_rate)

    @torch.no_grad()
    def forward(self, vectors: Tensor) -> Tensor:
        """The predictor's raw error: (..., features) -> (...)."""
        return self._error(vectors)

    def reward(self, vectors: Tensor) -> Tensor:
        """The error, standardised by all the errors that this method has seen: (..., features) -> (...)."""
        if not self.inputs.count:  # or the errors on unscaled inputs would stay in the statistics for ever
            self.inputs.update(vectors)
        errors = self(vectors)
        self.errors.update(errors)
        return self.errors(errors)

    def fit(self, vectors: Tensor) -> float:
        """Take one step towards finding (..., features) familiar, and return the loss."""
        self.inputs.update(vectors)
        with torch.enable_grad():
            loss = self._error(vectors.detach()).mean()
            self.optimiser.zero_grad()
            loss.backward()
        self.optimiser.step()
        return loss.item()

    def training_state(self) -> dict[str, Any]:
        return {"weights": self.state_dict(), "optimiser": self.optimiser.state_dict()}

    def load_training_state(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state["weights"])
        self.optimiser.load_state_dict(state["optimiser"])

    def _error(self, vectors: Tensor) -> Tensor:
        inputs = self.inputs(vectors)
        return (self.predictor(inputs) - self.target(inputs)).square().mean(-1)
