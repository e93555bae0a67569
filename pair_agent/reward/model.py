"""A PAIR model, and its folder on disk: JSON and safetensors, with no pickle and no text from the logs."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import orjson
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from pair_agent.errors import PairError
from pair_agent.reward.batch import Batch
from pair_agent.reward.calibration import Calibration
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.network import TurnWise
from pair_agent.reward.novelty import Novelty
from pair_agent.reward.texts import Index, Kind

FORMAT_VERSION = 1
MANIFEST, WEIGHTS, ENCODER = "pair.json", "pair.safetensors", "encoder"


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: int = FORMAT_VERSION
    budgets: dict[Kind, int]
    vocabulary_size: int
    width: int
    calibration: Calibration


@dataclass
class PairModel:
    encoder: TextEncoder
    network: TurnWise
    novelty: Novelty
    calibration: Calibration

    @torch.no_grad()
    def details(self, batch: Batch, choices: Index) -> Tensor:
        """(P, K, 4) The fields of `Details` for the candidates that `choices`, (P, K), picks for each prefix."""
        output = self.network(batch, choices)
        fit = output.fit.gather(1, torch.as_tensor(choices, device=output.fit.device))
        return self.calibration.apply(fit, output.advantage, self.novelty(batch, choices))

    def to(self, device: torch.device | str) -> Self:
        for part in (self.encoder, self.network, self.novelty):
            part.to(device)
        return self

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.encoder.save(folder / ENCODER)
        save_file(_learned(self.network, self.novelty).state_dict(), folder / WEIGHTS)
        manifest = Manifest(
            budgets=self.encoder.budgets,
            vocabulary_size=len(self.network.turns.vocabulary),
            width=self.network.sequence.hidden_size,
            calibration=self.calibration,
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        for weights in folder.rglob("*.safetensors"):  # written for their owner alone, which a server may not be
            shutil.copymode(folder / MANIFEST, weights)

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise PairError(f"{folder} is not a PAIR model: it has no {MANIFEST}. `pair train` makes one.")
        try:
            fields = orjson.loads((folder / MANIFEST).read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise PairError(f"{folder} has model format {fields['format_version']}. Upgrade pair_agent to open it.")
            manifest = Manifest(**fields)
            if not (folder / ENCODER).is_dir():  # or its path would be looked up as a name on the Hub
                raise FileNotFoundError(f"it has no {ENCODER} folder")
            encoder = TextEncoder.load(folder / ENCODER, manifest.budgets, complete=True)
            with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
                network, novelty = (
                    TurnWise(encoder.size, manifest.vocabulary_size, manifest.width),
                    Novelty(encoder.size),
                )
            _learned(network, novelty).load_state_dict(load_file(folder / WEIGHTS))
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError, ValidationError) as error:
            raise PairError(f"The model in {folder} is damaged: {' '.join(str(error).split())[:300]}") from None
        return cls(encoder, network.eval(), novelty, manifest.calibration)


def _learned(network: TurnWise, novelty: Novelty) -> nn.Module:
    return nn.ModuleDict({"network": network, "novelty": novelty})
