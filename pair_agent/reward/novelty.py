"""How unlike the training logs a text is: its Mahalanobis distance from them."""

import torch
from torch import Tensor, nn

from pair_agent.reward.batch import Batch, on
from pair_agent.reward.texts import Index


class Novelty(nn.Module):
    mean: Tensor
    whitener: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("whitener", torch.eye(size))

    def adapt(self, sample: Tensor, kept: float = 0.0) -> None:
        """Find (texts, size) familiar. What was familiar before keeps the share `kept` of the mixture."""
        sample, before = sample.to(self.mean), torch.linalg.inv(self.whitener)
        centred, shift = sample - sample.mean(0), sample.mean(0) - self.mean
        covariance = centred.T @ centred / len(sample)
        covariance.diagonal().add_(0.05 * covariance.diagonal().mean() + 1e-6)
        covariance = covariance.lerp(before.T @ before, kept) + kept * (1 - kept) * shift.outer(shift)
        variances, axes = torch.linalg.eigh(covariance)
        self.mean.add_(shift, alpha=1 - kept)
        self.whitener.copy_(axes * variances.clamp_min(1e-6).rsqrt())

    def forward(self, batch: Batch, choices: Index, vectors: Tensor) -> Tensor:
        """(P, K) The log distance of each chosen candidate, plus that of its prefix's newest message."""
        distances = ((vectors - self.mean) @ self.whitener).square().mean(1).log1p()
        candidates = batch.candidates[choices]
        newest, said = candidates.copy(), batch.ends > batch.starts[batch.dialogues]
        newest[said] = batch.rows[batch.ends[said] - batch.skipped - 1, None]
        return distances[on(vectors.device, candidates)] + distances[on(vectors.device, newest)]
