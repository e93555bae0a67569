"""An iteration of PPO: play, reward and estimate advantages; after TRL's update, check and refresh."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pair_agent.envs.protocol import Environment, Split
from pair_agent.finetune.config import PpoConfig
from pair_agent.finetune.critic import Critic
from pair_agent.finetune.guard import mean_score
from pair_agent.finetune.judge import Judge
from pair_agent.finetune.policy import Policy
from pair_agent.finetune.processes import team
from pair_agent.finetune.retention import Retention
from pair_agent.finetune.rollout import Rollout, play, success
from pair_agent.rl.normalise import standardise

_SEED_STRIDE = 10_000_019
"""Runs with other seeds meet other users."""


class Learner:
    """All that a run remembers. Every process has an equal one."""

    def __init__(
        self, policy: Policy, env: Environment, kept: list[Environment], judge: Judge | None, config: PpoConfig
    ) -> None:
        self.policy, self.env, self.judge, self.config = policy, env, judge, config
        rate = config.learning_rate or (5e-5 if policy.lora else 3e-6)
        self.optimiser = torch.optim.AdamW(policy.trainable.values(), rate, weight_decay=0, fused=True)
        self.critic = Critic(policy.model.get_output_embeddings().in_features, config)
        self.retention = Retention(policy, self.optimiser, kept, config)
        self.starting_weights = self.best_weights = policy.state_dict()
        self.best: dict[str, Any] = {}
        """The row of `history` whose policy is the run's result."""
        self.history: list[dict[str, Any]] = []
        self.metrics: dict[str, Any] = {}
        """The row that the present iteration is filling."""
        self.on_row: Callable[[dict[str, Any]], None] = lambda row: None

    @property
    def iteration(self) -> int:
        """How many have been completed. The history starts with a row for the starting policy."""
        return len(self.history) - 1

    def collect(self) -> tuple[list[Rollout], list[Tensor]]:
        """This iteration's episodes, and the advantages of each one's turns."""
        config, played = self.config, self.iteration * self.config.iteration_episodes
        seeds = range(first := config.seed * _SEED_STRIDE + played, first + config.iteration_episodes)
        rehearsed = int(config.rehearse * len(seeds))
        rollouts = play(self.policy, self.env, seeds[rehearsed:], "train", config)
        self.metrics = {"turns": float(np.mean([len(rollout.turns) for rollout in rollouts]))}
        if self.env.judged:
            self.metrics["success"] = success(rollouts)
            self.metrics["external_reward"] = float(np.mean([sum(rollout.external) for rollout in rollouts]))
        for index, env in enumerate(kept := self.retention.envs):
            rollouts += play(self.policy, env, seeds[index : rehearsed : len(kept)], "train", config)

        rewards = torch.tensor([reward for rollout in rollouts for reward in rollout.external])
        if self.judge:
            rewards, figures = self.judge.reward([rollout.dialogue for rollout in rollouts], rewards, played)
            self.metrics |= figures
        team().seed(first)  # for the shuffles here and in TRL: no generator's state need be saved
        advantages, self.metrics["value_loss"] = self.critic.learn(rollouts, rewards)
        return rollouts, list(standardise(advantages).split([len(rollout.turns) for rollout in rollouts]))

    def conclude(self, figures: dict[str, float]) -> None:
        """End an iteration. Called before the first, it measures the starting policy."""
        config, iteration = self.config, len(self.history)
        row = {"iteration": iteration, "episodes": iteration * config.iteration_episodes} | self.metrics | figures
        last = iteration == config.iterations
        if last or iteration % config.check_every == 0:
            self._check(row)
            if self.judge:
                self.judge.empty_cache()
        if self.judge and self.judge.recent and iteration % config.refresh_every == 0 and not last:
            row["refresh"] = self.judge.refresh(iteration)
        self.history.append(row)
        self.on_row(row)

    def measure(self, env: Environment, episodes: int, split: Split) -> tuple[dict[str, float], list[Rollout]]:
        """True success where there is one, and PAIR's mean score for a turn, on held-out episodes."""
        rollouts = play(self.policy, env, range(episodes), split, self.config)
        figures = {"cut_short": float(np.mean([rollout.cut_short for rollout in rollouts]))}
        if env.judged:
            figures["success"] = success(rollouts)
        if self.judge:
            figures["pair_score"] = mean_score(self.judge.scores([rollout.dialogue for rollout in rollouts]))
        return figures, rollouts

    def state_dict(self) -> dict[str, Any]:
        plain = {"history": self.history, "best": self.best, "best_weights": self.best_weights}
        return plain | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.best, self.best_weights = state["history"], state["best"], state["best_weights"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        names = ("policy", "optimiser", "critic", "retention", "judge")
        return {name: part for name in names if (part := getattr(self, name))}

    def _check(self, row: dict[str, Any]) -> None:
        row["held_out"], rollouts = self.measure(self.env, self.config.check_episodes, "validation")
        if self.retention.envs:
            row["kept"], row["regression"] = self.retention.check()
        if row.get("regression") == "rolled back":
            return
        dialogues = [rollout.dialogue for rollout in rollouts]
        if self.judge and self.env.judged and (reason := self.judge.guard.check(dialogues, self.judge.scores)):
            row["guard"] = reason
        goal = "success" if self.env.judged else "pair_score"
        better = not self.best or row["held_out"][goal] >= self.best["held_out"][goal]
        if better and self.retention.allows(row.get("kept", {})):
            self.best, self.best_weights = row, self.policy.state_dict()
