"""Word overlap: which of a candidate's words and word pairs the prefix holds, who said them, and how lately."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pair_agent.reward.batch import Batch, History, on
from pair_agent.reward.grams import SHAPE_BITS, SHAPES, VALUE_SHAPES
from pair_agent.reward.networks.turn_encoder import GRAM_SIZE, Texts
from pair_agent.reward.texts import Index, owners, spans

PLACES = 6
"""Since the agent last spoke; in its last turn; ever heard; ever spoken; anywhere; in the last three exchanges."""
_COPIES = 4
"""The first four places are also checked for a copy of the whole candidate, and the third for invented values."""
MATCHES = PLACES + _COPIES + len(VALUE_SHAPES)
_WIDTH = 32
_SIEVE = 1 << 15
_IS_VALUE = np.array([np.isin(np.arange(SHAPES), kind) for kind in VALUE_SHAPES])


class Overlap(nn.Module):
    """What a match is worth is learned from the gram itself, its shape, its rarity and the candidate around it."""

    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.gram, self.action = nn.Linear(GRAM_SIZE, _WIDTH), nn.Linear(action_size, _WIDTH)
        self.shape, self.rarity = nn.Embedding(SHAPES, _WIDTH), nn.Linear(1, _WIDTH)
        self.worth = nn.Linear(_WIDTH, PLACES)
        nn.init.zeros_(self.worth.weight)
        nn.init.constant_(self.worth.bias, 0.05)

    def forward(self, batch: Batch, history: History, texts: Texts, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The matches, (MATCHES, A, P), and what each candidate would score in each place if all matched, (A, PLACES).

        `actions` is (A, size).
        """
        entries, offsets = spans(batch.table.offsets, batch.candidates)
        grams, owned_by = batch.table.grams[entries], owners(offsets)
        place_rows, places = _places(batch, history, grams >> SHAPE_BITS)
        arrays = (owned_by, grams % (1 << SHAPE_BITS), place_rows, offsets[:-1], 1 / np.diff(offsets)[owned_by])
        owner, shapes, rows, starts, shares = (on(actions.device, array) for array in arrays)
        slots = texts.slots[on(actions.device, entries)]
        rarity = texts.rarities[slots, None]
        hidden = self.gram(texts.embeddings).index_select(0, slots) + self.action(actions).index_select(0, owner)
        worth = self.worth(functional.gelu(hidden + self.shape(shapes) + self.rarity(3 * rarity))) * (0.2 + rarity)

        def total(held: Tensor, weights: Tensor) -> Tensor:
            return functional.embedding_bag(rows, held, starts, mode="sum", per_sample_weights=weights.float())

        held = [on(actions.device, place).float() for place in places]
        matches = [total(place, weights) for place, weights in zip(held, worth.T.contiguous(), strict=True)]
        copies = [total(place, shares).square().square() for place in held[:_COPIES]]
        # 0 if every value that a candidate names was heard, and soon near 1 if it makes some up.
        unheard = 1 - held[2]
        invented = [1 - (-total(unheard, kind)).exp() for kind in on(actions.device, _IS_VALUE)[:, shapes]]
        return torch.stack(matches + copies + invented), worth.new_zeros(len(actions), PLACES).index_add(
            0, owner, worth
        )


def _places(batch: Batch, history: History, hashes: Index) -> tuple[Index, list[Tensor]]:
    """For each of the candidates' gram hashes its row, and for each place which prefixes hold it: (rows, P)."""
    wanted, columns = np.unique(hashes, return_inverse=True)
    # A search is slow on a long history, of whose grams a look at their low bits rules out nearly all.
    sieve = np.zeros(_SIEVE, bool)
    sieve[wanted % _SIEVE] = True
    likely = np.flatnonzero(sieve[history.hashes & (_SIEVE - 1)])
    said, messages = history.hashes[likely], history.owners[likely]
    found, first_prefix = np.searchsorted(wanted, said), np.searchsorted(batch.ends, messages, side="right")
    keep = (np.append(wanted, -1)[found] == said) & (first_prefix < len(batch.ends))
    messages, first_prefix = messages[keep], first_prefix[keep]
    shared, found = np.unique(found[keep], return_inverse=True)
    row_of = np.full(len(wanted), len(shared))  # grams that no prefix holds share one empty row
    row_of[shared] = np.arange(len(shared))

    # A clock that ticks at each agent message and each new dialogue. Where a gram was last seen then says it all.
    ticks = np.concatenate([[0], np.cumsum(batch.spoken)])
    clock = ticks[1:] + batch.dialogue_of + 1
    last_seen = np.zeros((len(batch.ends), 2, len(shared) + 1), np.int32)
    last_seen[first_prefix, batch.spoken[messages].astype(int), found] = clock[messages]
    heard, spoken = torch.from_numpy(np.maximum.accumulate(last_seen)).permute(1, 2, 0).contiguous()
    now, began = (
        torch.from_numpy(ticks[at] + batch.dialogues + 1).int() for at in (batch.ends, batch.starts[batch.dialogues])
    )
    either, lately = torch.maximum(heard, spoken), torch.maximum(now - 2, began)
    return row_of[columns], [
        heard >= now,
        spoken >= now,
        heard >= began,
        spoken >= began,
        either >= began,
        either >= lately,
    ]
