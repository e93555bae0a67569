"""How much each weight matters to what a model has learned. It is kept with the model, for an update to protect."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from pair_agent.errors import PairError
from pair_agent.reward.model import PairModel
from pair_agent.reward.networks.base import UNSCORED
from pair_agent.reward.training.losses import negatives_of
from pair_agent.reward.training.sampler import Lesson
from pair_agent.rl.ewc import EWC

FILE = "importance.safetensors"
_BATCHES = 48
_FIT_WORTH = 0.2
"""A fit logit moves a score far less than the advantage does."""
Importance = dict[str, Tensor]
"""The diagonal Fisher information, by the names of `PairModel.learned`."""


def measure(model: PairModel, lessons: Sequence[Lesson], afresh: bool) -> Importance:
    named = dict(model.learned.named_parameters())
    return dict(
        zip(named, _shaped(_consolidated(model, [*named.values()], lessons, afresh).fisher, named), strict=True)
    )


def protection(
    model: PairModel, encoder_weights: list[nn.Parameter], kept: Importance, lessons: Sequence[Lesson], strength: float
) -> Callable[[], Tensor]:
    """EWC's penalty. Weights of which no importance was `kept`, such as an encoder's, are judged on `lessons`."""
    named = dict(model.learned.named_parameters()) | {str(n): weight for n, weight in enumerate(encoder_weights)}
    afresh = bool(encoder_weights) and not model.network.reads_tokens
    ewc = _consolidated(model, [*named.values()], lessons if named.keys() - kept.keys() else (), afresh)
    ewc.strength.fill_(strength)
    for name, fisher in zip(named, _shaped(ewc.fisher, named), strict=True):
        if name in kept:
            fisher.copy_(kept[name])
    return ewc.penalty


def save_importance(importance: Importance, folder: Path) -> None:
    save_file({name: fisher.bfloat16() for name, fisher in importance.items()}, folder / FILE)


def load_importance(folder: Path) -> Importance:
    """Empty for a model of format 1."""
    try:
        return (
            {name: fisher.float() for name, fisher in load_file(folder / FILE).items()}
            if (folder / FILE).exists()
            else {}
        )
    except SafetensorError as error:
        raise PairError(f"{folder / FILE} is damaged: {error}") from None


def _consolidated(model: PairModel, weights: list[nn.Parameter], lessons: Sequence[Lesson], afresh: bool) -> EWC:
    ewc = EWC(weights, 1)
    with torch.backends.cudnn.flags(enabled=False):  # whose LSTM has no gradient outside training
        ewc.consolidate(
            _sensitivities(model.eval(), lessons[: 4 if afresh or model.network.reads_tokens else _BATCHES], afresh)
        )
    return ewc


def _sensitivities(model: PairModel, lessons: Sequence[Lesson], afresh: bool) -> Iterator[Tensor]:
    """Every output is taken as a regression. As a softmax, what a model is sure of would have no importance at all.

    Each gets a random factor, so the square of their summed gradient is on average the sum of their squares, and one
    backward pass serves a whole batch.
    """
    for lesson in lessons:
        example = lesson.example()
        batch, vectors = model.vectors_of(example.batch, afresh)
        output = model(batch, example.choices, vectors)
        rivals = output.fit.masked_fill(~negatives_of(output.fit, batch), UNSCORED).amax(1)
        fits = _FIT_WORTH * torch.stack([output.fit.diagonal(), rivals], 1)
        outputs = torch.cat([fits, output.advantage[:, :1], *(label[:, 0] for label in model.labels(output))], 1)
        yield (outputs * torch.randn_like(outputs)).sum() / math.sqrt(len(outputs))


def _shaped(flat: Tensor, named: dict[str, nn.Parameter]) -> list[Tensor]:
    parts = flat.split([weight.numel() for weight in named.values()])
    return [part.view_as(weight) for part, weight in zip(parts, named.values(), strict=True)]
