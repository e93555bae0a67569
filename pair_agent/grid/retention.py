"""Keeping earlier levels: replay, EWC and the regression suite."""

from typing import Any

import torch
from torch import Tensor

from pair_agent.grid.config import GridConfig
from pair_agent.grid.evaluate import SUITE_STREAM, play, random_stream
from pair_agent.grid.maps import Level, generate, join
from pair_agent.grid.policy import Optimiser, Policy
from pair_agent.grid.rollout import Rollout
from pair_agent.rl.ewc import EWC, categorical_terms
from pair_agent.rl.regression import RegressionGuard
from pair_agent.rl.replay import Draw, ReplayBuffer, Replayed, clear_loss

_LEAST_GUARDED_SUCCESS = 0.5  # below this success, 15% is within the noise of 50 episodes


class Retention:
    def __init__(
        self,
        config: GridConfig,
        levels: list[Level],
        policy: Policy,
        optimiser: Optimiser,
        generator: torch.Generator,
    ) -> None:
        self.config = config
        self.policy = policy
        self.generator = generator
        self.buffer = ReplayBuffer(config.replay_capacity, len(levels)) if config.replay else None
        self.ewc = EWC(policy.actor.parameters(), config.ewc_strength) if config.ewc else None
        self.guard = RegressionGuard(
            [policy, optimiser],
            self.ewc,
            tolerance=config.regression_tolerance,
            retries=0 if config.on_regression == "report" else config.regression_retries,
            roll_back=config.on_regression == "rollback",
            floor=_LEAST_GUARDED_SUCCESS,
        )
        rng = random_stream(config.seed, SUITE_STREAM)
        self.suite = [generate(level, config.regression_episodes, rng, config.size) for level in levels]

    def store(self, rollout: Rollout, values: Tensor) -> None:
        """Keep a rollout for replay, with its rewards as the environment gave them."""
        if self.buffer is not None:
            columns = rollout._asdict() | {"values": values}
            steps = {name: columns[name].flatten(0, 1) for name in ("states", "next_states", *Replayed._fields)}
            self.buffer.add(steps, rollout.levels.flatten(), rollout.episodes.flatten())

    def draw(self, batches: int, new_steps: int, level: int) -> list[Draw]:
        """Draw steps of other levels, if there are any, to go with each of so many batches of `new_steps`."""
        if self.buffer is None:
            return []
        share = self.config.replay_share
        return self.buffer.sample(batches, round(new_steps * share / (1 - share)), level, self.generator)

    def replay_loss(self, draw: Draw) -> Tensor:
        config, steps = self.config, draw.steps
        with torch.no_grad():
            next_values = self.policy.values(steps["next_states"])
        losses, errors = clear_loss(
            self.policy.log_probs(steps["states"]),
            self.policy.values(steps["states"]),
            next_values,
            Replayed(*(steps[name] for name in Replayed._fields)),
            gamma=config.gamma,
            policy_cloning=config.policy_cloning,
            value_cloning=config.value_cloning,
        )
        if self.buffer is not None and config.replay_priorities:
            self.buffer.prioritise(draw.rows, errors)
        return (draw.weights * losses).mean()

    def check(self, level: int, leaving: Rollout | None) -> dict[str, Any]:
        """Test the present level and all that were left before, and let the guard act on the result.

        `leaving` is the level's last rollout, if a switch is due. Unless the guard rolls back, which calls the switch
        off, the level is then consolidated and guarded.
        """
        tested = sorted({level, *map(int, self.guard.best)})
        reached, _ = play(self.policy.act, self.config, join([self.suite[each] for each in tested]))
        scores = dict(zip(map(str, tested), reached.reshape(len(tested), -1).mean(1).tolist(), strict=True))
        earlier = {each: score for each, score in scores.items() if each != str(level)}
        dropped = [int(each) for each in self.guard.dropped(earlier)]
        verdict = self.guard.check(earlier)
        if leaving and verdict != "rolled back":
            self.guard.remember(str(level), scores[str(level)])
            self._consolidate(leaving.states.flatten(0, 1))
        return {"suite": scores, "regression": verdict, "dropped": dropped}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        return {name: part for name in ("buffer", "ewc", "guard") if (part := getattr(self, name)) is not None}

    def _consolidate(self, states: Tensor) -> None:
        if self.ewc:
            states = states[torch.randperm(len(states), generator=self.generator)[: self.config.fisher_samples]]
            self.ewc.consolidate(categorical_terms(self.policy.log_probs(state)) for state in states)
