"""A replay buffer in which new tasks never push out old ones, and the loss for its off-policy steps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pair_agent.rl.ppo import categorical_kl, chosen, value_loss

_PRIORITY_EXPONENT = 0.6
_CORRECTION_EXPONENT = 0.4  # both as in Schaul et al. 2016
_OVERSAMPLING = 3


class Draw(NamedTuple):
    rows: Tensor
    """This says where the steps lie in the buffer, for `prioritise`."""
    steps: dict[str, Tensor]
    weights: Tensor
    """Each step's loss is multiplied by its weight, to offset its priority. Their mean is 1."""


class ReplayBuffer:
    """This keeps the newest `capacity // tasks` steps of each task. A step is one row of any named tensors."""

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
    """Return how often each label has occurred before: [7, 3, 7, 7] -> [0, 0, 1, 2]."""
    ordered, order = labels.sort(stable=True)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)) - torch.searchsorted(ordered, ordered))


class Replayed(NamedTuple):
    """This was stored when the steps were taken. All are (steps,) but `log_probs`, which is (steps, actions)."""

    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    behaviour: Tensor
    """This is the log-probability with which the action was really taken, exploration included."""
    log_probs: Tensor
    values: Tensor


def clear_loss(
    log_probs: Tensor,
    values: Tensor,
    next_values: Tensor,
    stored: Replayed,
    *,
    gamma: float,
    policy_cloning: float,
    value_cloning: float,
) -> tuple[Tensor, Tensor]:
    """Return the loss and the TD error of each replayed step, from today's `log_probs`, `values` and `next_values`.

    The steps are shuffled, so there is no trace to run along: this is one-step V-trace, whose importance weight is
    cut at 1, plus CLEAR's terms that hold the policy and the value near what they were (Rolnick et al. 2019).
    """
    log_taken = chosen(log_probs, stored.actions)
    weight = (log_taken - stored.behaviour).detach().clamp(max=0).exp()
    errors = (stored.rewards + gamma * next_values * ~stored.terminated - values).detach()
    v_trace = -weight * errors * log_taken + value_loss(values, values.detach() + weight * errors)
    cloning = policy_cloning * categorical_kl(stored.log_probs, log_probs)
    return v_trace + cloning + value_cloning * value_loss(values, stored.values), errors
