"""How unlike the training logs a text is: its Mahalanobis distance from them."""

import torch
from torch import Tensor, nn

from pair_agent.reward.batch import Batch
from pair_agent.reward.texts import Index, Vectors


class Novelty(nn.Module):
    mean: Tensor
    whitener: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("whitener", torch.eye(size))

    def adapt(self, vectors: Vectors) -> None:
        sample = torch.from_numpy(vectors[:: 1 + len(vectors) // 20_000]).float()
        self.mean.copy_(sample.mean(0))
        centred = sample - sample.mean(0)
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(sample))
        self.whitener.copy_(axes * (variances.clamp_min(0) + 0.05 * variances.mean() + 1e-6).rsqrt())

    def forward(self, batch: Batch, choices: Index) -> Tensor:
        """(P, K) The log distance of each chosen candidate, plus that of its prefix's newest message."""
        vectors = torch.as_tensor(batch.table.vectors, device=self.mean.device).float()
        distances = ((vectors - self.mean) @ self.whitener).square().mean(1).log1p()
        candidates = batch.candidates[choices]
        newest, said = candidates.copy(), batch.ends > batch.starts[batch.dialogues]
        newest[said] = batch.rows[batch.ends[said] - 1, None]
        return distances[torch.from_numpy(candidates)] + distances[torch.from_numpy(newest)]
