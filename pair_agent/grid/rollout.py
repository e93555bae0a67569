"""Acting and exploring in a vector environment."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pair_agent.errors import PairError
from pair_agent.grid.config import GridConfig, WorldConfig
from pair_agent.grid.curriculum import EpisodeTracker
from pair_agent.grid.env import GridVectorEnv, ReplayableVectorEnv
from pair_agent.grid.maps import Level
from pair_agent.grid.policy import Policy
from pair_agent.grid.world import PLACE_FEATURES
from pair_agent.rl.exploration import RND, CountBonus, ParameterNoise
from pair_agent.rl.ppo import categorical_kl, chosen, epsilon_mixture, linear_schedule, sample

_RND_SCALE = 0.1  # gives the sum of a hundred standardised errors a deviation near 1, the reward at a goal


class Rollout(NamedTuple):
    """A rollout holds ordered steps. Every tensor is (steps, envs, ...)."""

    states: Tensor
    next_states: Tensor
    """This is the state that each step reached, before any reset."""
    actions: Tensor
    log_probs: Tensor
    """This is the policy's whole distribution, without epsilon."""
    behaviour: Tensor
    """This is the log-probability with which the action was taken, with epsilon."""
    rewards: Tensor
    terminated: Tensor
    ends: Tensor
    episodes: Tensor
    levels: Tensor


class RolloutCollector:
    """This holds the training environments, and the episodes under way in them."""

    def __init__(self, config: GridConfig, level: Level) -> None:
        self.config = config
        self.env: GridVectorEnv | ReplayableVectorEnv
        if config.env:
            self.env = ReplayableVectorEnv(config.env, config.num_envs, config.seed)
        else:
            self.env = GridVectorEnv(config.num_envs, **config.model_dump(include=set(WorldConfig.model_fields)))
        self.set_level(level)
        self.states = self.env.reset(seed=config.seed)[0].astype(np.float32)
        self.episodes = EpisodeTracker(config.num_envs, config.window)

    def set_level(self, level: Level) -> None:
        if isinstance(self.env, GridVectorEnv):
            self.env.level = level

    @torch.no_grad()
    def collect(self, policy: Policy, epsilon: float, level: int, generator: torch.Generator) -> Rollout:
        """Take `rollout_steps` in every environment. Episodes that begin on the way are tagged with `level`."""
        self.episodes.forget()
        steps = []
        for _ in range(self.config.rollout_steps):
            states = self.states
            numbers, levels = self.episodes.numbers.copy(), self.episodes.levels.copy()
            log_probs = policy.log_probs(torch.from_numpy(states))
            mixture = epsilon_mixture(log_probs, epsilon)
            actions = sample(mixture, generator)
            behaviour = chosen(mixture, actions)

            observed, rewards, terminated, truncated, info = self.env.step(actions.numpy())
            self.states = observed.astype(np.float32, copy=False)
            next_states = observed.astype(np.float32)
            ends = terminated | truncated
            ended = np.flatnonzero(ends)
            if len(ended):
                next_states[ended] = list(info["final_obs"][ended])
            self.episodes.record(rewards, terminated, ended, level)
            acted = actions.numpy(), log_probs.numpy(), behaviour.numpy()
            steps.append((states, next_states, *acted, rewards.astype(np.float32), terminated, ends, numbers, levels))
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


class Exploration:
    """This holds the four aids to exploration, each of which can be switched on by itself."""

    def __init__(self, config: GridConfig, policy: Policy, generator: torch.Generator) -> None:
        self.config = config
        self.policy = policy
        self.generator = generator
        # In GridWorld the rest of the state would make every new map, and every lap of a loop, look new.
        self.features = policy.features if config.env else PLACE_FEATURES
        episodic = config.count_scope == "episode"
        self.counts = CountBonus(self.features, config.num_envs, episodic, generator) if config.count_weight else None
        self.rnd = RND(self.features, generator) if config.rnd_weight else None
        self.noise = ParameterNoise(policy.actor.parameters(), config.noise_kl) if config.noise_kl else None
        self._modules = torch.nn.ModuleList(part for part in (self.counts, self.noise) if part)

    def epsilon(self, share_done: float) -> float:
        config = self.config
        if not config.epsilon_greedy:
            return 0.0
        return linear_schedule(config.epsilon_start, config.epsilon_end, share_done, config.exploration_share)

    def noisy_weights(self, states: Tensor) -> AbstractContextManager[None]:
        """Return the block in which to act and update. A trial draw of noise on `states` first adjusts its scale."""
        if not self.noise:
            return nullcontext()
        with torch.no_grad():
            clean = self.policy.log_probs(states)
            with self.noise.applied(self.generator):
                self.noise.adapt(categorical_kl(clean, self.policy.log_probs(states)).mean().item())
        return self.noise.applied(self.generator)

    def bonus(self, rollout: Rollout, share_done: float) -> Tensor:
        """Return what to add to each step's reward: (steps, envs).

        It has mean zero. A positive bonus would pay more for wandering than the goal, which ends the episode, does.
        """
        bonus = torch.zeros_like(rollout.rewards)
        fade = linear_schedule(1, 0, share_done, self.config.exploration_share)
        if not fade:
            return bonus
        places = rollout.next_states[..., : self.features]
        if self.counts:
            cells = places * (4 if self.config.env else 100)
            bonus += self.config.count_weight * self.counts(cells.round().long(), rollout.ends)
        if self.rnd:
            bonus += self.config.rnd_weight * _RND_SCALE * self.rnd.reward(places)
            self.rnd.fit(places)
        return fade * (bonus - bonus.mean())

    def state_dict(self) -> dict[str, Any]:
        return {"modules": self._modules.state_dict(), "rnd": self.rnd and self.rnd.training_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._modules.load_state_dict(state["modules"])
        if self.rnd:
            self.rnd.load_training_state(state["rnd"])
