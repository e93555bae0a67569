"""A PAIR model: an encoder, a network, label heads, a model of calls, the meaning check, and their calibration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from pair_agent.dialogue import Message
from pair_agent.processes import to_device
from pair_agent.reward.call_model import CallModel
from pair_agent.reward.data import Batch, HistoryCache
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.labels import Veto
from pair_agent.reward.meaning import MeaningCheck
from pair_agent.reward.networks import NETWORKS, ModelConfig, Network, NetworkOutput
from pair_agent.reward.scoring import VETO_COST, Calibration, Details, Signals
from pair_agent.reward.text import Floats, Index, Text


class Prediction(NamedTuple):
    """This is the network's output for some candidates of one prefix."""

    numbers: Floats  # (candidates, 4) the first fields of `Signals`
    label_chances: list[Floats]  # (candidates, classes) for each label

    def take(self, candidates: Sequence[int]) -> "Prediction":
        return Prediction(self.numbers[candidates], [chances[candidates] for chances in self.label_chances])


class PairModel(nn.Module):
    calibration: Calibration
    """It is set once the model has been trained or loaded."""

    def __init__(self, encoder: TextEncoder, config: ModelConfig, veto: Veto, dropout: float = 0.0) -> None:
        super().__init__()
        self.encoder, self.config, self.veto = encoder, config, veto
        self.network: Network = NETWORKS[config.architecture](config, encoder.size, dropout)
        self.labels = LabelHeads(config, dropout)
        self.novelty = Novelty(encoder.size)
        self.calls: CallModel | None = None
        self.meaning: MeaningCheck | None = None
        self.score_quantiles: list[float] = []
        """These are evenly spaced quantiles of the scores of held-out logged actions."""

    @property
    def learned(self) -> nn.Module:
        """Return all the modules that training fits by gradient, but for the encoder, which is saved apart."""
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
        if self.calls:
            digest.update(self.calls.linear.weights.tobytes())
        if self.meaning:
            digest.update(self.meaning.head.weight.detach().cpu().numpy().data)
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
    def predict(self, batch: Batch, choices: Index) -> tuple[list[Prediction], HistoryCache | None]:
        """Run the network on the candidates that `choices`, (P, K), picks. Also return the history for a later turn."""
        batch, vectors = self.vectors_of(batch)
        output = self(batch, choices, vectors)
        fit = output.fit.gather(1, to_device(vectors.device, choices))
        numbers = (
            torch.stack([fit, output.advantage, *self.novelty(batch, choices, vectors)], -1).cpu().double().numpy()
        )
        chances = [logits.softmax(-1).cpu().numpy() for logits in self.labels(output)]
        return [
            Prediction(row, [label[index] for label in chances]) for index, row in enumerate(numbers)
        ], output.history

    def details(
        self, prefix: Sequence[Message], candidates: Sequence[Message], prediction: Prediction, soundness: Floats | None
    ) -> list[Details]:
        """Combine the network's prediction, the risks of the calls and the meaning check's logits."""
        calls = self.calls
        risks = calls.excess_risks(prefix, candidates) if calls and calls.trust.any() else None
        after_tool = bool(prefix) and prefix[-1].role == "tool"
        signals = Signals(*prediction.numbers.T)._replace(call_risks=risks, soundness=soundness, after_tool=after_tool)
        fields = self.calibration.apply(signals, calls.trust if calls else None)
        rows = [Details(zip(fields, values, strict=True)) for values in np.column_stack(list(fields.values())).tolist()]
        for index, details in enumerate(rows):
            if calls:
                details["known"] = calls.knows(candidates[index])
            if prediction.label_chances:
                self._add_labels(details, [chances[index].tolist() for chances in prediction.label_chances])
        return rows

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

    def forward(self, batch: Batch, choices: Index, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log distance of each chosen candidate, and that of its prefix's newest message: each (P, K)."""
        distances = ((vectors - self.mean) @ self.whitener).square().mean(1).log1p()
        candidates = batch.candidates[choices]
        newest = candidates.copy()  # for an empty prefix, the candidate counts twice
        nonempty = batch.ends > batch.starts[batch.dialogues]
        newest[nonempty] = batch.rows[batch.ends[nonempty] - batch.past_length - 1, None]
        return distances[to_device(vectors.device, candidates)], distances[to_device(vectors.device, newest)]
