"""Nested state in one safetensors file, whose header holds the structure as JSON. Nothing is pickled."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from pair_agent.errors import PairError
from pair_agent.files import atomic

FORMAT_VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    """Write dicts, lists, tuples, tensors, arrays and JSON's scalars, whole or not at all."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            name = str(len(tensors))
            tensors[name] = torch.as_tensor(value).clone(memory_format=torch.contiguous_format)
            return {"array" if isinstance(value, np.ndarray) else "tensor": name}
        if isinstance(value, dict):  # as pairs, since JSON would turn integer keys into text
            return {"dict": [[key, encode(item)] for key, item in value.items()]}
        return [encode(item) for item in value] if isinstance(value, list | tuple) else value

    header = {"format_version": str(FORMAT_VERSION), "state": json.dumps(encode(state))}
    with atomic(path) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, header))


def load(path: Path) -> dict[str, Any]:
    """What `save` wrote, with lists for tuples."""

    def decode(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return file.get_tensor(name).clone()
            case {"array": name}:
                return file.get_tensor(name).numpy().copy()
            case {"dict": pairs}:
                return {key: decode(item) for key, item in pairs}
        return [decode(item) for item in value] if isinstance(value, list) else value

    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if (version := header.get("format_version")) != str(FORMAT_VERSION):
                raise PairError(f"{path} has format version {version}, and this pair_agent reads {FORMAT_VERSION}.")
            return decode(json.loads(header["state"]))
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise PairError(f"{path} is damaged: {error}") from None
