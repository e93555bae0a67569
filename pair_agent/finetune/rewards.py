"""PAIR as a reward: for each turn of an episode, and as a reward function for TRL's own trainers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def turn_rewards(external: Tensor, scores: Tensor, norm: RunningNorm, weight: float, praise: bool = False) -> Tensor:
    """external + lambda * PAIR, (turns,), with PAIR's scores in running deviations.

    Without `praise`, PAIR only charges. Whatever it paid for could be repeated, such as a confirmation that looks
    right and is not, and padding a dialogue would pay. A mean below 0 is not taken off: an idle turn is better than
    a weak policy's mean, and must still cost something.
    """
    part = norm(scores + norm.mean.clamp(max=0).to(scores.dtype))
    return external + weight * (part if praise else part.clamp(max=0))
