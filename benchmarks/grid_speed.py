"""Time to 0.95 success at density 0.35, against Stable-Baselines3's PPO.

    pip install -e ".[bench]" && python benchmarks/grid_speed.py

Every learner gets one thread. The clock covers building it and training it, but neither imports nor the tests: after
each update it stops while the greedy policy plays 1,000 unseen maps, whose seed no tuning has used.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv

from pair_agent.grid.config import GridConfig
from pair_agent.grid.env import GridEnv, GridVectorEnv
from pair_agent.grid.evaluate import Act, evaluate
from pair_agent.grid.maps import full_task
from pair_agent.grid.trainer import Trainer

TARGET, EPISODES, TEST_SEED = 0.95, 1000, 7
Updates = Iterator[tuple[Act, int]]
"""After each update, the greedy policy and the steps taken so far."""


class VectorAdapter(VecEnv):
    """Our vector environment behind SB3's interface, at as little cost as that allows."""

    def __init__(self, num_envs: int) -> None:
        self.env = GridVectorEnv(num_envs)
        super().__init__(num_envs, self.env.single_observation_space, self.env.single_action_space)

    def reset(self) -> np.ndarray:
        return self.env.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        states, rewards, terminated, truncated, info = self.env.step(self.actions)
        infos: list[dict[str, Any]] = [{}] * self.num_envs
        for slot in np.flatnonzero(truncated):
            infos[slot] = {"terminal_observation": info["final_obs"][slot], "TimeLimit.truncated": True}
        return states, rewards, terminated | truncated, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.env, attr_name)] * self.num_envs

    def close(self) -> None:
        self.env.close()

    def _unsupported(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    set_attr = env_method = env_is_wrapped = _unsupported


def ours(seed: int, **settings: Any) -> Updates:
    trainer = Trainer(GridConfig(seed=seed, **settings))
    while not trainer.finished:
        trainer.step()
        yield trainer.policy.act, trainer.steps


def sb3_default(seed: int) -> Updates:
    return _sb3_updates(PPO("MlpPolicy", GridEnv(), seed=seed, device="cpu"))


def sb3_matched(seed: int) -> Updates:
    """SB3 has no curriculum and no barrier term. It has one learning rate, so it gets our policy's."""
    config = GridConfig()
    model = PPO(
        "MlpPolicy",
        VectorAdapter(config.num_envs),
        learning_rate=config.policy_lr,
        n_steps=config.rollout_steps,
        batch_size=config.batch_size,
        n_epochs=config.epochs,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        clip_range=config.clip,
        ent_coef=config.entropy_weight,
        max_grad_norm=config.max_grad_norm,
        policy_kwargs={"net_arch": [config.width] * config.depth, "activation_fn": torch.nn.ReLU},
        seed=seed,
        device="cpu",
    )
    return _sb3_updates(model)


def _sb3_updates(model: PPO) -> Updates:
    """The loop of `model.learn`, opened up so that the clock can stop between updates."""
    _, callback = model._setup_learn(10**9)
    while True:
        model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)  # type: ignore[arg-type]
        model.train()
        yield lambda states: model.predict(states, deterministic=True)[0], model.num_timesteps


def race(learner: Callable[[int], Updates], seed: int, cap_seconds: float) -> tuple[float, float, int, float]:
    """CPU seconds, wall seconds, steps and success, on reaching the target or the cap."""
    config = GridConfig()
    spent, start = np.zeros(2), _clocks()
    for act, steps in learner(seed):  # noqa: B007
        spent += _clocks() - start
        success = evaluate(act, config, full_task(config), EPISODES, TEST_SEED)["success"]
        if success >= TARGET or spent[0] > cap_seconds:
            break
        start = _clocks()
    return spent[0], spent[1], steps, success


def _clocks() -> np.ndarray:
    return np.array([time.process_time(), time.perf_counter()])


LEARNERS: dict[str, Callable[[int], Updates]] = {
    "ours": ours,
    "ours-no-curriculum": partial(ours, curriculum=False),
    "sb3-matched": sb3_matched,
    "sb3-default": sb3_default,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument("--cap", type=float, default=60, help="CPU seconds after which a run is stopped")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    means = {}
    for name in arguments.learners:
        next(LEARNERS[name](0))  # pays for lazy imports
        runs = [race(LEARNERS[name], seed, arguments.cap) for seed in arguments.seeds]
        for seed, (cpu, wall, steps, success) in zip(arguments.seeds, runs, strict=True):
            print(f"{name} seed {seed}: {cpu:.2f} CPU s, {wall:.2f} wall s, {steps:,} steps, success {success:.3f}")
        cpu, wall = (statistics.mean(run[clock] for run in runs) for clock in (0, 1))
        means[name] = cpu, wall, "at least " if any(run[3] < TARGET for run in runs) else ""
    for name, (cpu, wall, bound) in means.items():
        print(f"{name}: mean {bound}{cpu:.2f} CPU s, {wall:.2f} wall s")
        for rival, (our_cpu, our_wall, our_bound) in means.items():
            if name.startswith("sb3") and rival.startswith("ours") and not our_bound:
                print(f"  {bound}{cpu / our_cpu:.1f}x the CPU time and {wall / our_wall:.1f}x the wall time of {rival}")


if __name__ == "__main__":
    main()
