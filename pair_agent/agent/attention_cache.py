"""Keys and values that grow in place. Those of transformers are copied whole at each token, which is slow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache, DynamicLayer

_SPARE_TOKENS = 32


class RoomyLayer(DynamicLayer):
    """A layer's keys and values so far, with room for more."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.lazy_initialization(layer.keys, layer.values)
        self._rooms = [layer.keys, layer.values]
        self.keys, self.values = self._rooms

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        rows, _, count, _ = key_states.shape
        if start + count > self._rooms[0].shape[2]:
            self._rooms = [functional.pad(x, (0, 0, 0, count + _SPARE_TOKENS)) for x in self._show(rows, start)]
        for room, states in zip(self._rooms, (key_states, value_states), strict=True):
            room[:rows, :, start : start + count] = states
        return self._show(rows, start + count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Only the rows that change their place are copied."""
        length, rows = self.get_seq_length(), len(beam_idx)
        moved = (beam_idx != torch.arange(rows, device=beam_idx.device)).nonzero()[:, 0]
        for room in self._rooms:
            room[moved, :, :length] = room[beam_idx[moved], :, :length]
        self._show(rows, length)

    def _show(self, rows: int, length: int) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values = [room[:rows, :, :length] for room in self._rooms]
        return keys, values


def attends_to_all(model: Any) -> bool:
    """Whether it has no sliding window or recurrent layer, to which padding in mid-sequence would matter."""
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)


def make_room(cache: Any) -> None:
    """Sliding windows and recurrent layers stay as they are."""
    cache.layers = [RoomyLayer(layer) if type(layer) is DynamicLayer else layer for layer in cache.layers]
