"""A PAIR model: an encoder, a network of any architecture, label heads, and the calibration of their outputs."""

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from pair_agent.dialogue import Message
from pair_agent.processes import to_device
from pair_agent.reward.data import Batch, HistoryCache
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.labels import Veto
from pair_agent.reward.networks import NETWORKS, ModelConfig, Network, NetworkOutput
from pair_agent.reward.scoring import VETO_COST, Calibration, Details
from pair_agent.reward.text import Index, Text


class PairModel(nn.Module):
    calibration: Calibration
    """It is set once the model has been trained or loaded."""

    def __init__(self, encoder: TextEncoder, config: ModelConfig, veto: Veto, dropout: float = 0.0) -> None:
        super().__init__()
        self.encoder, self.config, self.veto = encoder, config, veto
        self.network: Network = NETWORKS[config.architecture](config, encoder.size, dropout)
        self.labels = LabelHeads(config, dropout)
        self.novelty = Novelty(encoder.size)

    @property
    def learned(self) -> nn.Module:
        """Return all the modules but the encoder, which is saved apart."""
        return nn.ModuleDict({"network": self.network, "labels": self.labels, "novelty": self.novelty})

    def train(self, mode: bool = True) -> "PairModel":
        """The encoder never drops out: its vectors stay what they are in the cache, and tuning is faster."""
        super().train(mode)
        self.encoder.eval()
        return self

    def fingerprint(self) -> str:
        """Hash all that decides a score."""
        digest = xxh3_64(repr((self.encoder.fingerprint(), self.config, self.veto, self.calibration)).encode())
        for weight in self.learned.state_dict().values():
            digest.update(weight.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def text_of(self, candidate: Message) -> Text:
        text = Text.of(candidate)
        return text._replace(kind="action") if self.config.separate_encoders else text

    def vectors_of(self, batch: Batch, recompute: bool = False) -> tuple[Batch, Tensor]:
        """Return the batch and its table's vectors. `recompute` runs the encoder, whose tuning outdates the cache."""
        if not recompute:
            return batch, to_device(self.encoder.backbone.device, batch.table.vectors).float()
        if not self.config.separate_encoders:
            return batch, self.encoder(batch.table.tokens)
        batch = batch.with_separate_candidates()
        tokens, first = batch.table.tokens, batch.candidates.min()
        return batch, torch.cat([self.encoder(tokens[:first]), self.encoder(tokens[first:], of_actions=True)])

    def forward(self, batch: Batch, choices: Index, vectors: Tensor) -> NetworkOutput:
        return self.network(batch, choices, self.encoder, vectors)

    @torch.no_grad()
    def details(self, batch: Batch, choices: Index) -> tuple[list[list[Details]], HistoryCache | None]:
        """Score the candidates that `choices`, (P, K), picks for each prefix. Also return the history so far."""
        batch, vectors = self.vectors_of(batch)
        output = self(batch, choices, vectors)
        fit = output.fit.gather(1, to_device(vectors.device, choices))
        novelty = self.novelty(batch, choices, vectors)
        numbers = self.calibration.apply(fit, output.advantage, novelty).tolist()
        rows = [[Details(zip(Details.FIELDS, values, strict=True)) for values in row] for row in numbers]
        if self.labels:
            chances = [logits.softmax(-1).tolist() for logits in self.labels(output)]
            for prefix, choice in np.ndindex(choices.shape):
                self._add_labels(rows[prefix][choice], [label[prefix][choice] for label in chances])
        return rows, output.history

    def _add_labels(self, details: Details, chances: list[list[float]]) -> None:
        labels = details["labels"] = {
            name: dict(zip(classes, values, strict=True))
            for (name, classes), values in zip(self.config.labels.items(), chances, strict=True)
        }
        details["vetoed"] = any(
            sum(labels[name][value] for value in ruled_out) > self.veto.threshold
            for name, ruled_out in self.veto.classes.items()
        )
        details["score"] -= VETO_COST * details["vetoed"]


class LabelHeads(nn.ModuleList):
    """Each head predicts the class of one label from a prefix and an action."""

    def __init__(self, config: ModelConfig, dropout: float) -> None:
        super().__init__(
            nn.Sequential(nn.Linear(2 * config.width, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, len(classes)))
            for classes in config.labels.values()
        )

    def forward(self, output: NetworkOutput) -> list[Tensor]:
        """Return logits for each label: (P, K, classes)."""
        return [head(torch.cat([output.prefixes.expand_as(output.actions), output.actions], -1)) for head in self]


class Novelty(nn.Module):
    """This measures how unlike the training logs a text is, by its Mahalanobis distance from them."""

    mean: Tensor
    whitener: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("whitener", torch.eye(size))

    def fit(self, sample: Tensor, kept: float = 0.0) -> None:
        """Fit the mean and covariance of the training vectors, (texts, size). Earlier ones keep the share `kept`."""
        sample = sample.to(self.mean)
        centred = sample - sample.mean(0)
        covariance = centred.T @ centred / len(sample)
        covariance.diagonal().add_(0.05 * covariance.diagonal().mean() + 1e-6)

        old_root = torch.linalg.inv(self.whitener)
        shift = sample.mean(0) - self.mean
        covariance = covariance.lerp(old_root.T @ old_root, kept) + kept * (1 - kept) * shift.outer(shift)
        variances, axes = torch.linalg.eigh(covariance)
        self.mean.add_(shift, alpha=1 - kept)
        self.whitener.copy_(axes * variances.clamp_min(1e-6).rsqrt())

    def forward(self, batch: Batch, choices: Index, vectors: Tensor) -> Tensor:
        """Return the log distance of each chosen candidate, plus that of its prefix's newest message: (P, K)."""
        distances = ((vectors - self.mean) @ self.whitener).square().mean(1).log1p()
        candidates = batch.candidates[choices]
        newest = candidates.copy()  # for an empty prefix, the candidate counts twice
        nonempty = batch.ends > batch.starts[batch.dialogues]
        newest[nonempty] = batch.rows[batch.ends[nonempty] - batch.past_length - 1, None]
        return distances[to_device(vectors.device, candidates)] + distances[to_device(vectors.device, newest)]
