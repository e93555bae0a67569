"""The token-by-token sampling loop of a local language model, for `LocalGenerator` and for PPO's rollouts.

Unlike `generate` of transformers, it gives samples one row of the batch for as long as they are equal, drops a finished
row, and carries each dialogue's keys and values over to its next turn.
benchmarks/serve_decoder.py measures what that saves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from pair_agent.errors import PairError

_SPARE_TOKENS = 64
_READ_ROWS = 16
"""Prompts of like length are read this many at a time, so that little is spent on padding."""

CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""The supported releases of transformers differ in this, and a model ignores an argument that it does not know."""


class Turn(NamedTuple):
    start: int
    """Where the reply begins among the dialogue's tokens."""
    log_probs: list[float]
    """The log-probability with which each of its tokens was drawn."""
    state: Tensor
    """The model's last hidden state before the reply, (hidden,), which PPO's critic reads."""

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.log_probs))


@dataclass
class Transcript:
    """A dialogue as the model saw it."""

    ids: list[int]
    turns: list[Turn] = field(default_factory=list)
    past: Tensor | None = None
    """The keys and values of the first tokens, (tokens, 2 x layers, heads, size). Only the rest is read."""

    @property
    def reply(self) -> list[int]:
        return self.ids[self.turns[-1].span]

    @property
    def unread(self) -> list[int]:
        return self.ids[0 if self.past is None else len(self.past) :]

    def copy(self) -> "Transcript":
        return Transcript([*self.ids], [*self.turns])


class _Branch(NamedTuple):
    row: int
    """The row of the batch that it grew from."""
    equals: list[Transcript]
    """Samples that are equal so far, and so need only one row."""


@torch.no_grad()
def add_replies(
    model: Any,
    transcripts: Sequence[Transcript],
    limit: int,
    warp: Callable[[Tensor, list[Transcript]], Tensor],
    is_finished: Callable[[Transcript], bool],
    generator: torch.Generator,
    copies: int = 1,
    keeps_past: bool = True,
) -> list[Transcript]:
    """Append a reply of up to `limit` tokens to each transcript, and return the transcripts.

    `warp` turns the logits of the unfinished rows, (rows, vocabulary), into those that are sampled from. With several
    `copies`, each transcript is read once, and the result has that many new transcripts in its place.
    """
    ids, mask, cache = _batch(transcripts, model.device)
    states: list[Tensor] = []
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, given: states.append(given[0][:, -1])):
        logits, cache = _forward(model, ids, mask, cache)
    state = states.pop().float().cpu()
    _preallocate(cache, len(transcripts) * copies)
    rows = [[each] if copies == 1 else [each.copy() for _ in range(copies)] for each in transcripts]
    for row, own_state in zip(rows, state, strict=True):
        for transcript in row:
            transcript.turns.append(Turn(len(transcript.ids), [], own_state.clone()))
    result = [transcript for row in rows for transcript in row]

    for length in range(1, limit + 1):
        _draw_tokens(rows, warp(logits, [row[0] for row in rows]).log_softmax(-1), generator)
        going: list[_Branch] = []
        ended: list[_Branch] = []
        for branch in _branches(rows):
            (ended if length == limit or is_finished(branch.equals[0]) else going).append(branch)
        if ended and keeps_past:
            for branch, past in zip(ended, _pasts(cache, mask, [branch.row for branch in ended]), strict=True):
                for transcript in branch.equals:
                    transcript.past = past
        if not going:
            break
        going = _moving_fewest(going)
        if (sources := [branch.row for branch in going]) != list(range(len(rows))):
            cache.reorder_cache(kept := torch.tensor(sources, device=model.device))
            mask = mask[kept]
        rows = [branch.equals for branch in going]
        tokens = torch.tensor([row[0].ids[-1:] for row in rows], device=model.device)
        mask = functional.pad(mask, (0, 1), value=1)
        logits, cache = _forward(model, tokens, mask, cache)
    return result


@torch.no_grad()
def read_ahead(model: Any, transcripts: Sequence[Transcript]) -> None:
    """Read transcripts into their `past`, for others that begin with them. It stays None if the model keeps none."""
    if any(type(layer) is not DynamicLayer for layer in DynamicCache(config=model.config).layers):
        return
    waiting = sorted((each for each in transcripts if each.unread), key=lambda each: len(each.unread))
    for start in range(0, len(waiting), _READ_ROWS):
        batch = waiting[start : start + _READ_ROWS]
        ids, mask, cache = _batch(batch, model.device)
        pasts = _pasts(_forward(model, ids, mask, cache)[1], mask, list(range(len(batch))))
        for transcript, past in zip(batch, pasts, strict=True):
            transcript.past = past


