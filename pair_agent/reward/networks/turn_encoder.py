"""One vector for each text: the pretrained encoder's, plus learned embeddings of its frequent words and word pairs."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from pair_agent.reward.batch import on
from pair_agent.reward.grams import SHAPE_BITS
from pair_agent.reward.texts import Index, TextTable, owners

GRAM_SIZE = 64
_MIN_TEXTS = 4
_MAX_VOCABULARY = 40_000


class Texts(NamedTuple):
    states: Tensor
    """(texts, width)"""
    directions: Tensor
    """(texts, vector size) The pretrained vectors, standardised and of length 1."""
    slots: Tensor
    """For each gram of the table, its row in the two below."""
    embeddings: Tensor
    rarities: Tensor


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
        self.reworded = 0.0
        """The share of texts that training makes to look newly worded."""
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
        self.reworded = 0.05 + 0.45 * sample.stockness  # or stock phrases are learned by heart, and no other understood

    def forward(self, table: TextTable, vectors: Tensor) -> Texts:
        vocabulary, owned_by = self.vocabulary.cpu().numpy(), owners(table.offsets)
        hashes, inverse = np.unique(np.append(-1, table.grams >> SHAPE_BITS), return_inverse=True)
        entries = np.searchsorted(vocabulary, hashes).clip(max=len(vocabulary) - 1)
        entries[vocabulary[entries] != hashes] = 0
        arrays = (entries, inverse[1:], np.diff(table.offsets)[owned_by], owned_by, table.offsets[:-1])
        found, slots, sizes, owner, starts = (on(vectors.device, array) for array in arrays)
        vectors = (vectors - self.mean) / self.deviation
        directions = functional.normalize(vectors, dim=1)
        if self.training:
            # A text looks newly worded when some of its grams become unknown, and its vector moves.
            newness = (torch.rand_like(vectors[:, 0]) < self.reworded) * torch.rand_like(vectors[:, 0]).sqrt()
            slots = slots * (torch.rand_like(newness[owner]) >= newness[owner])
            vectors = vectors + (self.dropout + 1.3 * newness[:, None]) * torch.randn_like(vectors)
        embeddings, weights = self.grams.index_select(0, found), (found[slots] > 0) * sizes.rsqrt()
        bags = functional.embedding_bag(slots, embeddings, starts, mode="sum", per_sample_weights=weights)
        states = self.from_vector(vectors) + self.from_grams(bags)
        return Texts(states, directions, slots, embeddings, self.rarities[found])


def vocabulary_of(sample: TextTable) -> tuple[Index, NDArray[np.float64]]:
    """The hashes and rarities of the commonest grams. Rare ones, such as a customer's name, are never stored."""
    hashes, counts = np.unique(sample.grams >> SHAPE_BITS, return_counts=True)
    common = np.sort(np.argsort(-counts, kind="stable")[: min(_MAX_VOCABULARY, int((counts >= _MIN_TEXTS).sum()))])
    counts = np.append(_MIN_TEXTS / 2, counts[common])
    return np.append(-1, hashes[common]), (1 - np.log(counts) / math.log(len(sample) + _MIN_TEXTS)).clip(0)
