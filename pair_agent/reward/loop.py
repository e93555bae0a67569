"""The training loop."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator

from pair_agent.errors import PairError
from pair_agent.progress import console, progress, say
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.encoded import Floats
from pair_agent.reward.losses import losses
from pair_agent.reward.network import TurnWise
from pair_agent.reward.optimiser import Whitened
from pair_agent.reward.sampler import Sampler
from pair_agent.reward.validation import Validation

_WARMUP_STEPS = 30
_EXPLAINED_WORTH = 10
"""In early stopping, a hundredth of the advantage's variance is worth a tenth of a nat of fit."""


class Epoch(NamedTuple):
    epoch: int
    training_loss: float
    validation_fit_loss: float
    validation_advantage_explained: float


def fit(
    network: TurnWise,
    sampler: Sampler,
    targets: Floats,
    validate: Callable[[TurnWise], Validation],
    config: TrainConfig,
    accelerator: Accelerator,
) -> tuple[TurnWise, list[Epoch]]:
    """Returns the running average of the weights at the best epoch, and what every epoch measured."""
    epochs = config.epochs or int(np.clip(round(1300 / math.sqrt(sampler.actions)), 3, 30))
    plans = [sampler.plan(epoch) for epoch in range(epochs)]
    steps = sum(map(len, plans))
    optimiser = _optimiser(network.to(accelerator.device), config)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / _WARMUP_STEPS, 1, 1.5 * (1 - step / steps))
    )
    average = deepcopy(network).eval()
    network, optimiser = accelerator.prepare(network, optimiser)
    best, best_loss, best_epoch, history, step = average, math.inf, 0, [], 0

    with progress("Training", steps) as advance:
        for epoch, plan in enumerate(plans):
            total = 0.0
            for dialogues in plan:
                example = sampler.example(dialogues, epoch)
                output = network(example.batch, np.arange(len(example.actions))[:, None])
                loss = losses(output, example, output.fit.new_tensor(targets[example.actions])).total
                if not loss.isfinite():
                    raise PairError("Training diverged. Lower --learning-rate.")
                accelerator.backward(loss)
                accelerator.clip_grad_norm_(network.parameters(), 1.0)
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
                step += 1
                _follow(average, network, 1 / (1 + step / 12))
                total += loss.item()
                advance(note=f"epoch {epoch + 1}, loss {loss.item():.2f}")

            held_out = validate(average)
            history.append(Epoch(epoch + 1, total / len(plan), float(held_out.fit_loss.mean()), held_out.explained))
            if not console.is_terminal:  # where there is no bar
                say(f"Epoch {epoch + 1} of {epochs}: validation fit loss {held_out.fit_loss.mean():.3f}")
            # An advantage that overfits costs nothing here, as calibration will shrink it: the fit may go on learning.
            if (held_out_loss := held_out.fit_loss.mean() - _EXPLAINED_WORTH * held_out.explained) < best_loss:
                best, best_loss, best_epoch = deepcopy(average), held_out_loss, epoch
            elif epoch - best_epoch >= config.patience:
                break
    say(f"Trained for {len(history)} of at most {epochs} epochs, and kept epoch {best_epoch + 1}.")
    return best, history


def _optimiser(network: TurnWise, config: TrainConfig) -> Whitened:
    grams = network.turns.grams
    rest = [weight for weight in network.parameters() if weight is not grams]
    large = [weight for weight in rest if weight.ndim == 2 and min(weight.shape) >= 128]
    groups: list[dict[str, Any]] = [
        {"params": large, "lr": 4 * config.learning_rate, "whiten": True},
        {"params": [grams], "lr": 4 * config.learning_rate},  # each row is met only now and then
        {"params": [weight for weight in rest if not any(weight is other for other in large)]},
    ]
    return Whitened(groups, config.learning_rate, config.weight_decay)


@torch.no_grad()
def _follow(average: TurnWise, network: TurnWise, share: float) -> None:
    for mean, weight in zip(average.parameters(), network.parameters(), strict=True):
        mean.lerp_(weight, share)
