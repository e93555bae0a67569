"""A PAIR model: an encoder, a network of any architecture, and what makes their outputs into scores."""

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from xxhash import xxh3_64

from pair_agent.dialogue import Message
from pair_agent.reward.batch import Batch, History, on
from pair_agent.reward.calibration import Calibration, Details
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.labels import Classes, LabelHeads
from pair_agent.reward.networks.base import Design, Network, Output
from pair_agent.reward.networks.flat import Cross, Flat
from pair_agent.reward.networks.turn_wise import TurnWise
from pair_agent.reward.novelty import Novelty
from pair_agent.reward.texts import Index, Text

NETWORKS: dict[str, type[TurnWise | Flat | Cross]] = {"turn-wise": TurnWise, "flat": Flat, "cross": Cross}
VETO_COST = 1000
"""More than any two scores differ by."""


class Veto(BaseModel):
    """A candidate is ruled out when, for any label, these classes together are likelier than the threshold."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    classes: Classes = {}
    threshold: float = 0.5


class PairModel(nn.Module):
    calibration: Calibration
    """Set once it has been trained or loaded."""

    def __init__(self, encoder: TextEncoder, design: Design, veto: Veto, dropout: float = 0.0) -> None:
        super().__init__()
        self.encoder, self.design, self.veto = encoder, design, veto
        self.network: Network = NETWORKS[design.architecture](design, encoder.size, dropout)
        self.labels, self.novelty = LabelHeads(design, dropout), Novelty(encoder.size)

    @property
    def learned(self) -> nn.Module:
        """All but the encoder."""
        return nn.ModuleDict({"network": self.network, "labels": self.labels, "novelty": self.novelty})

    def train(self, mode: bool = True) -> "PairModel":
        """The encoder never drops out: its vectors stay what they are in the cache, and tuning is faster."""
        super().train(mode)
        self.encoder.eval()
        return self

    def fingerprint(self) -> str:
        """A hash of all that decides a score."""
        digest = xxh3_64(repr((self.encoder.fingerprint(), self.design, self.veto, self.calibration)).encode())
        for weight in self.learned.state_dict().values():
            digest.update(weight.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def text_of(self, candidate: Message) -> Text:
        text = Text.of(candidate)
        return text._replace(kind="action") if self.design.separate_encoders else text

    def vectors_of(self, batch: Batch, afresh: bool = False) -> tuple[Batch, Tensor]:
        """The table's vectors. While the encoder is tuned they are made `afresh`, each text once by each encoder."""
        if not afresh:
            return batch, on(self.encoder.backbone.device, batch.table.vectors).float()
        if not self.design.separate_encoders:
            return batch, self.encoder(batch.table.tokens)
        batch = batch.apart()
        tokens, first = batch.table.tokens, batch.candidates.min()
        return batch, torch.cat([self.encoder(tokens[:first]), self.encoder(tokens[first:], of_actions=True)])

    def forward(self, batch: Batch, choices: Index, vectors: Tensor) -> Output:
        return self.network(batch, choices, self.encoder, vectors)

    @torch.no_grad()
    def details(self, batch: Batch, choices: Index) -> tuple[list[list[Details]], History | None]:
        """For the candidates that `choices`, (P, K), picks for each prefix; and what a later turn can go on from."""
        batch, vectors = self.vectors_of(batch)
        output = self(batch, choices, vectors)
        fit = output.fit.gather(1, on(vectors.device, choices))
        numbers = self.calibration.apply(fit, output.advantage, self.novelty(batch, choices, vectors)).tolist()
        rows = [[Details(zip(Details.FIELDS, values, strict=True)) for values in row] for row in numbers]
        if self.labels:
            chances = [logits.softmax(-1).tolist() for logits in self.labels(output)]
            for prefix, choice in np.ndindex(choices.shape):
                self._label(rows[prefix][choice], [label[prefix][choice] for label in chances])
        return rows, output.history

    def _label(self, details: Details, chances: list[list[float]]) -> None:
        labels = details["labels"] = {
            name: dict(zip(classes, values, strict=True))
            for (name, classes), values in zip(self.design.labels.items(), chances, strict=True)
        }
        details["vetoed"] = any(
            sum(labels[name][value] for value in ruled_out) > self.veto.threshold
            for name, ruled_out in self.veto.classes.items()
        )
        details["score"] -= VETO_COST * details["vetoed"]
