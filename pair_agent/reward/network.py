"""The turn-wise dual encoder. One pass over a dialogue gives all its prefixes, and each meets every candidate."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pair_agent.dialogue import ROLES
from pair_agent.reward.batch import Batch
from pair_agent.reward.overlap import MATCHES, PLACES, Overlap
from pair_agent.reward.texts import Index
from pair_agent.reward.turn_encoder import GRAM_SIZE, TurnEncoder

_SHARED = 128
"""The size of the space in which prefixes and candidates meet."""
_HEADS = 4


class Output(NamedTuple):
    fit: Tensor
    """(P, A) Logits, not yet calibrated."""
    advantage: Tensor
    """(P, K) For the chosen candidates, in the units of the targets."""
    answers: Tensor
    """(messages heard, A) Logits for: this message answers this candidate."""


class TurnWise(nn.Module):
    def __init__(self, vector_size: int, vocabulary_size: int, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.turns = TurnEncoder(vector_size, vocabulary_size, width, dropout)
        self.role = nn.Parameter(torch.zeros(len(ROLES), width))
        # A system prompt that never varies teaches nothing, so it has to earn its influence: then rewording it is safe.
        self.role_gain = nn.Parameter(torch.tensor([[float(role != "system")] for role in ROLES]))
        self.norm = nn.Sequential(nn.GELU(), nn.LayerNorm(width))
        self.sequence = nn.LSTM(width, width, batch_first=True)
        self.prefix = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Dropout(dropout))
        self.action = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout))
        self.prefix_shared, self.action_shared = nn.Linear(width, _SHARED), nn.Linear(width, _SHARED)
        self.overlap = Overlap(GRAM_SIZE, width)
        self.question, self.answer = nn.Linear(width, _SHARED), nn.Linear(width, _SHARED)
        self.prefix_gates, self.action_gates = nn.Linear(width, 1 + MATCHES + _HEADS), nn.Linear(width, 1 + _HEADS)
        with torch.no_grad():  # at first a match counts for a candidate; a copy, or having been answered, against it
            self.prefix_gates.bias[1:] = torch.tensor([1.0] * PLACES + [-1.0] * (MATCHES - PLACES) + [-0.5] * _HEADS)
        self.prefix_fusion, self.action_fusion = nn.Linear(width, 64), nn.Linear(width, 64)
        self.pair_fusion = nn.Linear(MATCHES + PLACES + _HEADS, 64)
        nn.init.normal_(self.pair_fusion.weight, std=0.4)
        self.fusion = nn.Sequential(nn.Linear(4 * 64, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 1))

    def forward(self, batch: Batch, choices: Index) -> Output:
        """`choices`, (P, K), picks for each prefix the candidates whose advantage is wanted."""

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=self.role.device)

        texts, slots, embeddings, rarities = self.turns(batch.table)
        roles = tensor(batch.roles).long()
        messages = self.norm(texts.index_select(0, tensor(batch.rows)) * self.role_gain[roles] + self.role[roles])
        actions = self.action(
            self.norm(texts.index_select(0, tensor(batch.candidates)) + self.role[ROLES.index("agent")])
        )

        # Position 0 of each dialogue is its empty prefix.
        length = int(np.diff(batch.starts).max()) + 1
        shift = np.arange(len(batch.starts) - 1) * length - batch.starts[:-1]
        positions = tensor(np.arange(len(batch.rows)) + shift[batch.dialogue_of] + 1)
        padded = messages.new_zeros(len(shift) * length, messages.shape[1]).index_copy(0, positions, messages)
        states = self.sequence(padded.view(len(shift), length, -1))[0].flatten(0, 1)
        ends = tensor(batch.ends + shift[batch.dialogues])
        prefixes = self.prefix(torch.cat([states.index_select(0, ends), padded.index_select(0, ends)], 1))

        # A recurrent state is slow to learn what has been said, so each candidate also searches the history for answers.
        heard = np.flatnonzero(batch.heard)
        keys = self.answer(messages[tensor(heard)]).unflatten(1, (_HEADS, -1))
        answers = torch.einsum("mhd,ahd->hma", keys, self.question(actions).unflatten(1, (_HEADS, -1))) / 4
        visible = (heard >= batch.starts[batch.dialogues, None]) & (heard < batch.ends[:, None])
        answered = (tensor(visible).to(answers.dtype) @ functional.softplus(answers - 1)).log1p().transpose(1, 2)

        matches, attainable = self.overlap(batch, slots, embeddings, rarities, actions)
        by_prefix, by_action = self.prefix_gates(prefixes).T[:, None], self.action_gates(actions).T[..., None]
        fit = 0.35 * self.action_shared(actions) @ self.prefix_shared(prefixes).T + by_prefix[0] + by_action[0]
        fit = fit + (matches * by_prefix[1:-_HEADS]).sum(0) + (answered * (by_prefix[-_HEADS:] + by_action[1:])).sum(0)

        chosen, own = tensor(choices), torch.arange(len(choices), device=fit.device)[:, None]
        matched = matches[:, chosen, own].permute(1, 2, 0)
        action = self.action_fusion(actions)[chosen]
        prefix = self.prefix_fusion(prefixes)[:, None].expand_as(action)
        pair = [matched, attainable[chosen] - matched[..., :PLACES], answered[:, chosen, own].permute(1, 2, 0)]
        pair = self.pair_fusion(torch.cat(pair, -1))
        advantage = self.fusion(torch.cat([prefix * action, action, pair, pair * action], -1))[..., 0]
        return Output(fit.T.float(), advantage.float(), answers.logsumexp(0).float())
