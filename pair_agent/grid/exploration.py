"""The four aids to exploration, each of which can be switched on by itself."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from pair_agent.grid.config import GridConfig
from pair_agent.grid.policy import Policy
from pair_agent.grid.rollout import Rollout
from pair_agent.grid.world import PLACE_FEATURES
from pair_agent.rl.counts import CountBonus
from pair_agent.rl.noise import ParameterNoise
from pair_agent.rl.ppo import categorical_kl
from pair_agent.rl.rnd import RND
from pair_agent.rl.schedules import linear

_RND_SCALE = 0.1  # gives the sum of a hundred standardised errors a deviation near 1, the reward at a goal


class Exploration:
    def __init__(self, config: GridConfig, policy: Policy, generator: torch.Generator) -> None:
        self.config, self.policy, self.generator = config, policy, generator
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
        return linear(config.epsilon_start, config.epsilon_end, share_done, config.exploration_share)

    def noisy_weights(self, states: Tensor) -> AbstractContextManager[None]:
        """The block in which to act and update. A trial draw of noise on `states` first adjusts its scale."""
        if not self.noise:
            return nullcontext()
        with torch.no_grad():
            clean = self.policy.log_probs(states)
            with self.noise.applied(self.generator):
                self.noise.adapt(categorical_kl(clean, self.policy.log_probs(states)).mean().item())
        return self.noise.applied(self.generator)

    def bonus(self, rollout: Rollout, share_done: float) -> Tensor:
        """What to add to each step's reward: (steps, envs).

        It has mean zero. A positive bonus would pay more for wandering than the goal, which ends the episode, does.
        """
        bonus = torch.zeros_like(rollout.rewards)
        fade = linear(1, 0, share_done, self.config.exploration_share)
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
