"""One vector for each text: the pretrained encoder's, plus learned embeddings of its frequent words and word pairs."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from pair_agent.reward.grams import SHAPE_BITS
from pair_agent.reward.texts import Index, TextTable, owners

GRAM_SIZE = 64
BAG = 0.15
NOISE = 0
_MIN_TEXTS = 4
_MAX_VOCABULARY = 40_000


class TurnEncoder(nn.Module):
    mean: Tensor
    deviation: Tensor
    vocabulary: Tensor
    """Sorted hashes. Entry 0 stands for every gram that is not there."""
    rarities: Tensor
    """Inverse document frequency, from 0 to 1."""

    def __init__(self, vector_size: int, vocabulary_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.register_buffer("mean", torch.zeros(vector_size))
        self.register_buffer("deviation", torch.ones(vector_size))
        self.register_buffer("vocabulary", torch.zeros(vocabulary_size, dtype=torch.long))
        self.register_buffer("rarities", torch.ones(vocabulary_size))
        self.grams = nn.Parameter(0.1 * torch.randn(vocabulary_size, GRAM_SIZE))
        self.from_vector, self.from_grams = nn.Linear(vector_size, width), nn.Linear(GRAM_SIZE, width, bias=False)

    def adapt(self, sample: TextTable, hashes: Index, rarities: NDArray[np.float64]) -> None:
        """Take the statistics of the training texts."""
        vectors = torch.from_numpy(sample.vectors[:: 1 + len(sample) // 20_000]).float()
        deviation = vectors.std(0, correction=0)
        self.mean.copy_(vectors.mean(0))
        self.deviation.copy_(deviation + 0.02 * deviation.mean() + 1e-3)  # an encoder can have dead units
        self.vocabulary.copy_(torch.from_numpy(hashes))
        self.rarities.copy_(torch.from_numpy(rarities))

    def forward(self, table: TextTable) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The texts, (texts, width); and each gram's slot, with the embedding and the rarity of each slot."""
        device, vocabulary = self.mean.device, self.vocabulary.cpu().numpy()
        hashes, slots = np.unique(table.grams >> SHAPE_BITS, return_inverse=True)
        found = np.searchsorted(vocabulary, hashes).clip(max=len(vocabulary) - 1)
        found[vocabulary[found] != hashes] = 0
        owner = owners(table.offsets)
        weights = (found[slots] > 0) / np.sqrt(np.diff(table.offsets)[owner], dtype=np.float32)
        found, slots, weights, owner, starts, vectors = (
            torch.as_tensor(array, device=device)
            for array in (found, slots, weights, owner, table.offsets[:-1], table.vectors)
        )
        vectors = (vectors.float() - self.mean) / self.deviation
        if self.training:
            # Dropping whole bags too makes the pretrained vector suffice, which is all there is for new wordings.
            weights = _drop(weights, self.dropout) * _drop(weights.new_ones(len(table)), BAG)[owner]
            vectors = _drop(vectors, self.dropout) + NOISE * torch.randn_like(vectors)
        embeddings = self.grams.index_select(0, found)
        bags = functional.embedding_bag(slots, embeddings, starts, mode="sum", per_sample_weights=weights)
        return self.from_vector(vectors) + self.from_grams(bags), slots, embeddings, self.rarities[found]


def vocabulary_of(sample: TextTable) -> tuple[Index, NDArray[np.float64]]:
    """The hashes and rarities of the commonest grams. Rare ones, such as a customer's name, are never stored."""
    hashes, counts = np.unique(sample.grams >> SHAPE_BITS, return_counts=True)
    common = np.sort(np.argsort(-counts, kind="stable")[: min(_MAX_VOCABULARY, int((counts >= _MIN_TEXTS).sum()))])
    counts = np.append(_MIN_TEXTS / 2, counts[common])
    return np.append(-1, hashes[common]), (1 - np.log(counts) / math.log(len(sample) + _MIN_TEXTS)).clip(0)


def _drop(values: Tensor, share: float) -> Tensor:
    return values * (torch.rand_like(values) >= share) / (1 - share)
