"""Environments behind Gymnasium's APIs: GridWorld, and any other with discrete actions, given a state to save.

Importing this module registers `PairGrid-v0`.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from pair_agent.errors import PairError
from pair_agent.grid.config import WorldConfig
from pair_agent.grid.maps import Maps, full_task, generate, join
from pair_agent.grid.world import ACTIONS, World, draw, state_bounds

_METADATA = {"render_modes": ["rgb_array"], "render_fps": 6}


class _GridEnvBase:
    """Both APIs share the settings, the level, and a stock of maps, which are cheaper by the batch."""

    np_random: np.random.Generator

    def _configure(self, count: int, render_mode: str | None, settings: dict[str, Any]) -> gym.spaces.Box:
        if render_mode not in (None, *_METADATA["render_modes"]):  # type: ignore[misc]
            raise PairError(f"The render mode {render_mode!r} is not supported; use 'rgb_array'.")
        self.config = WorldConfig(**settings)
        self.render_mode = render_mode
        self.level = full_task(self.config)
        """The level of episodes that have yet to begin. Those under way keep their maps."""
        self._count = count
        self._stock: Maps | None = None
        self._stocked_for = self.level
        self._world: World | None = None
        return gym.spaces.Box(*state_bounds(self.config))

    @property
    def world(self) -> World:
        if self._world is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        return self._world

    def _begin(self, reseeded: bool) -> np.ndarray:
        if reseeded:
            self._stock = None
        self._world = World(self.config, self._new_maps(self._count))
        return self._world.observe()

    def _new_maps(self, count: int) -> Maps:
        stock = self._stock if self._stocked_for == self.level else None
        if stock is None or len(stock.start) < count:
            fresh = generate(self.level, max(self._count, 256), self.np_random, self.config.size)
            stock = fresh if stock is None else join([stock, fresh])
        self._stock, self._stocked_for = stock.take(slice(count, None)), self.level
        return stock.take(slice(count))

    def _move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shaped = actions.shape == (self._count,) and actions.dtype.kind in "iu"
        if not shaped or actions.min() < 0 or actions.max() >= ACTIONS:
            raise PairError(f"Expected {self._count} action(s) from 0 to {ACTIONS - 1}, not {actions}.")
        return self.world.move(actions.astype(np.int64, copy=False))


class GridEnv(_GridEnvBase, gym.Env[np.ndarray, np.int64]):
    """This is one GridWorld. Keywords are the fields of `WorldConfig`, such as `size` and `density`."""

    metadata = _METADATA

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.observation_space = self._configure(1, render_mode, settings)
        self.action_space = gym.spaces.Discrete(ACTIONS)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._begin(seed is not None)[0], {}

    def step(self, action: np.int64 | int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        (reward,), (reached,), (cut_off,) = self._move(np.reshape(action, -1))
        return self.world.observe()[0], float(reward), bool(reached), bool(cut_off), {"is_success": bool(reached)}

    def render(self) -> Any:
        return draw(self.world, 0) if self.render_mode else None


class GridVectorEnv(_GridEnvBase, VectorEnv):
    """This steps many GridWorlds. An episode that ends is reset in the same step; its last state is in `final_obs`."""

    metadata = _METADATA | {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int = 1, render_mode: str | None = None, **settings: Any) -> None:
        self.num_envs = num_envs
        self.single_observation_space = self._configure(num_envs, render_mode, settings)
        self.single_action_space = gym.spaces.Discrete(ACTIONS)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._begin(seed is not None), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        rewards, reached, cut_off = self._move(np.asarray(actions))
        states, ended = self.world.observe(), reached | cut_off
        info: dict[str, Any] = {}
        slots = np.flatnonzero(ended)
        if len(slots):
            final_info = {"is_success": reached, "_is_success": ended}
            info = {"final_obs": states.copy(), "_final_obs": ended, "final_info": final_info, "_final_info": ended}
            self.world.restart(slots, self._new_maps(len(slots)))
            states[slots] = self.world.observe(slots)
        return states, rewards, reached, cut_off, info

    def render(self) -> Any:
        return tuple(draw(self.world, slot) for slot in range(self.num_envs)) if self.render_mode else None

    def state_dict(self) -> dict[str, Any]:
        """Return all but the level, which is the caller's to set before `load_state_dict`."""
        stock = list(self._stock) if self._stock and self._stocked_for == self.level else None
        return {"world": self.world.state_dict(), "stock": stock, "rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.world.load_state_dict(state["world"])
        self._stock = Maps(*state["stock"]) if state["stock"] else None
        self._stocked_for = self.level
        self.np_random.bit_generator.state = state["rng"]


def make_flat_env(name: str, render_mode: str | None = None) -> gym.Env:
    """Make the environment `name`, with vectors for states, and actions that count from 0."""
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


class _RecordActions(gym.Wrapper):
    """This seeds every episode and notes its actions, so that it can be played again up to the present step."""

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


class ReplayableVectorEnv(SyncVectorEnv):
    """This steps copies of any environment. Replaying each episode under way restores it, so nothing is pickled."""

    def __init__(self, name: str, num_envs: int, seed: int) -> None:
        self._recorded = [_RecordActions(make_flat_env(name), (seed, slot)) for slot in range(num_envs)]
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


gym.register("PairGrid-v0", f"{__name__}:GridEnv", vector_entry_point=f"{__name__}:GridVectorEnv")
