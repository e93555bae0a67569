"""Which level to train on next."""

from typing import Any

import numpy as np
import torch

from pair_agent.grid.config import CurriculumConfig
from pair_agent.grid.episodes import Episodes

_CURIOSITY = 0.02  # progress credited to every level, so that none is dropped for good


class Curriculum:
    """The present level, and the three schedulers that propose the next."""

    def __init__(self, config: CurriculumConfig, levels: int) -> None:
        self.config, self.levels = config, levels
        self.level = 0
        self.since = 0
        """The number of the first episode that counts towards the next decision."""
        self.success: dict[int, float] = {}
        self.progress: dict[int, float] = {}

    def propose(self, episodes: Episodes, share_done: float, generator: torch.Generator) -> int:
        """The level to train on now, given the share of the run that is done."""
        if self.levels == 1:
            return 0
        if self.config.scheduler == "threshold":
            wanted = self._by_threshold(episodes)
        elif self.config.scheduler == "progress":
            wanted = self._by_progress(episodes, generator)
        else:
            wanted = int(share_done * self.levels)
        return min(max(wanted, 0), self.levels - 1)

    def enter(self, level: int, episodes: Episodes) -> None:
        """Begin a level afresh. Episodes already under way do not count towards it."""
        self.level, self.since = level, episodes.begun

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("level", "since", "success", "progress")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _by_threshold(self, episodes: Episodes) -> int:
        """Follow the newest window of episodes whose verdict is certain, however those still under way may end."""
        window = self.config.window
        outcomes = episodes.successes(self.since)
        won, lost = (np.concatenate([[0], np.cumsum(outcomes == outcome)]) for outcome in (1, 0))
        at_least = (won[window:] - won[:-window]) / window
        at_most = (window - (lost[window:] - lost[:-window])) / window
        moves = (at_least > self.config.promote_above).astype(int) - (at_most < self.config.demote_below)
        return self.level + int(moves[moves != 0][-1]) if moves.any() else self.level

    def _by_progress(self, episodes: Episodes, generator: torch.Generator) -> int:
        """Try each level once, then draw them by how much their success has been changing (Matiisen et al. 2017)."""
        settled = episodes.settled(self.since)
        if len(settled) < self.config.window:
            return self.level
        success = float(settled[:, 0].mean())
        change = abs(success - self.success.get(self.level, 0.0))
        self.progress[self.level] = (self.progress.get(self.level, change) + change) / 2
        self.success[self.level] = success
        self.enter(self.level, episodes)
        if untried := [level for level in range(self.levels) if level not in self.progress]:
            return untried[0]
        odds = torch.tensor([self.progress[level] + _CURIOSITY for level in range(self.levels)])
        return int(torch.multinomial(odds, 1, generator=generator))
