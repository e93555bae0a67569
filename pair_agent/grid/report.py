"""What `pair grid eval` and `pair grid show` make of a saved run."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from pair_agent.config import flag
from pair_agent.errors import PairError
from pair_agent.files import atomic, check_replaceable
from pair_agent.grid.config import EvalConfig, GridConfig, MapConfig
from pair_agent.grid.env import make_flat_env
from pair_agent.grid.evaluate import EVALUATION_STREAM, Act, evaluate, evaluate_gym_env, play_gym_episode, random_stream
from pair_agent.grid.maps import Level, full_task, generate
from pair_agent.grid.run import load_policy, one_thread
from pair_agent.grid.world import World, draw

_MOST_FRAMES = 500
GIF = "episode.gif"
_GIF_COMMENT = b"pair grid show"


def evaluate_run(folder: Path, asked: EvalConfig) -> dict[str, Any]:
    """Measure a run's greedy policy. With several wirings the figures are the last one's, and `tasks` has them all."""
    policy, config = load_policy(folder)
    level = _level(config, asked)
    about: dict[str, Any] = {"episodes": asked.episodes, "seed": asked.seed}
    with one_thread():
        if config.env:
            return evaluate_gym_env(policy.act, config.env, asked.episodes, asked.seed) | {"env": config.env} | about
        tasks = {
            str(controls): evaluate(
                policy.act, config, replace(level, controls=controls), asked.episodes, asked.seed, asked.moved
            )
            for controls in ([asked.controls] if asked.controls else config.controls)
        }
    about |= {"size": level.size, "density": level.density, "min_distance": level.min_distance, "moved": asked.moved}
    return tasks[level.controls] | about | {"tasks": tasks}


def show_run(folder: Path, asked: MapConfig, path: Path, overwrite: bool = False) -> str:
    """Write a GIF of one episode on an unseen map, and say how it went."""
    if path.suffix.lower() != ".gif" or path.is_dir():
        raise PairError(f"{path} must name a .gif file.")
    if path != folder / GIF:
        check_replaceable(path, "a GridWorld episode", _is_episode, overwrite)
    policy, config = load_policy(folder)
    level, rng = _level(config, asked), random_stream(asked.seed, EVALUATION_STREAM)
    if config.env:
        pictures, milliseconds = list(_gym_frames(policy.act, config.env, rng)), 30
        outcome = f"{len(pictures)} steps of {config.env}"
    else:
        world = World(config, generate(level, 1, rng))
        pictures, milliseconds, reached, cut_off = [draw(world, 0)], 160, False, False
        while not (reached or cut_off):
            _, (reached,), (cut_off,) = world.move(policy.act(world.observe()))
            if len(pictures) < _MOST_FRAMES:
                pictures.append(draw(world, 0))
        verb = "Reached" if reached else "Missed"
        outcome = f"{verb} the goal in {world.steps[0]} steps; the shortest path has {world.maps.shortest[0]}"
    first, *rest = map(Image.fromarray, pictures)
    with atomic(path) as draft:
        first.save(
            draft,
            "GIF",
            save_all=True,
            append_images=rest,
            duration=[milliseconds] * len(rest) + [1000],
            loop=0,
            comment=_GIF_COMMENT,
        )
    return outcome


def _is_episode(path: Path) -> bool:
    with Image.open(path) as gif:
        return gif.info.get("comment") == _GIF_COMMENT


def _level(config: GridConfig, asked: MapConfig) -> Level:
    """Return the run's full task, but for what was asked."""
    changes = asked.model_dump(include={"size", "density", "min_distance", "controls"}, exclude_none=True)
    if config.env and changes:
        raise PairError(f"This run is of {config.env}, so {flag(next(iter(changes)))} does not apply.")
    if asked.controls and asked.controls not in config.controls:
        raise PairError(f"This policy knows the controls {', '.join(config.controls)}, not {asked.controls}.")
    return replace(full_task(config), **changes)


def _gym_frames(act: Act, name: str, rng: np.random.Generator) -> Iterator[Any]:
    with closing(make_flat_env(name, "rgb_array")) as env:
        if "rgb_array" not in env.metadata.get("render_modes", []):
            raise PairError(f"{name} cannot be drawn: it has no render mode rgb_array.")
        try:
            for _ in islice(play_gym_episode(act, env, rng), _MOST_FRAMES):
                yield env.render()
        except gym.error.DependencyNotInstalled as error:
            raise PairError(f"Cannot draw {name}: {error}") from None
