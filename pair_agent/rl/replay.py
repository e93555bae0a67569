"""A replay buffer in which new tasks never push out old ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_PRIORITY_EXPONENT = 0.6
_CORRECTION_EXPONENT = 0.4  # both as in Schaul et al. 2016
_OVERSAMPLING = 3


class Draw(NamedTuple):
    rows: Tensor
    """Where the steps lie in the buffer, for `prioritise`."""
    steps: dict[str, Tensor]
    weights: Tensor
    """What to multiply each step's loss by, to offset its priority. Their mean is 1."""


class ReplayBuffer:
    """Keeps the newest `capacity // tasks` steps of each task. A step is one row of any named tensors."""

    def __init__(self, capacity: int, tasks: int) -> None:
        self.share = max(capacity // tasks, 1)
        self.added = torch.zeros(tasks, dtype=torch.long)
        self.episodes = torch.zeros(tasks * self.share, dtype=torch.long)
        self.priorities = torch.zeros(tasks * self.share)  # zero marks an empty row
        self.columns: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return int(self.added.clamp(max=self.share).sum())

    def add(self, steps: dict[str, Tensor], tasks: Tensor, episodes: Tensor) -> None:
        """Store (steps, ...) tensors, with the task and the episode number that each step belongs to."""
        for name, column in steps.items():
            if name not in self.columns:
                self.columns[name] = column.new_zeros((len(self.episodes), *column.shape[1:]))
        for task in tasks.unique().tolist():
            new = (tasks == task).nonzero().squeeze(1)[-self.share :]
            rows = task * self.share + (self.added[task] + torch.arange(len(new))) % self.share
            for name, column in steps.items():
                self.columns[name][rows] = column[new]
            self.episodes[rows] = episodes[new]
            self.priorities[rows] = 1.0
            self.added[task] += len(new)

    def sample(self, batches: int, size: int, current_task: int, generator: torch.Generator) -> list[Draw]:
        """Draw batches from all tasks but the current one, equally. There are none if no other task has steps.

        Each batch is spread over episodes: of three times the steps needed, one of each episode is taken first.
        """
        priorities = self.priorities.view(-1, self.share)
        tasks = (self.added > 0).nonzero().squeeze(1)
        tasks = tasks[tasks != current_task]
        if not len(tasks) or not size:
            return []
        relative = priorities[tasks] / priorities[tasks].sum(1, keepdim=True)
        drawn = torch.multinomial(relative.flatten(), batches * size * _OVERSAMPLING, True, generator=generator)
        draws = []
        for candidates in drawn.view(batches, -1):
            task, place = candidates // self.share, candidates % self.share
            rows = tasks[task] * self.share + place
            keep = _earlier_repeats(self.episodes[rows]).argsort(stable=True)[:size]
            odds = (relative[task, place] * self.added[tasks[task]].clamp(max=self.share))[keep]
            weights = odds**-_CORRECTION_EXPONENT
            steps = {name: column[rows[keep]] for name, column in self.columns.items()}
            draws.append(Draw(rows[keep], steps, weights / weights.mean()))
        return draws

    def prioritise(self, rows: Tensor, errors: Tensor) -> None:
        """Draw these rows in keeping with their TD errors from now on. Without this call, sampling is uniform."""
        self.priorities[rows] = (errors.abs() + 1e-3) ** _PRIORITY_EXPONENT

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _earlier_repeats(labels: Tensor) -> Tensor:
    """How often each label has occurred before: [7, 3, 7, 7] -> [0, 0, 1, 2]."""
    ordered, order = labels.sort(stable=True)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)) - torch.searchsorted(ordered, ordered))
