"""Aids to exploration: count bonuses, random network distillation and parameter noise."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pair_agent.rl.modules import RunningNorm, mlp

_HASH_PRIME = 2**31 - 1
_RND_WIDTH = 64


class CountBonus(nn.Module):
    """This gives the bonus 1 / sqrt(N(s)) over hashed states (Tang et al. 2017).

    Visits are counted over a whole run or, if `episodic`, within each environment's episode.
    """

    counts: Tensor
    multipliers: Tensor

    def __init__(self, features: int, num_envs: int, episodic: bool, generator: torch.Generator) -> None:
        super().__init__()
        self.episodic = episodic
        self.register_buffer("counts", torch.zeros((num_envs, 2**13) if episodic else (1, 2**21), dtype=torch.int32))
        self.register_buffer("multipliers", torch.randint(1, _HASH_PRIME, (features,), generator=generator))

    def forward(self, states: Tensor, ends: Tensor) -> Tensor:
        """Count ordered visits, and give their bonuses: (steps, envs, features), (steps, envs) -> (steps, envs)."""
        buckets = (states * self.multipliers).sum(-1) % _HASH_PRIME % self.counts.shape[1]
        tables = torch.arange(states.shape[1]) % len(self.counts)
        visits = torch.empty(buckets.shape)
        for step, bucket in enumerate(buckets):
            self.counts.index_put_((tables, bucket), self.counts.new_ones(()), accumulate=True)
            visits[step] = self.counts[tables, bucket]
            if self.episodic:
                self.counts.index_fill_(0, tables[ends[step]], 0)
        return visits.rsqrt()


class RND(nn.Module):
    """Random network distillation (Burda et al. 2018) calls new what a predictor has not yet learned to imitate.

    It has its own optimiser, and no gradient flows from it into what made the vectors.

    `state_dict` is all that scoring needs; `training_state` adds the optimiser, to go on fitting exactly.
    """

    def __init__(self, features: int, generator: torch.Generator) -> None:
        super().__init__()
        self.inputs = RunningNorm((features,))
        self.errors = RunningNorm()
        self.target = mlp([features, _RND_WIDTH, _RND_WIDTH], generator).requires_grad_(False)
        self.predictor = mlp([features, _RND_WIDTH, _RND_WIDTH, _RND_WIDTH], generator)
        self.optimiser = torch.optim.Adam(self.predictor.parameters(), lr=1e-3)

    @torch.no_grad()
    def forward(self, vectors: Tensor) -> Tensor:
        """Return the predictor's raw error: (..., features) -> (...)."""
        return self._error(vectors)

    def reward(self, vectors: Tensor) -> Tensor:
        """Return the error, standardised by all the errors that this method has seen: (..., features) -> (...)."""
        if not self.inputs.count:  # or the errors on unscaled inputs would stay in the statistics for ever
            self.inputs.update(vectors)
        errors = self(vectors)
        self.errors.update(errors)
        return self.errors(errors)

    def fit(self, vectors: Tensor) -> float:
        """Take one gradient step of the predictor on (..., features), and return the loss."""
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


class ParameterNoise(nn.Module):
    """This adds Gaussian noise to weights, scaled to move the policy by about `target_kl` (Plappert et al. 2018)."""

    scale: Tensor

    def __init__(self, parameters: Iterable[Tensor], target_kl: float) -> None:
        super().__init__()
        self._perturbed = list(parameters)
        self.target_kl = target_kl
        self.register_buffer("scale", torch.tensor(0.01))

    @contextmanager
    def applied(self, generator: torch.Generator) -> Iterator[None]:
        """Add one draw of noise for the length of the block, and keep whatever is learned inside it.

        Act and update in one block: the noisy policy is then on both sides of PPO's ratio.
        """
        draws = [self.scale * torch.randn(parameter.shape, generator=generator) for parameter in self._perturbed]
        self._shift(draws, 1)
        try:
            yield
        finally:
            self._shift(draws, -1)

    def adapt(self, kl: float) -> None:
        """Move the scale a little towards the target, given the divergence that the last draw caused."""
        self.scale *= 1.05 if kl < self.target_kl else 1 / 1.05

    @torch.no_grad()
    def _shift(self, draws: list[Tensor], sign: int) -> None:
        for parameter, draw in zip(self._perturbed, draws, strict=True):
            parameter.add_(draw, alpha=sign)
