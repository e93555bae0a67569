"""The turn-wise dual encoder. One pass over a dialogue gives all its prefixes, and each meets every candidate."""

import numpy as np
import torch
from torch import Tensor, nn

from pair_agent.dialogue import ROLES
from pair_agent.reward.batch import Batch, History, on
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.grams import SHAPE_BITS
from pair_agent.reward.networks.attention import CrossAttention
from pair_agent.reward.networks.base import Design, Network, Output
from pair_agent.reward.networks.overlap import MATCHES, PLACES, Overlap
from pair_agent.reward.networks.recall import RECALLS, Recall
from pair_agent.reward.networks.turn_encoder import Texts, TurnEncoder
from pair_agent.reward.texts import Index, owners, spans

_SHARED, _FUSED = 128, 64
"""The sizes of the spaces in which prefixes and candidates meet, for the fit and for the advantage."""
_EVIDENCE = MATCHES + RECALLS


class TurnWise(Network):
    def __init__(self, design: Design, vector_size: int, dropout: float) -> None:
        super().__init__()
        width = design.width
        self.turns = TurnEncoder(vector_size, design.vocabulary_size, width, dropout)
        self.role = nn.Parameter(torch.zeros(len(ROLES), width))
        # A system prompt has to earn its influence, so that one which never varied can be reworded safely.
        self.role_gain = nn.Parameter(torch.tensor([[float(role != "system")] for role in ROLES]))
        self.norm = nn.Sequential(nn.GELU(), nn.LayerNorm(width))
        self.sequence = nn.LSTM(width, width, batch_first=True)
        # A running maximum never forgets that a detail was given, which an LSTM has to learn.
        self.notice, self.noticed = nn.Linear(width, width // 2), nn.Linear(width // 2, width, bias=False)
        self.prefix = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Dropout(dropout))
        self.action = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout))
        self.overlap, self.recall = Overlap(width), Recall(width)

        self.prefix_shared, self.action_shared = nn.Linear(width, _SHARED), nn.Linear(width, _SHARED)
        self.prefix_gates, self.action_gates = nn.Linear(width, 1 + _EVIDENCE), nn.Linear(width, 1 + _EVIDENCE)
        with torch.no_grad():  # at first shared words count for a candidate, and all other evidence against it
            self.prefix_gates.bias[1:] = torch.where(torch.arange(_EVIDENCE) < PLACES, 1.0, -0.5)

        self.prefix_fusion, self.action_fusion = nn.Linear(width, _FUSED), nn.Linear(width, _FUSED)
        self.evidence_fusion = nn.Linear(_EVIDENCE + PLACES, _FUSED)
        nn.init.normal_(self.evidence_fusion.weight, std=0.4)  # or these few inputs are drowned out by the many
        self.fusion = nn.Sequential(nn.Linear(4 * _FUSED, _FUSED), nn.GELU(), nn.Dropout(dropout), nn.Linear(_FUSED, 1))
        self.attention = CrossAttention(width, _FUSED) if design.fusion == "cross-attention" else None

    def forward(self, batch: Batch, choices: Index, encoder: TextEncoder, vectors: Tensor) -> Output:
        texts, roles = self.turns(batch.table, vectors), self._tensor(batch.roles[batch.skipped :])
        messages, actions = (
            texts.states.index_select(0, self._tensor(rows)) for rows in (batch.rows, batch.candidates)
        )
        messages = self.norm(messages * self.role_gain.index_select(0, roles) + self.role.index_select(0, roles))
        actions = self.action(self.norm(actions + self.role[ROLES.index("agent")]))
        prefixes, history = self._read(batch, texts, messages)

        matches, attainable = self.overlap(batch, history, texts, actions)
        recalls, answers = self.recall(batch, history, actions, texts.directions)
        evidence = torch.cat([matches, recalls])  # (_EVIDENCE, A, P)

        gates = self.prefix_gates(prefixes).T[:, None] + self.action_gates(actions).T[..., None]
        fit = (
            0.35 * self.action_shared(actions) @ self.prefix_shared(prefixes).T
            + gates[0]
            + (gates[1:] * evidence).sum(0)
        )

        chosen, own = self._tensor(choices), self._tensor(np.arange(len(choices))[:, None])
        pair = evidence[:, chosen, own].permute(1, 2, 0)
        pair = self.evidence_fusion(torch.cat([pair, attainable[chosen] - pair[..., :PLACES]], -1))
        prefix, action = self.prefix_fusion(prefixes)[:, None], self.action_fusion(actions)[chosen]
        if self.attention:
            places = np.arange(len(batch.roles))
            held = (places >= batch.starts[batch.dialogues, None]) & (places < batch.ends[:, None])
            prefix = prefix + self.attention(actions[chosen], history.states[None], on(messages.device, held))
        advantage = self.fusion(torch.cat([prefix * action, action, pair, pair * action], -1))[..., 0]
        return Output(fit.T, advantage, prefixes[:, None], actions[chosen], answers, history)

    def _read(self, batch: Batch, texts: Texts, messages: Tensor) -> tuple[Tensor, History]:
        """The prefixes, (P, width), from the recurrent state and the newest message; and the history so far."""
        past = batch.past
        dialogues, ends = (messages[None], batch.ends - batch.skipped - 1) if past else self._padded(batch, messages)
        states, recurrent = self.sequence(dialogues, past.recurrent.unbind() if past else None)
        peaks = self.notice(dialogues).relu().cummax(1)[0]
        peaks = peaks.maximum(past.peaks) if past else peaks
        state, peak, newest = (x.flatten(0, 1).index_select(0, self._tensor(ends)) for x in (states, peaks, dialogues))
        prefixes = self.prefix(torch.cat([state + self.noticed(peak), newest], 1))

        entries, offsets = spans(batch.table.offsets, batch.rows)
        hashes, owned_by = batch.table.grams[entries] >> SHAPE_BITS, owners(offsets) + batch.skipped
        directions = texts.directions.index_select(0, self._tensor(batch.rows))
        if past:
            messages, directions = torch.cat([past.states, messages]), torch.cat([past.directions, directions])
            hashes, owned_by = np.append(past.hashes, hashes), np.append(past.owners, owned_by)
        return prefixes, History(messages, directions, hashes, owned_by, torch.stack(recurrent), peaks[:, -1].clone())

    def _padded(self, batch: Batch, messages: Tensor) -> tuple[Tensor, Index]:
        """(D, length, width), where position 0 of each dialogue is its empty prefix; and each prefix's flat index."""
        length = int(np.diff(batch.starts).max()) + 1
        shift = np.arange(len(batch.starts) - 1) * length - batch.starts[:-1]
        positions = self._tensor(np.arange(len(messages)) + shift[batch.dialogue_of] + 1)
        padded = messages.new_zeros(len(shift) * length, messages.shape[1]).index_copy(0, positions, messages)
        return padded.view(len(shift), length, -1), batch.ends + shift[batch.dialogues]

    def _tensor(self, indices: np.ndarray) -> Tensor:
        return on(self.role.device, indices.astype(np.int64))
