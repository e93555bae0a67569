"""The two architectures that read a history as one text, of which they keep the newest tokens."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pair_agent.dialogue import ROLES
from pair_agent.reward.backbone import Framed
from pair_agent.reward.batch import Batch, on
from pair_agent.reward.encoder import TextEncoder, both_ends
from pair_agent.reward.networks.attention import CrossAttention
from pair_agent.reward.networks.base import UNSCORED, Design, Network, Output
from pair_agent.reward.texts import Index, Text, Tokens, offsets_of

_SPECIAL_TOKENS = 4
_SHARPNESS = 20
_FUSED = 64


class _Reader(Network):
    reads_tokens = True

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.history_tokens = design.history_tokens

    def texts(self, batch: Batch, encoder: TextEncoder) -> tuple[list[Tokens], list[Tokens]]:
        """Each prefix, with its speakers named, and each candidate. Any two of them fit the encoder together."""
        room = encoder.positions - _SPECIAL_TOKENS
        history = min(self.history_tokens, room * 2 // 3)
        speakers = encoder.token_ids([Text("message", f"{role}:") for role in ROLES])
        turns = [(speakers[role], batch.table.tokens[row]) for role, row in zip(batch.roles, batch.rows, strict=True)]
        stream = np.concatenate([np.empty(0, np.int32), *(part for turn in turns for part in turn)])
        offsets = offsets_of([len(speaker) + len(text) for speaker, text in turns])
        bounds = zip(offsets[batch.starts[batch.dialogues]], offsets[batch.ends], strict=True)
        return (
            [stream[max(start, end - history) : end] for start, end in bounds],
            [both_ends(batch.table.tokens[row], room - history) for row in batch.candidates],
        )


class Flat(_Reader):
    """A dual encoder. The fit is the cosine of its two vectors, so it starts from what a sentence encoder knows."""

    def __init__(self, design: Design, vector_size: int, dropout: float) -> None:
        super().__init__(design)
        width = design.width
        self.offset = nn.Linear(vector_size, 1)
        self.prefix, self.action = (_hidden(vector_size, width, dropout) for _ in range(2))
        self.attention = CrossAttention(width, _FUSED) if design.fusion == "cross-attention" else None
        self.fusion = nn.Sequential(
            _hidden(3 * width + _FUSED * bool(self.attention), width, dropout), nn.Linear(width, 1)
        )

    def forward(self, batch: Batch, choices: Index, encoder: TextEncoder, vectors: Tensor) -> Output:
        histories, candidates = self.texts(batch, encoder)
        _, first, copies = np.unique(batch.candidates, return_index=True, return_inverse=True)
        before, tokens, held = _read(encoder, [encoder.framed(ids) for ids in histories], keep=bool(self.attention))
        offered = _read(encoder, [encoder.framed(candidates[index]) for index in first], of_actions=True)[0]
        offered = offered[on(offered.device, copies)]
        cosines = functional.normalize(before, dim=1) @ functional.normalize(offered, dim=1).T
        fit = _SHARPNESS * (cosines - 0.5) + self.offset(before)

        prefixes, actions = self.prefix(before)[:, None], self.action(offered)[on(offered.device, choices)]
        parts = [prefixes.expand_as(actions), actions, prefixes * actions]
        if self.attention:
            parts.append(self.attention(actions, self.prefix(tokens), held))
        return Output(fit, self.fusion(torch.cat(parts, -1))[..., 0], prefixes, actions)


class Cross(_Reader):
    """A cross-encoder. Each pair costs a pass, so only the chosen ones are scored."""

    scores_all_pairs = False

    def __init__(self, design: Design, vector_size: int, dropout: float) -> None:
        super().__init__(design)
        self.pair, self.heads = _hidden(vector_size, design.width, dropout), nn.Linear(design.width, 2)

    def forward(self, batch: Batch, choices: Index, encoder: TextEncoder, vectors: Tensor) -> Output:
        histories, candidates = self.texts(batch, encoder)
        cells, copies = np.unique(np.arange(len(choices))[:, None] * len(candidates) + choices, return_inverse=True)
        inputs = [
            encoder.framed(histories[cell // len(candidates)], candidates[cell % len(candidates)]) for cell in cells
        ]
        pairs = self.pair(_read(encoder, inputs)[0])
        fits, advantages = self.heads(pairs).unbind(1)
        fit = fits.new_full((len(choices) * len(candidates),), UNSCORED).index_copy(0, on(fits.device, cells), 3 * fits)
        chosen = on(fits.device, copies)
        return Output(fit.view(len(choices), -1), advantages[chosen], pairs[chosen], pairs[chosen])


def _hidden(inputs: int, width: int, dropout: float) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Dropout(dropout))


def _read(
    encoder: TextEncoder, inputs: list[Framed], of_actions: bool = False, keep: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Each input's mean token state; and with `keep` those states, (inputs, T, size), and which are not padding."""
    device, length = encoder.backbone.device, max(len(row.ids) for row in inputs) * keep
    means, tokens = (torch.zeros(len(inputs), *shape, encoder.size, device=device) for shape in ((), (length,)))
    held = torch.zeros(len(inputs), length, dtype=torch.bool, device=device)
    for rows, places, _, last in encoder.states(inputs, of_actions):
        means.index_add_(0, rows, last.float())
        if keep:
            tokens[rows, places], held[rows, places] = last.float(), True
    return functional.layer_norm(means, (encoder.size,)), tokens, held
