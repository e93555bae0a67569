"""Which level to train on next, by the outcomes of recent episodes."""

from typing import Any

import numpy as np
import torch

from pair_agent.grid.config import CurriculumConfig

_PROGRESS_FLOOR = 0.02  # progress credited to every level, so that none is dropped for good


class EpisodeTracker:
    """This keeps the results of a vector environment's recent episodes, in the order in which they began.

    The order in which they end would mislead: among many environments the first hundred to end are the short ones, and
    in GridWorld those are all successes.
    """

    def __init__(self, num_envs: int, window: int) -> None:
        self.window = window
        self.numbers = np.arange(num_envs)
        """This is the episode under way in each environment."""
        self.levels = np.zeros(num_envs, np.int64)
        """Each of those began at this level."""
        self.totals = np.zeros((num_envs, 2))
        self.first = 0
        self.results = np.full((num_envs, 3), np.nan)
        """These are the success, return and length of the episodes from `first` on, or NaN for those under way."""

    @property
    def begun(self) -> int:
        return self.first + len(self.results)

    def record(self, rewards: np.ndarray, terminated: np.ndarray, slots: np.ndarray, level: int) -> None:
        """Note one step of every environment, after which those in `slots` begin new episodes at `level`."""
        self.totals[:, 0] += rewards
        self.totals[:, 1] += 1
        if len(slots):
            rows = self.numbers[slots] - self.first
            self.results[rows, 0], self.results[rows, 1:] = terminated[slots], self.totals[slots]
            self.numbers[slots] = self.begun + np.arange(len(slots))
            self.results = np.concatenate([self.results, np.full((len(slots), 3), np.nan)])
            self.levels[slots], self.totals[slots] = level, 0

    def successes(self, since: int) -> np.ndarray:
        """Return 1, 0, or NaN if undecided, for the recent episodes from number `since` on."""
        return self.results[max(since - self.first, 0) :, 0]

    def settled(self, since: int = 0) -> np.ndarray:
        """Return the results of recent episodes from number `since` on, up to the oldest one still under way."""
        return self.results[max(since - self.first, 0) : self.numbers.min() - self.first]

    def forget(self) -> None:
        """Drop all settled episodes but the last window."""
        surplus = max(len(self.settled()) - self.window, 0)
        self.first, self.results = self.first + surplus, self.results[surplus:]

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Curriculum:
    """This holds the present level, and the three schedulers that propose the next."""

    def __init__(self, config: CurriculumConfig, levels: int) -> None:
        self.config = config
        self.levels = levels
        self.level = 0
        self.since = 0
        """This is the number of the first episode that counts towards the next decision."""
        self.success: dict[int, float] = {}
        self.progress: dict[int, float] = {}

    def propose(self, episodes: EpisodeTracker, share_done: float, generator: torch.Generator) -> int:
        """Return the level to train on now, given the share of the run that is done."""
        if self.levels == 1:
            return 0
        if self.config.scheduler == "threshold":
            wanted = self._by_threshold(episodes)
        elif self.config.scheduler == "progress":
            wanted = self._by_progress(episodes, generator)
        else:
            wanted = int(share_done * self.levels)
        return min(max(wanted, 0), self.levels - 1)

    def enter(self, level: int, episodes: EpisodeTracker) -> None:
        """Begin a level afresh. Episodes already under way do not count towards it."""
        self.level = level
        self.since = episodes.begun

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("level", "since", "success", "progress")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _by_threshold(self, episodes: EpisodeTracker) -> int:
        """Follow the newest window of episodes whose verdict is certain, however those still under way may end."""
        window = self.config.window
        outcomes = episodes.successes(self.since)
        won, lost = (np.concatenate([[0], np.cumsum(outcomes == outcome)]) for outcome in (1, 0))
        at_least = (won[window:] - won[:-window]) / window
        at_most = (window - (lost[window:] - lost[:-window])) / window
        moves = (at_least > self.config.promote_above).astype(int) - (at_most < self.config.demote_below)
        return self.level + int(moves[moves != 0][-1]) if moves.any() else self.level

    def _by_progress(self, episodes: EpisodeTracker, generator: torch.Generator) -> int:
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
        odds = torch.tensor([self.progress[level] + _PROGRESS_FLOOR for level in range(self.levels)])
        return int(torch.multinomial(odds, 1, generator=generator))
