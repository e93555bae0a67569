"""The ladder of levels that a run's settings describe."""

import math
from dataclasses import dataclass

from pair_agent.grid.config import Controls, GridConfig, WorldConfig


@dataclass(frozen=True)
class Level:
    """A distribution of maps. Distances are in steps along the shortest path."""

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
    """The hardest level of one wiring, by default the last."""
    return Level(config.size, config.density, controls or config.controls[-1], config.min_distance)


def ladder(config: GridConfig) -> list[Level]:
    """Every level in order: for each wiring, from the easiest maps to the full task."""
    first_density = min(config.start_density, config.density)
    first_size = config.start_size or config.size
    rungs = max(
        math.ceil(round((config.density - first_density) / config.density_step, 6)),
        math.ceil((config.size - first_size) / 4),
        4 if config.start_distance else 0,
    )
    levels = []
    for controls in config.controls:
        for rung in range(rungs if config.curriculum else 0):
            share = rung / rungs
            size = round(first_size + share * (config.size - first_size))
            density = round(min(first_density + rung * config.density_step, config.density), 6)
            nearest, farthest = max(config.min_distance * size // config.size, 1), None
            if config.start_distance:
                farthest = round(config.start_distance + share * max(2 * config.size - config.start_distance, 0))
                nearest = min(nearest, (farthest + 1) // 2)
            levels.append(Level(size, density, controls, nearest, farthest))
        levels.append(full_task(config, controls))
    return levels
