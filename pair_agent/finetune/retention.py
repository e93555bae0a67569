"""Keeping earlier domains while learning a new one: EWC, and the regression check."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pair_agent.envs.protocol import Environment
from pair_agent.finetune.config import PpoConfig
from pair_agent.finetune.policy import Policy
from pair_agent.finetune.rollout import play, success
from pair_agent.rl.ewc import EWC
from pair_agent.rl.ppo import chosen
from pair_agent.rl.regression import RegressionGuard, Verdict, relative_drop


class Retention:
    """It needs only the starting policy and the kept environments, and nothing else of an earlier run."""

    def __init__(
        self, policy: Policy, optimiser: torch.optim.Optimizer, envs: list[Environment], config: PpoConfig
    ) -> None:
        self.policy, self.envs, self.config = policy, envs, config
        self.ewc = EWC(policy.trainable.values(), config.ewc_strength) if self.envs and config.ewc_strength else None
        self._rolls_back = config.on_regression == "rollback"
        self.guard = RegressionGuard(
            [policy, optimiser],
            self.ewc if self._rolls_back else None,
            tolerance=config.regression_tolerance,
            roll_back=self._rolls_back and bool(self.envs),
        )
        self.first: dict[str, float] = {}
        """The starting policy's success in each kept environment."""

    def check(self) -> tuple[dict[str, float], Verdict]:
        """Measure the kept environments, and act on a drop. The first call sets what is to be kept."""
        seeds = range(self.config.check_episodes)
        scores = {env.name: success(play(self.policy, env, seeds, "validation", self.config)) for env in self.envs}
        if not self.first:
            self.first = scores
            for env in self.envs:
                self.guard.remember(env.name, scores[env.name])
            if self.ewc:
                self.ewc.consolidate(self._log_likelihoods())
        return scores, self.guard.check(scores)

    def allows(self, scores: dict[str, float]) -> bool:
        """Whether a policy may be the run's result. The guard gives up after three rollbacks, but this never does."""
        drops = [relative_drop(self.first[name], score) for name, score in scores.items()]
        return not self._rolls_back or max(drops, default=0) <= self.config.regression_tolerance

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "guard": self.guard.state_dict(), "ewc": self.ewc and self.ewc.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first = state["first"]
        self.guard.load_state_dict(state["guard"])
        if self.ewc:
            self.ewc.load_state_dict(state["ewc"])

    def _log_likelihoods(self) -> Iterator[Tensor]:
        """Of each of the policy's own episodes. Scaled by its length, the Fisher is a token's, as the loss is."""
        for env in self.envs:
            for rollout in play(self.policy, env, range(self.config.fisher_episodes), "train", self.config):
                ids = torch.tensor(rollout.ids, device=self.policy.device)
                places = torch.cat([torch.arange(turn.span.start, turn.span.stop) for turn in rollout.turns])
                with self.policy.autocast():
                    logits = self.policy.model(input_ids=ids[None], use_cache=False).logits[0, places - 1]
                log_probs = (logits.float() / self.config.temperature).log_softmax(-1)
                yield chosen(log_probs, ids[places]).sum() / len(places) ** 0.5
