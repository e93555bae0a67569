"""PAIR as a reward: for TRL's own trainers, and for each turn of PPO, with a guard against reward hacking."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pair_agent.dialogue import Dialogue, parse_rendered
from pair_agent.finetune.config import LOGGED, PpoConfig
from pair_agent.finetune.processes import get_processes, map_sharded
from pair_agent.logs.corpus import Logs
from pair_agent.logs.writing import pack, unpack
from pair_agent.rerank.reranker import Request, Reranker
from pair_agent.reward.advantages import SOURCES
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.train import train
from pair_agent.rl.modules import RunningNorm
from pair_agent.rl.ppo import linear_schedule
from pair_agent.runs import OutputFolder

WORST_SCORE = -5.0
"""Junk can score far lower, and would then set the scale for every other reply."""
REFRESHED = "pair-refreshed-"
_REFRESH_EPISODES, _REFRESH_EPOCHS = 2000, 2
_STANDARD_ERRORS = 2
"""Success must fall by so many standard errors for that not to be luck."""

Scorer = Callable[[Sequence[Dialogue]], list[list[float]]]


class PairReward:
    """This reward function for `GRPOTrainer` and `RLOOTrainer` scores each completion after its prompt."""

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
    """Return PAIR's score of each action: its advantage, plus a penalty where it fits poorly."""
    requests = [Request(each.messages[:at], [each.messages[at]]) for each in dialogues for at in each.actions]
    scores = (max(details.score, WORST_SCORE) for (details,) in reranker.details_many(requests))
    return [[next(scores) for _ in each.actions] for each in dialogues]


def turn_rewards(external: Tensor, scores: Tensor, norm: RunningNorm, weight: float, praise: bool = False) -> Tensor:
    """Return external + lambda * PAIR, (turns,), with PAIR's scores in running deviations.

    Without `praise`, PAIR only charges. Whatever it paid for could be repeated, such as a confirmation that looks
    right and is not, and padding a dialogue would pay. A mean below 0 is not taken off: an idle turn is better than
    a weak policy's mean, and must still cost something.
    """
    part = norm(scores + norm.mean.clamp(max=0).to(scores.dtype))
    return external + weight * (part if praise else part.clamp(max=0))


