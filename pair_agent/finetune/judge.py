"""PAIR during a run: its scores, its weight, and keeping it up to date with the policy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor

from pair_agent.dialogue import Dialogue
from pair_agent.finetune import folders
from pair_agent.finetune.config import PpoConfig
from pair_agent.finetune.guard import HackingGuard, from_state, mean_score, to_state
from pair_agent.finetune.processes import my_share, world
from pair_agent.finetune.rewards import PairPart, turn_rewards, turn_scores
from pair_agent.finetune.rollout import Rollout
from pair_agent.logs.corpus import Logs
from pair_agent.rerank.reranker import Reranker
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.train import train
from pair_agent.rl.schedules import linear

REFRESHED = "pair-refreshed-"
_REFRESH_EPISODES, _REFRESH_EPOCHS = 2000, 2


class Judge:
    def __init__(self, model: str, logs: Logs | None, config: PpoConfig, folder: Path) -> None:
        self.logs, self.config, self.folder = logs, config, folder
        self.part, self.guard = PairPart(), HackingGuard()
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
        return gather_object(turn_scores(self.reranker, my_share(dialogues)))

    def reward(self, rollouts: Sequence[Rollout], episodes: int) -> tuple[Tensor, dict[str, float]]:
        """The reward of each of the rollouts' turns, (turns,), and figures for the log."""
        dialogues = [rollout.dialogue for rollout in rollouts]
        if self.config.refresh_every:
            self.recent = [*self.recent, *(each for each in dialogues if each.outcome is not None)][-_REFRESH_EPISODES:]
        scores, weight = self.scores(dialogues), self.weight(episodes)
        flat = [score for row in scores for score in row]
        self.part.update(torch.tensor(flat))
        external = [reward for rollout in rollouts for reward in rollout.external]
        return turn_rewards(external, flat, self.part, weight), {"pair_score": mean_score(scores), "lambda": weight}

    def refresh(self, iteration: int) -> str:
        """Update PAIR on the recent episodes, and as many of the logs' so that it still knows the bad replies."""
        name, dialogues, trust = f"{REFRESHED}{iteration}", self.recent, None
        count, self.recent = len(dialogues), []
        if world().is_main_process:
            dialogues += draw(self.logs, count, self.config.seed + iteration) if self.logs else []
            if len({each.outcome for each in dialogues} - {None}) > 1:
                settings = {"epochs": _REFRESH_EPOCHS, "test_share": 0, "seed": self.config.seed, "overwrite": True}
                trust = train(
                    dialogues, self.folder / name, TrainConfig(start_from=self.model, **settings), alone=True
                ).trust
        if not broadcast_object_list([trust])[0]:
            return f"PAIR stays as it was: no advantage held up on the last {count:,} episodes."
        self._use(name)
        return f"PAIR was refreshed on the last {count:,} episodes."

    def empty_cache(self) -> None:
        """A cached vector depends a little on the batch that it was made in, and a resumed run starts without any."""
        self.reranker = Reranker(self.reranker.model)

    def remove_stale(self) -> None:
        """Delete the refreshed models that a checkpoint of this moment does not need."""
        folders.remove(self.folder, {path.name for path in self.folder.glob(f"{REFRESHED}*")} - {self._refreshed or ""})

    def state_dict(self) -> dict[str, Any]:
        parts = {"part": self.part.state_dict(), "guard": self.guard.state_dict()}
        return parts | {"recent": to_state(self.recent), "refreshed": self._refreshed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.part.load_state_dict(state["part"])
        self.guard.load_state_dict(state["guard"])
        self.recent = from_state(state["recent"])
        if state["refreshed"]:
            self._use(state["refreshed"])

    def _use(self, refreshed: str | None) -> None:
        self._refreshed = refreshed
        self.model = str(self.folder / refreshed) if refreshed else self._first
        self.reranker = Reranker.load(self.model, str(world().device))


def draw(logs: Logs, count: int, seed: int) -> list[Dialogue]:
    """Dialogues at random, from outside the test split."""
    return [
        logs[index] for index in np.random.default_rng(seed).permutation(np.flatnonzero(logs.splits != "test"))[:count]
    ]
