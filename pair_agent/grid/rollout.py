"""Acting in a vector environment."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pair_agent.errors import PairError
from pair_agent.grid.config import GridConfig, WorldConfig
from pair_agent.grid.env import GridVectorEnv
from pair_agent.grid.episodes import Episodes
from pair_agent.grid.foreign import ForeignVectorEnv
from pair_agent.grid.levels import Level
from pair_agent.grid.policy import Policy
from pair_agent.rl.ppo import chosen, epsilon_mixture, sample


class Rollout(NamedTuple):
    """Ordered steps. Every tensor is (steps, envs, ...)."""

    states: Tensor
    next_states: Tensor
    """The state that each step reached, before any reset."""
    actions: Tensor
    log_probs: Tensor
    """The policy's whole distribution, without epsilon."""
    behaviour: Tensor
    """The log-probability with which the action was taken, with epsilon."""
    rewards: Tensor
    terminated: Tensor
    ends: Tensor
    episodes: Tensor
    levels: Tensor


class Collector:
    """The training environments, and the episodes under way in them."""

    def __init__(self, config: GridConfig, level: Level) -> None:
        self.config = config
        self.env: GridVectorEnv | ForeignVectorEnv
        if config.env:
            self.env = ForeignVectorEnv(config.env, config.num_envs, config.seed)
        else:
            self.env = GridVectorEnv(config.num_envs, **config.model_dump(include=set(WorldConfig.model_fields)))
        self.set_level(level)
        self.states = self.env.reset(seed=config.seed)[0].astype(np.float32)
        self.episodes = Episodes(config.num_envs, config.window)

    def set_level(self, level: Level) -> None:
        if isinstance(self.env, GridVectorEnv):
            self.env.level = level

    @torch.no_grad()
    def collect(self, policy: Policy, epsilon: float, level: int, generator: torch.Generator) -> Rollout:
        """Take `rollout_steps` in every environment. Episodes that begin on the way are tagged with `level`."""
        self.episodes.forget()
        steps = []
        for _ in range(self.config.rollout_steps):
            states, tags = self.states, (self.episodes.numbers.copy(), self.episodes.levels.copy())
            log_probs = policy.log_probs(torch.from_numpy(states))
            mixture = epsilon_mixture(log_probs, epsilon)
            actions = sample(mixture, generator)
            observed, rewards, terminated, truncated, info = self.env.step(actions.numpy())
            self.states, reached = observed.astype(np.float32, copy=False), observed.astype(np.float32)
            ends = terminated | truncated
            if len(slots := np.flatnonzero(ends)):
                reached[slots] = list(info["final_obs"][slots])
            self.episodes.record(rewards, terminated, slots, level)
            acted = actions.numpy(), log_probs.numpy(), chosen(mixture, actions).numpy()
            steps.append((states, reached, *acted, rewards.astype(np.float32), terminated, ends, *tags))
        rollout = Rollout(*(torch.from_numpy(np.array(column)) for column in zip(*steps, strict=True)))
        if not (rollout.rewards.sum() + rollout.next_states.sum()).isfinite():
            raise PairError("The environment gave a state or a reward that is not a finite number.")
        return rollout

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env.state_dict(), "states": self.states, "episodes": self.episodes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state["env"])
        self.episodes.load_state_dict(state["episodes"])
        self.states = state["states"]
