"""Letting the encoder learn: through LoRA adapters, or all of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pair_agent.reward.encoder import TextEncoder


@contextmanager
def tuned(encoder: TextEncoder, method: str, lora_rank: int) -> Iterator[list[nn.Parameter]]:
    """Yield the weights to learn. Afterwards the encoder is plain and frozen again, with any adapters merged in."""
    sides = [side for side in ("backbone", "action_backbone") if getattr(encoder, side) and method != "frozen"]
    for side in sides:
        backbone = getattr(encoder, side)
        setattr(encoder, side, _with_adapters(backbone, lora_rank) if method == "lora" else backbone.requires_grad_())
    yield [weight for name, weight in encoder.named_parameters() if weight.requires_grad and "pooler" not in name]
    for side in sides if method == "lora" else ():
        setattr(encoder, side, getattr(encoder, side).merge_and_unload())
    encoder.requires_grad_(False)


def _with_adapters(backbone: Any, rank: int) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(backbone, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
