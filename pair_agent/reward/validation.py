"""What a network does on held-out dialogues: its losses for early stopping, and its calibration."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from pair_agent.reward.advantages import Advantages
from pair_agent.reward.calibration import Calibration, platt, trust_in
from pair_agent.reward.encoded import Floats, Turns
from pair_agent.reward.losses import losses, negatives_of
from pair_agent.reward.network import TurnWise
from pair_agent.reward.novelty import Novelty
from pair_agent.reward.sampler import Sampler
from pair_agent.reward.texts import Index


@dataclass(frozen=True)
class Validation:
    """Each array has an entry for each action, but `other_fit`."""

    actions: Index
    fit_loss: Floats
    advantage_loss: Floats
    fit: Floats
    other_fit: Floats
    """The logits of other logged replies, from similar dialogues."""
    selection: Floats
    """The chance that the logged reply beats nine of those."""
    advantage: Floats
    novelty: Floats

    @classmethod
    @torch.no_grad()
    def of(cls, network: TurnWise, novelty: Novelty, sampler: Sampler, targets: Floats) -> "Validation":
        columns = defaultdict(list)
        for dialogues in sampler.plan(0):
            batch, actions = sampler.example(dialogues, 0)
            logged = np.arange(len(actions))[:, None]
            output = network(batch, logged)
            device = output.fit.device
            loss = losses(output, batch, torch.as_tensor(targets[actions], device=device).float())
            fit, others = output.fit[:, : len(actions)], negatives_of(batch, device)[:, : len(actions)]
            beaten = ((fit < fit.diagonal()[:, None]) & others).sum(1, keepdim=True)
            drawn = torch.arange(9, device=device)
            chances = (beaten - drawn).clamp_min(0) / (others.sum(1, keepdim=True) - drawn).clamp_min(1)
            parts = {
                "actions": torch.from_numpy(actions),
                "fit_loss": loss.fit.expand(len(actions)),
                "advantage_loss": loss.advantage.expand(len(actions)),
                "fit": fit.diagonal(),
                "other_fit": fit[others][::7],
                "selection": chances.prod(1)[others.sum(1) >= 9],
                "advantage": output.advantage[:, 0],
                "novelty": novelty(batch, logged)[:, 0],
            }
            for name, part in parts.items():
                columns[name].append(part.cpu().numpy().astype(int if name == "actions" else float))
        return cls(**{name: np.concatenate(parts) for name, parts in columns.items()})

    def calibration(self, turns: Turns, advantages: Advantages) -> Calibration:
        targets = advantages.targets[self.actions]
        known = np.isfinite(targets)
        clusters = turns.logs.clusters[turns.dialogue_of[self.actions[known]]].astype(np.int64)
        slope, intercept = platt(self.fit, self.other_fit)
        return Calibration(
            fit_slope=slope,
            fit_intercept=intercept,
            trust=trust_in(self.advantage[known], targets[known], clusters),
            advantage_mean=advantages.mean,
            advantage_scale=advantages.scale,
            novelty_mean=self.novelty.mean(),
            novelty_deviation=self.novelty.std() + 1e-2,
        )
