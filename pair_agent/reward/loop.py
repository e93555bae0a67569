"""The training loop."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator

from pair_agent.errors import PairError
from pair_agent.progress import progress, say
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.encoded import Floats
from pair_agent.reward.losses import losses
from pair_agent.reward.network import TurnWise
from pair_agent.reward.optimiser import Whitened
from pair_agent.reward.sampler import Sampler
from pair_agent.reward.validation import Validation

_ACTIONS_SEEN = 350_000
"""The default number of epochs shows the network about this many actions."""
_WARMUP_STEPS = 30
_ADVANTAGE_WEIGHT = 2.0
WHITEN = 1.6
EMBED = 3
STOP = 1000


class Epoch(NamedTuple):
    epoch: int
    training_loss: float
    validation_fit_loss: float
    validation_advantage_loss: float


def fit(
    network: TurnWise,
    sampler: Sampler,
    targets: Floats,
    validate: Callable[[TurnWise], Validation],
    config: TrainConfig,
    accelerator: Accelerator,
) -> tuple[TurnWise, list[Epoch]]:
    """Returns the running average of the weights at the epoch with the best validation loss, and every epoch's losses."""
    epochs = config.epochs or int(np.clip(round(_ACTIONS_SEEN / sampler.actions), 3, 30))
    plans = [sampler.plan(epoch) for epoch in range(epochs)]
    steps = sum(map(len, plans))
    optimiser = _optimiser(network.to(accelerator.device), config)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda i: min((i + 1) / _WARMUP_STEPS, 1, 1.5 * (1 - i / steps))
    )
    average = deepcopy(network).eval()
    network, optimiser = accelerator.prepare(network, optimiser)
    best, best_loss, best_epoch, history, step = average, math.inf, 0, [], 0

    with progress("Training", steps) as advance:
        for epoch, plan in enumerate(plans):
            total = 0.0
            for dialogues in plan:
                batch, actions = sampler.example(dialogues, epoch)
                output = network(batch, np.arange(len(actions))[:, None])
                parts = losses(output, batch, torch.as_tensor(targets[actions], device=accelerator.device).float())
                loss = parts.fit + _ADVANTAGE_WEIGHT * parts.advantage + parts.auxiliary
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
            fit_loss, advantage_loss = held_out.fit_loss.mean(), held_out.advantage_loss.mean()
            history.append(Epoch(epoch + 1, total / len(plan), float(fit_loss), float(advantage_loss)))
            if DEBUG:
                say(f"{history[-1]} sel {held_out.selection.mean():.3f}")
            if (loss_now := fit_loss + STOP * advantage_loss) < best_loss:
                best, best_loss, best_epoch = deepcopy(average), loss_now, epoch
            elif epoch - best_epoch >= config.patience:
                break
    say(f"Trained for {len(history)} of at most {epochs} epochs, and kept epoch {best_epoch + 1}.")
    return best, history


def _optimiser(network: TurnWise, config: TrainConfig) -> Whitened:
    grams = network.turns.grams
    rest = [weight for weight in network.parameters() if weight is not grams]
    large = [weight for weight in rest if weight.ndim == 2 and min(weight.shape) >= 128 and WHITEN]
    groups = [
        {"params": large, "lr": WHITEN * config.learning_rate, "whiten": True},
        {"params": [grams], "lr": EMBED * config.learning_rate},  # each row is met only now and then
        {"params": [weight for weight in rest if not any(weight is other for other in large)]},
    ]
    return Whitened(groups, config.learning_rate, config.weight_decay)


@torch.no_grad()
def _follow(average: TurnWise, network: TurnWise, share: float) -> None:
    for mean, weight in zip(average.parameters(), network.parameters(), strict=True):
        mean.lerp_(weight, share)


DEBUG = 0
