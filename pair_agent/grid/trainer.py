"""Continual PPO. `Trainer.step` is the algorithm; files and progress bars are in `run.py`."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from pair_agent.errors import PairError
from pair_agent.grid.config import GridConfig
from pair_agent.grid.curriculum import Curriculum
from pair_agent.grid.maps import all_levels
from pair_agent.grid.policy import Optimiser, Policy
from pair_agent.grid.retention import Retention
from pair_agent.grid.rollout import Exploration, Rollout, RolloutCollector
from pair_agent.rl import ppo
from pair_agent.rl.modules import RunningNorm, standardise
from pair_agent.rl.ppo import gae, linear_schedule

_PARTS = ("policy", "optimiser", "curriculum", "collector", "exploration", "retention")


class Trainer:
    """This holds all the state of a run. Call `step` until `finished`; `policy` is the result."""

    def __init__(self, config: GridConfig) -> None:
        self.config = config
        self.steps = 0
        self.generator = torch.Generator().manual_seed(config.seed)
        self.levels = all_levels(config)[-1:] if config.env else all_levels(config)
        self.curriculum = Curriculum(config, len(self.levels))
        self.collector = RolloutCollector(config, self.levels[0])
        actions = int(self.collector.env.single_action_space.n)  # type: ignore[attr-defined]
        self.policy = Policy(config, self.collector.states.shape[1], actions, self.generator)
        self.optimiser = Optimiser([self.policy.actor, self.policy.critic], config.max_grad_norm)
        self.exploration = Exploration(config, self.policy, self.generator)
        self.retention = Retention(config, self.levels, self.policy, self.optimiser, self.generator)

    @property
    def finished(self) -> bool:
        return self.steps >= self.config.steps

    def step(self) -> dict[str, Any]:
        """Collect one rollout, learn from it, move through the curriculum, and return the metrics."""
        config = self.config
        level = self.curriculum.level
        share_done = self.steps / config.steps
        epsilon = self.exploration.epsilon(share_done)
        annealed = linear_schedule(1, 0, share_done, 1) if config.anneal_lr else 1
        self.optimiser.set_learning_rates([annealed * config.policy_lr, annealed * config.value_lr])

        with self.exploration.noisy_weights(torch.from_numpy(self.collector.states)):
            rollout = self.collector.collect(self.policy, epsilon, level, self.generator)
            values, next_values = self._values(rollout)
            rewards = rollout.rewards + self.exploration.bonus(rollout, share_done)
            advantages = gae(rewards, values, next_values, rollout.ends, config.gamma, config.gae_lambda)
            losses = self._update(rollout, advantages, advantages + values, epsilon)
        self.retention.store(rollout, values)
        if isinstance(self.policy.inputs, RunningNorm):
            self.policy.inputs.update(rollout.states)
        self.steps += rewards.numel()

        metrics = {"step": self.steps, "level": level, **self._outcomes(), **losses, "epsilon": epsilon}
        return metrics if config.env else metrics | self._check_and_switch(rollout)

    @torch.no_grad()
    def _values(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Return the values of each step's state and the next. A goal is worth 0; a cut-off episode would go on."""
        values = self.policy.values(rollout.states)
        next_values = values.roll(-1, 0)
        without_successor = rollout.ends.clone()
        without_successor[-1] = True
        next_values[without_successor] = self.policy.values(rollout.next_states[without_successor])
        return values, next_values * ~rollout.terminated

    def _update(self, rollout: Rollout, advantages: Tensor, returns: Tensor, epsilon: float) -> dict[str, float]:
        """Run several epochs of PPO. Steps are shuffled only here, after their advantages are known."""
        config, policy, retention = self.config, self.policy, self.retention
        columns = (rollout.states, rollout.actions, rollout.behaviour, standardise(advantages), returns)
        steps = [column.flatten(0, 1) for column in columns]
        count = returns.numel()
        minibatches = math.ceil(count / config.batch_size)
        orders = [torch.randperm(count, generator=self.generator) for _ in range(config.epochs)]
        batches = [rows for order in orders for rows in order.tensor_split(minibatches)]
        replayed = retention.draw(len(batches), count // minibatches, self.curriculum.level)

        logged = defaultdict(list)
        for index, rows in enumerate(batches):
            states, actions, behaviour, advantage, target = (column.index_select(0, rows) for column in steps)
            log_probs = policy.log_probs(states)
            log_taken = ppo.chosen(ppo.epsilon_mixture(log_probs, epsilon), actions)
            terms = {
                "policy_loss": ppo.clipped_loss(log_taken, behaviour, advantage, config.clip).mean(),
                "value_loss": ppo.value_loss(policy.values(states), target).mean(),
                "entropy": ppo.entropy(log_probs).mean(),
            }
            loss = terms["policy_loss"] + terms["value_loss"] - config.entropy_weight * terms["entropy"]
            loss = loss + config.barrier_weight * ppo.log_barrier(log_probs).mean()
            if replayed:
                terms["replay_loss"] = retention.replay_loss(replayed[index])
                loss = loss.lerp(terms["replay_loss"], config.replay_share)
            if retention.ewc:
                terms["ewc_penalty"] = retention.ewc.penalty()
                loss = loss + terms["ewc_penalty"]
            if not math.isfinite(loss.item()):
                raise PairError(f"Training diverged at step {self.steps:,}. Lower the learning rates or loss weights.")
            self.optimiser.step(loss)
            terms["kl"] = ppo.approximate_kl(log_taken.detach(), behaviour).mean()
            for name, term in terms.items():
                logged[name].append(term.item())
        return {name: sum(values) / len(values) for name, values in logged.items()}

    def _check_and_switch(self, rollout: Rollout) -> dict[str, Any]:
        """Run the regression suite if it is due, and enter the level that the curriculum asks for."""
        level, episodes = self.curriculum.level, self.collector.episodes
        wanted = self.curriculum.propose(episodes, self.steps / self.config.steps, self.generator)
        switching = wanted != level and not self.finished
        periodic = self.steps % self.config.regression_every < rollout.rewards.numel()
        if not (switching or periodic or self.finished):
            return {}
        report = self.retention.check(level, rollout if switching else None)
        if report["regression"] == "rolled back":
            self.curriculum.enter(level, episodes)
        elif switching:
            self.curriculum.enter(wanted, episodes)
            self.collector.set_level(self.levels[wanted])
        return report

    def _outcomes(self) -> dict[str, float]:
        settled = self.collector.episodes.settled()
        if not len(settled):
            return {}
        success, total, length = settled.mean(0).tolist()
        return ({} if self.config.env else {"success": success}) | {"return": total, "length": length}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in _PARTS}
        return parts | {"steps": self.steps, "generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collector.set_level(self.levels[state["curriculum"]["level"]])
        for name in _PARTS:
            getattr(self, name).load_state_dict(state[name])
        self.steps = state["steps"]
        self.generator.set_state(state["generator"])
