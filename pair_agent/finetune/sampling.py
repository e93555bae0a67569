"""Replies drawn token by token for many dialogues at once, each with the probabilities that it was drawn by."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from pair_agent.agent.attention_cache import RoomyLayer, make_room
from pair_agent.errors import PairError
from pair_agent.finetune.policy import Policy
from pair_agent.rl.ppo import chosen, sample


class Turn(NamedTuple):
    start: int
    """Where the reply begins among the dialogue's tokens."""
    log_probs: list[float]
    """Of each of its tokens."""
    state: Tensor
    """(hidden,) The model's last hidden state before the reply, which the critic reads."""

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.log_probs))


@dataclass
class Transcript:
    """A dialogue as the policy saw it."""

    ids: list[int]
    turns: list[Turn] = field(default_factory=list)
    past: Tensor | None = None
    """(tokens, 2 x layers, heads, size) The keys and values so far, so that a turn pays only for its new tokens."""


@torch.no_grad()
def add_replies(
    policy: Policy, transcripts: Sequence[Transcript], temperature: float, limit: int, generator: torch.Generator
) -> None:
    """Append a reply of up to `limit` tokens to each transcript. One that has finished leaves the batch at once."""
    ids, mask, cache = _inputs(transcripts, policy.device)
    states: list[Tensor] = []
    rows = list(transcripts)
    head = policy.model.get_output_embeddings()
    with policy.autocast(), head.register_forward_pre_hook(lambda _, given: states.append(given[0][:, -1])):
        for length in range(1, limit + 1):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = policy.model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=positions,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            cache, state = output.cache, states.pop()
            if length == 1:
                make_room(cache)
                for row, each in zip(rows, state.float().cpu(), strict=True):
                    row.turns.append(Turn(len(row.ids), [], each.clone()))
            log_probs = (output.logits[:, -1].float() / temperature).log_softmax(-1)
            tokens = sample(log_probs, generator)
            if (drawn := chosen(log_probs, tokens)).isnan().any():
                raise PairError("The model's probabilities are no longer numbers. Lower --learning-rate.")
            for row, token, log_prob in zip(rows, tokens.tolist(), drawn.tolist(), strict=True):
                row.ids.append(token)
                row.turns[-1].log_probs.append(log_prob)
            ended = [index for index, row in enumerate(rows) if row.ids[-1] in policy.stops or length == limit]
            if ended:
                for index, past in zip(ended, _pasts(cache, mask, ended), strict=True):
                    rows[index].past = past
                if not (going := _without(len(rows), ended)):
                    return
                kept = torch.tensor(going, device=policy.device)
                cache.reorder_cache(kept)
                rows, tokens, mask = [rows[index] for index in going], tokens[kept], mask[kept]
            ids, mask = tokens[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)


def _without(count: int, ended: list[int]) -> list[int]:
    """The other rows of `count`, in the order that moves fewest: the last ones fill the gaps."""
    kept, gone = count - len(ended), set(ended)
    fillers = (row for row in range(kept, count) if row not in gone)
    return [next(fillers) if row in gone else row for row in range(kept)]


def _inputs(transcripts: Sequence[Transcript], device: torch.device) -> tuple[Tensor, Tensor, DynamicCache | None]:
    """The tokens not yet read, a mask over the past and those, and the past. Each part is padded on the left."""

    def padded(rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_side="left").to(device)

    pasts = [row.past for row in transcripts if row.past is not None]
    unread = [torch.tensor(row.ids[0 if row.past is None else len(row.past) :]) for row in transcripts]
    masks = [padded([torch.ones(len(row), dtype=torch.long) for row in part]) for part in (pasts, unread) if part]
    cache = None
    if pasts:
        tensors = padded(pasts).permute(2, 0, 3, 1, 4)
        cache = DynamicCache(zip(tensors[0::2], tensors[1::2], strict=True))
    for row in transcripts:
        row.past = None
    return padded(unread), torch.cat(masks, 1), cache


def _pasts(cache: Any, mask: Tensor, rows: list[int]) -> Sequence[Tensor | None]:
    """Those rows' keys and values, without padding.

    Sliding windows and recurrent layers cannot be cut and joined so. Such a model reads the dialogue anew each turn.
    """
    plain = all(type(layer) is RoomyLayer for layer in cache.layers)
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)] if plain else []
    if len({tensor.shape for tensor in tensors}) != 1:
        return [None] * len(rows)
    index = torch.tensor(rows, device=mask.device)
    stacked = torch.stack([tensor[index] for tensor in tensors], 1).permute(0, 3, 1, 2, 4)
    return stacked[mask[index].bool()].split(mask[index].sum(1).tolist())
