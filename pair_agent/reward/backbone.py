"""Running a Hugging Face encoder over many short inputs of uneven length, with little or no padding."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pair_agent.reward.batch import on
from pair_agent.reward.texts import Tokens


class Framed(NamedTuple):
    ids: Tokens
    second: int | None
    """Where the second segment starts, if the backbone tells segments apart."""


class States(NamedTuple):
    """Of the N tokens of some of the inputs."""

    inputs: Tensor
    places: Tensor
    """(N,) Which input each token is from, and where in it."""
    first: Tensor
    last: Tensor
    """(N, size) After the first layer and the last."""


def token_states(backbone: Any, inputs: Sequence[Framed], precision: torch.dtype, pad: int) -> Iterator[States]:
    device, packs = backbone.device, backbone.config.model_type == "bert" and not backbone.config.is_decoder
    tokens = 1024 if device.type == "cpu" else 32768
    for batch in _by_length([len(row.ids) for row in inputs], tokens, tokens if packs else tokens // 16):
        rows = [inputs[index] for index in batch]
        mask = np.arange(len(rows[-1].ids)) < np.array([len(row.ids) for row in rows])[:, None]
        owners, places = mask.nonzero()
        given = {"input_ids": np.concatenate([row.ids for row in rows], dtype=np.int64)}
        if rows[0].second is not None:
            given["token_type_ids"] = (places >= np.array([row.second for row in rows])[owners]).astype(np.int64)
        with torch.autocast(device.type, precision, enabled=precision != torch.float32):
            layers = _packed(backbone, given, mask) if packs else _padded(backbone, given, mask, pad)
        yield States(on(device, np.array(batch)[owners]), on(device, places), *layers)


def _padded(backbone: Any, given: dict[str, Any], mask: NDArray[np.bool_], pad: int) -> tuple[Tensor, Tensor]:
    arrays = {name: np.full(mask.shape, pad if name == "input_ids" else 0) for name in given}
    for name, values in given.items():
        arrays[name][mask] = values
    tensors = {name: on(backbone.device, x) for name, x in (arrays | {"attention_mask": mask.astype(int)}).items()}
    layers, real = backbone(**tensors, output_hidden_states=True).hidden_states, np.flatnonzero(mask)
    first, last = (layers[index].flatten(0, 1).index_select(0, on(backbone.device, real)) for index in (1, -1))
    return first, last


def _packed(backbone: Any, given: dict[str, Any], mask: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
    """BERT's own modules on all the tokens in one row. Only attention, which is cheap, sees them padded."""
    device, layers = backbone.device, []
    arrays = given | {"position_ids": mask.nonzero()[1]}
    states = backbone.embeddings(**{name: on(device, x[None]) for name, x in arrays.items()})[0]
    spread, real, visible = (on(device, x) for x in (mask.cumsum() - 1, np.flatnonzero(mask), mask[:, None, None]))
    for layer in backbone.encoder.layer:
        heads = layer.attention.self
        queries, keys, values = (
            part(states).index_select(0, spread).view(*mask.shape, heads.num_attention_heads, -1).transpose(1, 2)
            for part in (heads.query, heads.key, heads.value)
        )
        drawn = functional.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2)
        states = layer.attention.output(drawn.reshape(mask.size, -1).index_select(0, real), states)
        layers.append(states := layer.output(layer.intermediate(states), states))
    return layers[0], layers[-1]


def _by_length(lengths: list[int], tokens: int, padding: int) -> Iterator[list[int]]:
    """Batches of about `tokens`, cut early where more than `padding` would cost more than another call."""
    batch: list[int] = []
    real = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if real > tokens or len(batch) * lengths[index] - real > padding:
            yield batch
            batch, real = [], 0
        batch.append(index)
        real += lengths[index]
    if batch:
        yield batch
