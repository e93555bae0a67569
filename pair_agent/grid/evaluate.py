"""Measuring a policy on maps that training never drew."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from pair_agent.grid.config import WorldConfig
from pair_agent.grid.env import make_flat_env
from pair_agent.grid.maps import Level, Maps, generate, move_obstacles
from pair_agent.grid.world import World
from pair_agent.rl.regression import relative_drop

Act = Callable[[np.ndarray], np.ndarray]
"""A policy maps (episodes, features) -> (episodes,)."""

SUITE_STREAM, EVALUATION_STREAM = 1, 2
BRITTLE_DROP = 0.2
_CELLS_AT_ONCE = 2**21


def random_stream(seed: int, purpose: int) -> np.random.Generator:
    """Return random numbers apart from training's and from those of other purposes, even for equal seeds."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose,)))


def play(act: Act, config: WorldConfig, maps: Maps) -> tuple[np.ndarray, np.ndarray]:
    """Play each map once, and return whether the goal was reached, and the steps taken, collisions included."""
    world = World(config, maps)
    count = len(maps.start)
    reached, steps = np.zeros(count, bool), np.full(count, config.max_steps)
    live, actions = np.arange(count), np.zeros(count, np.int64)
    for step in range(1, config.max_steps + 1):
        actions[live] = act(world.observe(live))
        arrived = world.move(actions)[1][live]
        reached[live[arrived]], steps[live[arrived]] = True, step
        live = live[~arrived]
        if not len(live):
            break
    return reached, steps


def spl(reached: np.ndarray, steps: np.ndarray, shortest: np.ndarray) -> np.ndarray:
    """Return each episode's success, weighted by the shortest path over the path taken (Anderson et al. 2018)."""
    return reached * shortest / np.maximum(steps, shortest)


def evaluate(act: Act, config: WorldConfig, level: Level, episodes: int, seed: int, moved: int = 0) -> dict[str, Any]:
    """Measure success, SPL and length on new maps, and success on the same maps with `moved` obstacles moved."""
    rng, moves = random_stream(seed, EVALUATION_STREAM).spawn(2)
    at_once = _CELLS_AT_ONCE // level.size**2
    results, moved_results = [], []
    for done in range(0, episodes, at_once):
        maps = generate(level, min(at_once, episodes - done), rng)
        reached, steps = play(act, config, maps)
        results.append([reached, spl(reached, steps, maps.shortest), steps])
        if moved:
            moved_results.append(play(act, config, move_obstacles(maps, moved, moves))[0])
    report: dict[str, Any] = dict(zip(("success", "spl", "length"), np.hstack(results).mean(1).tolist(), strict=True))
    if moved:
        moved_success = float(np.hstack(moved_results).mean())
        drop = relative_drop(report["success"], moved_success)
        report |= {"moved_success": moved_success, "moved_drop": drop, "brittle": drop > BRITTLE_DROP}
    return report


def evaluate_gym_env(act: Act, name: str, episodes: int, seed: int) -> dict[str, Any]:
    """Measure the mean return and length in a Gymnasium environment."""
    rng = random_stream(seed, EVALUATION_STREAM)
    with closing(make_flat_env(name)) as env:
        rewards = [list(play_gym_episode(act, env, rng)) for _ in range(episodes)]
    return {"return": sum(map(sum, rewards)) / episodes, "length": sum(map(len, rewards)) / episodes}


def play_gym_episode(act: Act, env: gym.Env, rng: np.random.Generator, most_steps: int = 10_000) -> Iterator[float]:
    """Play an episode, and yield each reward. The cap is for environments that have no time limit of their own."""
    state, _ = env.reset(seed=int(rng.integers(2**32, 2**63)))  # training's seeds have 32 bits
    for _ in range(most_steps):
        state, reward, terminated, truncated, _ = env.step(act(state[None])[0])
        yield float(reward)
        if terminated or truncated:
            return
