"""Any Gymnasium environment with discrete actions, made to look like ours: flat states, and a state to save."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from pair_agent.errors import PairError


def make(name: str, render_mode: str | None = None) -> gym.Env:
    """The environment `name`, with vectors for states, and actions that count from 0."""
    try:
        env = gym.make(name, **({"render_mode": render_mode} if render_mode else {}))  # type: ignore[arg-type]
    except (gym.error.Error, ImportError, ValueError, TypeError) as error:
        raise PairError(f"Cannot make the environment {name!r}: {error}") from None
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Discrete):
        raise PairError(f"{name} has the actions {actions}, but only Discrete ones are supported.")
    if not env.observation_space.is_np_flattenable:
        raise PairError(f"The states of {name}, {env.observation_space}, cannot be made into vectors.")
    env = gym.wrappers.TransformAction(env, lambda action: int(action + actions.start), gym.spaces.Discrete(actions.n))
    return gym.wrappers.FlattenObservation(env)


class _Recorded(gym.Wrapper):
    """Seeds every episode and notes its actions, so that it can be played again up to the present step."""

    def __init__(self, env: gym.Env, seed: tuple[int, int]) -> None:
        super().__init__(env)
        self.stream = seed
        self.episode = -1
        self.actions: list[int] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.episode, self.actions = self.episode + 1, []
        return self.env.reset(seed=int(np.random.SeedSequence([*self.stream, self.episode]).generate_state(1)[0]))

    def step(self, action: Any) -> Any:
        self.actions.append(int(action))
        return self.env.step(action)


class ForeignVectorEnv(SyncVectorEnv):
    """Copies of a Gymnasium environment. It is restored by replaying each episode under way, so nothing is pickled."""

    def __init__(self, name: str, num_envs: int, seed: int) -> None:
        self._recorded = [_Recorded(make(name), (seed, slot)) for slot in range(num_envs)]
        makers: Any = [lambda env=env: env for env in self._recorded]
        super().__init__(makers, autoreset_mode=AutoresetMode.SAME_STEP)

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": [[env.episode, np.array(env.actions, np.int64)] for env in self._recorded]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for env, (episode, actions) in zip(self._recorded, state["episodes"], strict=True):
            env.episode = episode - 1
            env.reset()
            for action in actions:
                env.step(action)
