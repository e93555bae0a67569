"""The levels that a run's settings describe, and their random maps, whose goal can always be reached."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pair_agent.errors import PairError
from pair_agent.grid.config import Controls, GridConfig, WorldConfig

UNREACHABLE = -1
_CELLS_AT_ONCE = 2**17  # keeps the search in the processor's cache
_MAX_FAILURES = 100


@dataclass(frozen=True)
class Level:
    """A level is a distribution of maps. Distances are in steps along the shortest path."""

    size: int
    density: float
    controls: Controls = Controls.NORMAL
    min_distance: int = 1
    max_distance: int | None = None

    def __str__(self) -> str:
        parts = [f"{self.size}x{self.size}", f"density {self.density:g}"]
        if self.max_distance:
            parts.append(f"distance {self.min_distance} to {self.max_distance}")
        elif self.min_distance > 1:
            parts.append(f"distance {self.min_distance} or more")
        if self.controls != Controls.NORMAL:
            parts.append(f"{self.controls} controls")
        return ", ".join(parts)


def full_task(config: WorldConfig, controls: Controls | None = None) -> Level:
    """Return the hardest level of one wiring, by default the last."""
    return Level(config.size, config.density, controls or config.controls[-1], config.min_distance)


def all_levels(config: GridConfig) -> list[Level]:
    """Return every level in order: for each wiring, from the easiest maps to the full task."""
    first_density = min(config.start_density, config.density)
    first_size = config.start_size or config.size
    stages = max(
        math.ceil(round((config.density - first_density) / config.density_step, 6)),
        math.ceil((config.size - first_size) / 4),
        4 if config.start_distance else 0,
    )
    levels = []
    for controls in config.controls:
        for stage in range(stages if config.curriculum else 0):
            share = stage / stages
            size = round(first_size + share * (config.size - first_size))
            density = round(min(first_density + stage * config.density_step, config.density), 6)
            nearest, farthest = max(config.min_distance * size // config.size, 1), None
            if config.start_distance:
                farthest = round(config.start_distance + share * max(2 * config.size - config.start_distance, 0))
                nearest = min(nearest, (farthest + 1) // 2)
            levels.append(Level(size, density, controls, nearest, farthest))
        levels.append(full_task(config, controls))
    return levels


class Maps(NamedTuple):
    """This is a batch of maps, each in a frame of walls. Cells are numbered row by row over the whole frame."""

    walls: np.ndarray
    """This is (maps, frame, frame), and true on obstacles and outside the map."""
    start: np.ndarray
    goal: np.ndarray
    shortest: np.ndarray
    """This counts the steps of the shortest path."""
    size: np.ndarray
    controls: np.ndarray
    """This is the place of each map's wiring in `Controls`."""

    def take(self, which: np.ndarray | slice) -> Self:
        return type(self)(*(field[which] for field in self))


def join(batches: Sequence[Maps]) -> Maps:
    return Maps(*map(np.concatenate, zip(*batches, strict=True)))


def distances(walls: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Return the steps to the goal from each cell, or UNREACHABLE: (maps, cells).

    One breadth-first search serves all maps. They are laid end to end, where a step is a shift by 1 or by a row.
    Their frames keep them apart.
    """
    count, frame, _ = walls.shape
    frontier = np.zeros(walls.size, bool)
    frontier[np.arange(count) * frame * frame + goal] = True
    unseen = ~walls.ravel() & ~frontier
    distance = np.zeros(walls.size, np.int16)
    inner = slice(frame, -frame)
    while frontier.any():
        distance += unseen
        reached = frontier[: -2 * frame] | frontier[2 * frame :]
        reached |= frontier[frame - 1 : -frame - 1]
        reached |= frontier[frame + 1 : -frame + 1]
        np.logical_and(reached, unseen[inner], out=frontier[inner])
        unseen ^= frontier
    distance[unseen | walls.ravel()] = UNREACHABLE
    return distance.reshape(count, -1)


def generate(level: Level, count: int, rng: np.random.Generator, largest: int | None = None) -> Maps:
    """Draw `count` maps of a level, in frames that fit maps of size `largest`."""
    frame = (largest or level.size) + 2
    batches, found, failures = [], 0, 0
    while found < count:
        attempts = _CELLS_AT_ONCE // frame**2
        if not failures:
            attempts = min(attempts, 3 * (count - found) // 2 + 32)
        batches.append(_attempt(level, attempts, frame, rng))
        found += len(batches[-1].start)
        failures = 0 if len(batches[-1].start) else failures + 1
        if failures > (_MAX_FAILURES if not found else _MAX_FAILURES**2):
            raise PairError(f"Cannot find maps for the level {level}. Lower --min-distance or --density.")
    return join(batches).take(slice(count))


def move_obstacles(maps: Maps, count: int, rng: np.random.Generator) -> Maps:
    """Move `count` obstacles of each map, one by one, to free cells. A move that cuts off the goal is drawn again."""
    total, frame, _ = maps.walls.shape
    walls = maps.walls.reshape(total, -1).copy()
    row, column = np.divmod(np.arange(frame * frame), frame)
    untouched = (np.minimum(row, column) > 0) & (np.maximum(row, column) <= maps.size[:, None])
    untouched[np.arange(total), maps.start] = untouched[np.arange(total), maps.goal] = False
    left, shortest = np.full(total, count), maps.shortest.copy()
    for _ in range(count * _MAX_FAILURES):
        todo = np.flatnonzero((left > 0) & (walls & untouched).any(1) & (~walls & untouched).any(1))
        if not len(todo):
            break
        trial, each = walls[todo], np.arange(len(todo))
        source = _pick(trial & untouched[todo], rng)
        target = _pick(~trial & untouched[todo], rng)
        trial[each, source], trial[each, target] = False, True
        distance = distances(trial.reshape(-1, frame, frame), maps.goal[todo])[each, maps.start[todo]]
        connected = distance != UNREACHABLE
        done = todo[connected]
        walls[done], shortest[done] = trial[connected], distance[connected]
        untouched[done, source[connected]] = untouched[done, target[connected]] = False
        left[done] -= 1
    return maps._replace(walls=walls.reshape(maps.walls.shape), shortest=shortest)


def _attempt(level: Level, count: int, frame: int, rng: np.random.Generator) -> Maps:
    size = level.size
    obstacles = round(level.density * size * size)
    shuffled = rng.random((count, size * size), np.float32).argpartition(obstacles)
    inside = np.arange(frame * frame).reshape(frame, frame)[1 : size + 1, 1 : size + 1].ravel()
    walls = np.ones((count, frame, frame), bool)
    walls.reshape(count, -1)[np.arange(count)[:, None], inside[shuffled[:, obstacles:]]] = False
    goal = inside[shuffled[:, obstacles]]
    distance = distances(walls, goal)
    starts = (distance >= level.min_distance) & (distance <= (level.max_distance or size * size))
    # Keeping a map in proportion to its possible starts is like drawing a start and a goal until they are connected.
    # Keeping all would favour goals in small pockets, which are easy.
    choices = starts.sum(1)
    keep = rng.random(count) * choices.max() < choices
    start = _pick(starts[keep], rng)
    sizes = np.full_like(start, size)
    controls = np.full_like(start, list(Controls).index(level.controls))
    return Maps(walls[keep], start, goal[keep], distance[np.flatnonzero(keep), start], sizes, controls)


def _pick(allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the index of one true entry of each row, at random."""
    return ((1 - rng.random(allowed.shape, np.float32)) * allowed).argmax(1)
