"""Starting from a trained model: it gains the new logs' words and classes, and keeps what it knew."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from pair_agent.errors import PairError
from pair_agent.reward.calibration import Calibration
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.folder import WEIGHTS, find_folder, load_model
from pair_agent.reward.model import PairModel
from pair_agent.reward.networks.turn_wise import TurnWise
from pair_agent.reward.texts import Index
from pair_agent.reward.training.importance import Importance, load_importance
from pair_agent.reward.training.summary import Summary, read_summary

_OF_THE_DESIGN = ("architecture", "fusion", "width", "history_tokens", "separate_encoders")
_MAX_VOCABULARY = 100_000


@dataclass(frozen=True)
class Base:
    folder: Path
    model: PairModel
    summary: Summary
    importance: Importance

    @property
    def digest(self) -> str:
        return xxh3_64_hexdigest((self.folder / WEIGHTS).read_bytes())

    @classmethod
    def load(cls, name: str, config: TrainConfig) -> Self:
        folder = find_folder(name)
        base = cls(folder, model := load_model(folder), read_summary(folder)[0], load_importance(folder))
        fixed = {name: getattr(model.design, name) for name in _OF_THE_DESIGN}
        fixed |= {f"{kind}_tokens": budget for kind, budget in model.encoder.budgets.items()}
        fixed |= {"encoder": base.summary.encoder, "encoder_layers": model.encoder.backbone.config.num_hidden_layers}
        for setting, value in fixed.items():
            if getattr(config, setting) not in (value, TrainConfig.model_fields[setting].default, 0):
                raise PairError(f"An update keeps its model's --{setting.replace('_', '-')}, which is {value}.")
        return base

    def vocabulary(self, hashes: Index, rarities: NDArray[np.float64]) -> tuple[Index, NDArray[np.float64]]:
        """The model's grams as they were, and the commonest of these that are new."""
        assert isinstance(self.model.network, TurnWise)
        known, weights = (
            x.cpu().numpy() for x in (self.model.network.turns.vocabulary, self.model.network.turns.rarities)
        )
        new = np.flatnonzero(~np.isin(hashes, known))
        new = new[np.argsort(rarities[new], kind="stable")][: max(0, _MAX_VOCABULARY - len(known))]
        merged, first = np.unique(np.concatenate([known, hashes[new]]), return_index=True)
        return merged, np.concatenate([weights, rarities[new]])[first]

    def hand_over(self, model: PairModel) -> Importance:
        """Put its weights in a model that may have more grams and classes. Returns their importance, grown alike."""
        old, new = self.model.learned.state_dict(), model.learned.state_dict()
        turns = "network.turns."
        rows = (
            torch.searchsorted(new[turns + "vocabulary"], old[turns + "vocabulary"]) if turns + "grams" in old else None
        )

        def place(name: str, value: Tensor, into: Tensor) -> None:
            into[rows if name in (turns + "grams", turns + "vocabulary", turns + "rarities") else slice(len(value))] = (
                value
            )

        if rows is not None:
            new[turns + "grams"].zero_()
        for name, value in old.items():
            place(name, value, new[name])
        importance = {name: torch.zeros_like(weight) for name, weight in model.learned.named_parameters()}
        for name, fisher in self.importance.items():
            place(name, fisher, importance[name])
        return importance if self.importance else {}

    def calibration(self, new: Calibration, checked: int, with_outcomes: int) -> Calibration:
        """The old and the new, each weighed by its held-out dialogues: a small update cannot unsettle a large model.

        Of the `checked` new ones, only those `with_outcomes` bear on the advantage.
        """
        old, before, blend = self.model.calibration, self.summary.validation_dialogues, {}
        for name in Calibration.model_fields:
            of_advantage = name == "trust" or name.startswith("advantage")
            evidence = with_outcomes if of_advantage else checked
            share = 1 if of_advantage and not old.trust else evidence / max(1, evidence + before)
            blend[name] = (1 - share) * getattr(old, name) + share * getattr(new, name)
        return Calibration(**blend)
