"""PAIR during a run: its scores, its weight, and keeping it up to date with the policy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pair_agent.dialogue import Dialogue
from pair_agent.finetune import folders
from pair_agent.finetune.config import LOGGED, PpoConfig
from pair_agent.finetune.guard import HackingGuard, from_state, to_state
from pair_agent.finetune.processes import shared_out, team
from pair_agent.finetune.rewards import turn_rewards, turn_scores
from pair_agent.logs.corpus import Logs
from pair_agent.rerank.reranker import Reranker
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.train import train
from pair_agent.rl.normalise import RunningNorm
from pair_agent.rl.schedules import linear

REFRESHED = "pair-refreshed-"
_REFRESH_EPISODES, _REFRESH_EPOCHS = 2000, 2


class Judge:
    reranker: Reranker

    def __init__(self, model: str, logs: Logs | None, config: PpoConfig, folder: Path) -> None:
        self.logs, self.config, self.folder = logs, config, folder
        self.norm, self.guard = RunningNorm(), HackingGuard()
        self.recent: list[Dialogue] = []
        """The episodes since the last refresh."""
        self._first = model
        self._use(None)

    def weight(self, episodes: int) -> float:
        """Lambda after so many episodes."""
        share = linear(1, self.config.pair_final_share, episodes, self.config.pair_decay_episodes)
        return self.config.pair_weight * share * self.guard.share

    def scores(self, dialogues: Sequence[Dialogue]) -> list[list[float]]:
        """Every process must call this."""
        return shared_out(dialogues, lambda mine: turn_scores(self.reranker, mine))

    def reward(self, dialogues: Sequence[Dialogue], external: Tensor, episodes: int) -> tuple[Tensor, dict[str, float]]:
        """The reward of each of the dialogues' actions, (turns,), and figures for the log."""
        if self.config.refresh_every:
            self.recent = [*self.recent, *(each for each in dialogues if each.outcome is not None)][-_REFRESH_EPISODES:]
        scores = torch.tensor([score for row in self.scores(dialogues) for score in row])
        self.norm.update(scores)
        weight, single_turns = self.weight(episodes), self.config.env == LOGGED
        rewards = turn_rewards(external, scores, self.norm, weight, praise=single_turns)
        return rewards, {"pair_score": scores.mean().item(), "lambda": weight}

    def refresh(self, iteration: int) -> str:
        """Update PAIR on the recent episodes, and as many of the logs' so that it still knows the bad replies."""
        name, recent, self.recent = f"{REFRESHED}{iteration}", self.recent, []
        if not team().run_on_main(lambda: self._update(recent, self.folder / name, self.config.seed + iteration)):
            return f"PAIR stays as it was: no advantage held up on the last {len(recent):,} episodes."
        self._use(name)
        return f"PAIR was refreshed on the last {len(recent):,} episodes."

    def empty_cache(self) -> None:
        """A cached vector depends a little on the batch that it was made in, and a resumed run starts without any."""
        self.reranker = Reranker(self.reranker.model)

    def remove_stale(self) -> None:
        """Delete the refreshed models that a checkpoint of this moment does not need."""
        folders.remove(self.folder, {path.name for path in self.folder.glob(f"{REFRESHED}*")} - {self._refreshed or ""})

    def state_dict(self) -> dict[str, Any]:
        parts = {"norm": self.norm.state_dict(), "guard": self.guard.state_dict()}
        return parts | {"recent": to_state(self.recent), "refreshed": self._refreshed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.norm.load_state_dict(state["norm"])
        self.guard.load_state_dict(state["guard"])
        self.recent = from_state(state["recent"])
        if state["refreshed"]:
            self._use(state["refreshed"])

    def _update(self, recent: list[Dialogue], output: Path, seed: int) -> float | None:
        """Returns how far the new model's advantage can be trusted."""
        dialogues = recent + (draw(self.logs, len(recent), seed) if self.logs else [])
        if len({each.outcome for each in dialogues} - {None}) < 2:
            return None
        config = TrainConfig(start_from=self.model, epochs=_REFRESH_EPOCHS, test_share=0, seed=seed, overwrite=True)
        return train(dialogues, output, config, alone=True).trust

    def _use(self, refreshed: str | None) -> None:
        self._refreshed = refreshed
        self.model = str(self.folder / refreshed) if refreshed else self._first
        self.reranker = Reranker.load(self.model, str(team().device))


def draw(logs: Logs, count: int, seed: int) -> list[Dialogue]:
    """Dialogues at random, from outside the test split."""
    return [
        logs[index] for index in np.random.default_rng(seed).permutation(np.flatnonzero(logs.splits != "test"))[:count]
    ]
