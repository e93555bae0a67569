"""Learn from a conversational agent's logs which replies work, and pick the best of N."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pair_agent.errors import PairError as PairError

if TYPE_CHECKING:
    from pair_agent.agent.agent import Agent as Agent
    from pair_agent.agent.local import LocalGenerator as LocalGenerator
    from pair_agent.agent.remote import OpenAIGenerator as OpenAIGenerator
    from pair_agent.logs.load import load_logs as load_logs
    from pair_agent.rerank.reranker import Reranker as Reranker
    from pair_agent.reward.config import BuildConfig as BuildConfig
    from pair_agent.reward.config import TrainConfig as TrainConfig
    from pair_agent.reward.train import train as train
    from pair_agent.reward.triples import build_triples as build_triples

# These libraries call home unless told otherwise, and read the settings when they are imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
# On Apple's GPU, torch then does on the CPU what it has no kernel for.
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

_HOMES = {
    "Agent": "agent.agent",
    "BuildConfig": "reward.config",
    "LocalGenerator": "agent.local",
    "OpenAIGenerator": "agent.remote",
    "Reranker": "rerank.reranker",
    "TrainConfig": "reward.config",
    "build_triples": "reward.triples",
    "load_logs": "logs.load",
    "train": "reward.train",
}
__all__ = ["PairError", *_HOMES]


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes seconds, and `pair --help` has no need of it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