def _forward(model: Any, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
    """Read new tokens, and return the next token's logits and the cache. The `mask` covers the cached tokens too."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, CACHE_NAME: cache}
    # The head gets a slice of the states. Unless that is contiguous, torch copies frozen weights once for each row.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0].contiguous()):
        output = model(**inputs, use_cache=True, logits_to_keep=1)
    return output.logits[:, -1].float(), output[CACHE_NAME]


def _draw_tokens(rows: list[list[Transcript]], log_probs: Tensor, generator: torch.Generator) -> None:
    """Append a token to each transcript, drawn independently from the distribution of its row."""
    draws = torch.rand((len(rows), max(map(len, rows))), generator=generator, device=log_probs.device)
    tokens = torch.searchsorted(log_probs[:, :-1].exp().cumsum(-1), draws, right=True)
    drawn = log_probs.gather(1, tokens)
    if drawn.isnan().any():
        raise PairError("The model's probabilities are not numbers. If it is being trained, lower --learning-rate.")
    # Rounding can carry a draw past the last possible token, to one that top-k or top-p has ruled out.
    if drawn.isinf().any():
        tokens = torch.where(drawn.isinf(), log_probs.argmax(-1, keepdim=True), tokens)
    for row, own_tokens, own_log_probs in zip(rows, tokens.tolist(), log_probs.gather(1, tokens).tolist(), strict=True):
        for transcript, token, log_prob in zip(row, own_tokens, own_log_probs, strict=False):
            transcript.ids.append(token)
            transcript.turns[-1].log_probs.append(log_prob)


def _branches(rows: list[list[Transcript]]) -> list[_Branch]:
    """Split each row's transcripts by the token that they have just drawn."""
    equals: dict[tuple[int, int], list[Transcript]] = {}
    for index, row in enumerate(rows):
        for transcript in row:
            equals.setdefault((index, transcript.ids[-1]), []).append(transcript)
    return [_Branch(index, transcripts) for (index, _), transcripts in equals.items()]


def _moving_fewest(branches: list[_Branch]) -> list[_Branch]:
    """Order branches so that one of each row keeps its place in the batch, and the others fill the gaps."""
    staying = {branch.row: branch for branch in branches if branch.row < len(branches)}
    moving = (branch for branch in branches if staying.get(branch.row) is not branch)
    return [staying[row] if row in staying else next(moving) for row in range(len(branches))]


def _batch(transcripts: Sequence[Transcript], device: torch.device) -> tuple[Tensor, Tensor, DynamicCache | None]:
    """Return the unread tokens, a mask over the past and those, and the past. Each part is padded on the left."""

    def padded(rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_side="left").to(device)

    def mask_of(rows: list[Tensor]) -> Tensor:
        return padded([torch.ones(len(row), dtype=torch.long) for row in rows])

    known = [row.past for row in transcripts if row.past is not None and len(row.past)]
    unread = [torch.tensor(row.unread) for row in transcripts]
    if not known:
        return padded(unread), mask_of(unread), None
    pasts = [known[0][:0] if row.past is None else row.past for row in transcripts]
    for row in transcripts:
        row.past = None
    tensors = padded(pasts).permute(2, 0, 3, 1, 4)
    cache = DynamicCache(zip(tensors[0::2], tensors[1::2], strict=True))
    return padded(unread), torch.cat([mask_of(pasts), mask_of(unread)], 1), cache


def _pasts(cache: Any, mask: Tensor, rows: list[int]) -> Sequence[Tensor | None]:
    """Cut some rows' keys and values out of the cache, without their padding.

    Sliding windows and recurrent layers cannot be cut and joined so. Such a model reads the dialogue anew each turn.
    """
    is_plain = all(type(layer) in (DynamicLayer, PreallocatedKVLayer) for layer in cache.layers)
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)] if is_plain else []
    if len({tensor.shape for tensor in tensors}) != 1:
        return [None] * len(rows)
    index = torch.tensor(rows, device=mask.device)
    stacked = torch.stack([tensor[index] for tensor in tensors], 1).permute(0, 3, 1, 2, 4)
    return stacked[mask[index].bool()].split(mask[index].sum(1).tolist())


def _preallocate(cache: Any, rows: int) -> None:
    cache.layers = [PreallocatedKVLayer(each, rows) if type(each) is DynamicLayer else each for each in cache.layers]


class PreallocatedKVLayer(DynamicLayer):
    """A layer's keys and values, which grow in place.

    Those of transformers are copied whole at each token, with which PPO's large batches take half as long again.
    """

    def __init__(self, layer: Any, most_rows: int) -> None:
        super().__init__()
        self.lazy_initialization(layer.keys, layer.values)
        self.keys, self.values = layer.keys, layer.values
        self._allocate(most_rows, layer.keys.shape[2])

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        rows, _, count, _ = key_states.shape
        if start + count > self._buffers[0].shape[2]:
            self._allocate(len(self._buffers[0]), start + count)
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:rows, :, start : start + count] = states
        return self._expose(rows, start + count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Copy only the rows that change their place."""
        length, rows = self.get_seq_length(), len(beam_idx)
        moved = (beam_idx != torch.arange(rows, device=beam_idx.device)).nonzero()[:, 0]
        for buffer in self._buffers:
            buffer[moved, :, :length] = buffer[beam_idx[moved], :, :length]
        self._expose(rows, length)

    def _allocate(self, most_rows: int, length: int) -> None:
        """Move to new buffers, with room for more than `length` tokens."""
        used: list[Any] = [self.keys, self.values]
        self._buffers = [x.new_empty(most_rows, x.shape[1], length + _SPARE_TOKENS, x.shape[3]) for x in used]
        for view, states in zip(self._expose(len(used[0]), used[0].shape[2]), used, strict=True):
            view.copy_(states)

    def _expose(self, rows: int, length: int) -> tuple[Tensor, Tensor]:
        """Make `keys` and `values` views of the part of the buffers that is in use."""
        keys, values = (buffer[:rows, :, :length] for buffer in self._buffers)
        self.keys, self.values = keys, values
        return keys, values
