"""The outcomes of training episodes, in the order in which they began.

The order in which they end would mislead: among many environments the first hundred to end are the short ones, and
in GridWorld those are all successes.
"""

from typing import Any

import numpy as np


class Episodes:
    """Numbers the episodes of a vector environment, and keeps the results of the recent ones."""

    def __init__(self, num_envs: int, window: int) -> None:
        self.window = window
        self.numbers = np.arange(num_envs)
        """The episode under way in each environment."""
        self.levels = np.zeros(num_envs, np.int64)
        """The level at which each of those began."""
        self.totals = np.zeros((num_envs, 2))
        self.first = 0
        self.results = np.full((num_envs, 3), np.nan)
        """Success, return and length of the episodes from `first` on; NaN for those under way."""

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
        """1, 0, or NaN if undecided, for the recent episodes from number `since` on."""
        return self.results[max(since - self.first, 0) :, 0]

    def settled(self, since: int = 0) -> np.ndarray:
        """The results of recent episodes from number `since` on, up to the oldest one still under way."""
        return self.results[max(since - self.first, 0) : self.numbers.min() - self.first]

    def forget(self) -> None:
        """Drop all settled episodes but the last window."""
        surplus = max(len(self.settled()) - self.window, 0)
        self.first, self.results = self.first + surplus, self.results[surplus:]

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
