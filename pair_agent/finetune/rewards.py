"""PAIR as a reward: for each turn of an episode, and as a reward function for TRL's own trainers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pair_agent.dialogue import Dialogue, parse_rendered
from pair_agent.rerank.reranker import Request, Reranker
from pair_agent.rl.normalise import RunningNorm

WORST_SCORE = -5.0
"""Junk can score far lower, and would then set the scale for every other reply."""


class PairReward:
    """A reward function for `GRPOTrainer` and `RLOOTrainer`: PAIR's score of each completion after its prompt."""

    __name__ = "pair"

    def __init__(self, model: str | Path | Reranker) -> None:
        self.reranker = model if isinstance(model, Reranker) else Reranker.load(model)

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        """A prompt is a list of messages, or text: `[User]: ... [Agent]: ...`, or else one user message."""
        requests = [
            (parse_rendered(prompt), [completion]) if isinstance(prompt, str) else (prompt, completion[:1])
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        return [max(score, WORST_SCORE) for (score,) in self.reranker.score_many(requests)]


def turn_scores(reranker: Reranker, dialogues: Sequence[Dialogue]) -> list[list[float]]:
    """PAIR's score of each action: its advantage, plus a penalty where it fits poorly."""
    requests = [Request(each.messages[:at], [each.messages[at]]) for each in dialogues for at in each.actions]
    scores = (max(details.score, WORST_SCORE) for (details,) in reranker.details_many(requests))
    return [[next(scores) for _ in each.actions] for each in dialogues]


class PairPart(RunningNorm):
    """Scores in running deviations.

    The mean is taken off only while it is above 0. A turn that changes nothing has no advantage, but it is better
    than a weak policy's mean: centred, it would earn a reward, and padding a dialogue with such turns would pay.
    """

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values + self.mean.clamp(max=0).to(values.dtype))


def turn_rewards(external: Sequence[float], scores: Sequence[float], part: PairPart, weight: float) -> Tensor:
    """(turns,) external + lambda * PAIR."""
    return torch.tensor(external) + weight * part(torch.tensor(scores))