class RewardShaper:
    """This adds PAIR's scores to the environment's rewards, and keeps PAIR up to date with the policy."""

    reranker: Reranker

    def __init__(self, model: str, logs: Logs | None, config: PpoConfig, output: OutputFolder) -> None:
        self.logs = logs
        self.config = config
        self.output = output
        self.norm = RunningNorm()
        self.guard = HackingGuard()
        self.recent: list[Dialogue] = []
        """These are the episodes since the last refresh."""
        self._original = model
        self._use(None)

    def weight(self, episodes: int) -> float:
        """Return lambda after so many episodes."""
        share = linear_schedule(1, self.config.pair_final_share, episodes, self.config.pair_decay_episodes)
        return self.config.pair_weight * share * self.guard.share

    def scores(self, dialogues: Sequence[Dialogue]) -> list[list[float]]:
        """Score each action. Every process must call this."""
        return map_sharded(dialogues, lambda mine: turn_scores(self.reranker, mine))

    def reward(self, dialogues: Sequence[Dialogue], external: Tensor, episodes: int) -> tuple[Tensor, dict[str, float]]:
        """Return the reward of each of the dialogues' actions, (turns,), and figures for the log."""
        if self.config.refresh_every:
            judged = [dialogue for dialogue in dialogues if dialogue.outcome is not None]
            self.recent = (self.recent + judged)[-_REFRESH_EPISODES:]
        scores = torch.tensor([score for row in self.scores(dialogues) for score in row])
        self.norm.update(scores)
        weight = self.weight(episodes)
        rewards = turn_rewards(external, scores, self.norm, weight, praise=self.config.env == LOGGED)
        return rewards, {"pair_score": scores.mean().item(), "lambda": weight}

    def refresh(self, iteration: int) -> str:
        """Update PAIR on the recent episodes, and as many of the logs' so that it still knows the bad replies."""
        name = f"{REFRESHED}{iteration}"
        recent, self.recent = self.recent, []
        if not get_processes().run_on_main(
            lambda: self._update(recent, self.output.path / name, self.config.seed + iteration)
        ):
            return f"PAIR stays as it was: no advantage held up on the last {len(recent):,} episodes."
        self._use(name)
        return f"PAIR was refreshed on the last {len(recent):,} episodes."

    def empty_cache(self) -> None:
        """A cached vector depends a little on the batch that it was made in, and a resumed run starts without any."""
        self.reranker = Reranker(self.reranker.model)

    def remove_stale(self) -> None:
        """Delete the refreshed models that a checkpoint of this moment does not need."""
        names = [path.name for path in self.output.path.glob(f"{REFRESHED}*")]
        self.output.remove(name for name in names if name != self._refreshed)

    def state_dict(self) -> dict[str, Any]:
        parts = {"norm": self.norm.state_dict(), "guard": self.guard.state_dict()}
        return parts | {"recent": _to_state(self.recent), "refreshed": self._refreshed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.norm.load_state_dict(state["norm"])
        self.guard.load_state_dict(state["guard"])
        self.recent = _from_state(state["recent"])
        if state["refreshed"]:
            self._use(state["refreshed"])

    def _update(self, recent: list[Dialogue], output: Path, seed: int) -> bool:
        """Return whether the new model's advantage held up. Its `trust` cannot tell: that is blended with the old."""
        dialogues = recent + (sample_dialogues(self.logs, len(recent), seed) if self.logs else [])
        if len({each.outcome for each in dialogues} - {None}) < 2:
            return False
        config = TrainConfig(
            start_from=self.model,
            epochs=_REFRESH_EPOCHS,
            test_share=0,
            meaning_check=self.reranker.model.meaning is not None,
            cross_validate=False,
            seed=seed,
            overwrite=True,
        )
        evidence = train(dialogues, output, config, alone=True).evidence
        return any(evidence[name].trust for name in SOURCES if name in evidence)

    def _use(self, refreshed: str | None) -> None:
        self._refreshed = refreshed
        self.model = str(self.output.path / refreshed) if refreshed else self._original
        self.reranker = Reranker.load(self.model, str(get_processes().device))


def sample_dialogues(logs: Logs, count: int, seed: int) -> list[Dialogue]:
    """Draw dialogues at random, from outside the test split."""
    order = np.random.default_rng(seed).permutation(np.flatnonzero(logs.splits != "test"))
    return [logs[index] for index in order[:count]]


class HackingGuard:
    """This halves lambda when PAIR likes the policy more than the most successful one so far, and success is down.

    That policy's dialogues are kept and scored anew, so that a refreshed PAIR is never compared with an older one.
    """

    def __init__(self) -> None:
        self.share = 1.0
        """This share of the scheduled lambda is left."""
        self.best: list[Dialogue] = []
        self.stalled: list[int] = []
        """These are the places in `best` of the episodes that were stopped without an outcome."""

    def check(
        self, dialogues: Sequence[Dialogue], score: Scorer, stalled: Sequence[int] = (), worst: float = 0.0
    ) -> str | None:
        """Judge the held-out episodes of a check, and return the reason if lambda was lowered.

        Those at the places `stalled` have the outcome `worst`, which the stalled ones of the best check now get too.
        """
        for index in self.stalled:
            self.best[index] = replace(self.best[index], outcome=worst)
        then = np.array([dialogue.outcome for dialogue in self.best])
        now = np.array([dialogue.outcome for dialogue in dialogues])
        if not self.best or now.mean() >= then.mean():
            self.best, self.stalled = list(dialogues), list(stalled)
            return None
        if then.mean() - now.mean() <= _STANDARD_ERRORS * math.sqrt((then.var() + now.var()) / len(now)):
            return None
        scores = score(self.best), score(dialogues)
        # A dialogue's total can rise while its turns get worse: by having fewer of them, or more.
        for unit, mean in (("a turn", mean_score), ("a dialogue", _mean_total)):
            before, after = map(mean, scores)
            if after > before:
                self.share /= 2
                return (
                    f"PAIR's score rose from {before:.2f} to {after:.2f} {unit} while true success fell from "
                    f"{then.mean():.3f} to {now.mean():.3f}. The policy may be exploiting PAIR, so lambda is halved."
                )
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"share": self.share, "best": _to_state(self.best), "stalled": self.stalled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.share, self.best, self.stalled = state["share"], _from_state(state["best"]), state["stalled"]


def mean_score(scores: Sequence[Sequence[float]]) -> float:
    return float(np.concatenate(scores).mean())


def _mean_total(scores: Sequence[Sequence[float]]) -> float:
    return sum(map(sum, scores)) / len(scores)


def _to_state(dialogues: Sequence[Dialogue]) -> list[Any]:
    return [(each.id, pack(each.messages), each.outcome) for each in dialogues]


def _from_state(rows: list[Any]) -> list[Dialogue]:
    return [Dialogue(name, unpack(messages), outcome) for name, messages, outcome in rows]
