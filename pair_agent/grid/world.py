"""The rules of GridWorld, for many episodes at once, and its pictures."""

from typing import Any

import numpy as np

from pair_agent.grid.config import Controls, WorldConfig
from pair_agent.grid.maps import Maps

GOAL_REWARD = 1.0
COLLISION_REWARD = -0.5
STEP_REWARD = -0.02
ACTIONS = 4
PLACE_FEATURES = 4
"""The first features of the state, position and offset, say where the agent is."""

_TURNS = {Controls.NORMAL: 0, Controls.CLOCKWISE: 1, Controls.REVERSED: 2, Controls.ANTICLOCKWISE: 3}
_FLOOR, _WALL, _TRAIL = np.array([(245, 245, 240), (55, 60, 70), (110, 170, 230)])
_START, _GOAL, _AGENT = (150, 150, 150), (0, 158, 115), (213, 94, 0)


def state_bounds(config: WorldConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest value of each feature of the state."""
    offset, visits = np.log1p(config.size), np.log1p(config.max_steps + 1)
    cues = len(config.controls) if len(config.controls) > 1 else 0
    bounds = [(-1, 1)] * 2 + [(-offset, offset)] * 2 + [(0, 1)] * 9
    bounds += [(0, visits)] * (4 if config.visit_counts else 0) + [(0, 1)] * cues
    low, high = np.array(bounds, np.float32).T
    return low, high


class World:
    """This runs one episode on each map. Actions 0 to 3 are up, right, down and left under normal controls."""

    def __init__(self, config: WorldConfig, maps: Maps) -> None:
        count, self.frame, _ = maps.walls.shape
        self.config = config
        self.maps = maps.take(np.arange(count))
        self.position = maps.start.copy()
        self.steps = np.zeros(count, np.int64)
        self.visits = np.zeros((count, self.frame**2), np.int16)
        self.visits[np.arange(count), self.position] = 1

        self._origin = np.arange(count) * self.frame**2  # where each map begins when all are laid end to end
        self._moves = np.array([-self.frame, 1, self.frame, -1])
        self._around = (np.arange(-1, 2)[:, None] * self.frame + np.arange(-1, 2)).ravel()
        self._coordinates = np.stack(np.divmod(np.arange(self.frame**2), self.frame), 1).astype(np.float32)
        self._turns = np.array([_TURNS[controls] for controls in Controls])
        self._cues = np.array([[each == known for known in config.controls] for each in Controls], np.float32)

    def restart(self, slots: np.ndarray, maps: Maps) -> None:
        """Begin new episodes in these slots."""
        for field, new in zip(self.maps, maps, strict=True):
            field[slots] = new
        self.position[slots] = maps.start
        self.steps[slots] = 0
        self.visits[slots] = 0
        self.visits[slots, maps.start] = 1

    def move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Take one step in every episode, and return the rewards, the goals reached, and the episodes cut off."""
        target = self.position + self._moves[(actions + self._turns[self.maps.controls]) % ACTIONS]
        collided = self.maps.walls.take(self._origin + target)
        potential = self._potential()
        self.position = np.where(collided, self.position, target)
        self.visits.ravel()[self._origin + self.position] += 1
        self.steps += 1
        reached = self.position == self.maps.goal
        rewards = STEP_REWARD + COLLISION_REWARD * collided + GOAL_REWARD * reached
        rewards += self.config.gamma * self._potential() - potential
        return rewards, reached, ~reached & (self.steps >= self.config.max_steps)

    def observe(self, slots: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the states: (episodes, features). Offsets and counts are logarithms, as small ones matter most."""
        position = self.position[slots]
        cell = (self._origin[slots] + position)[:, None]
        here = self._coordinates.take(position, 0)
        offset = self._coordinates.take(self.maps.goal[slots], 0) - here
        parts = [
            (here - 1) * (2 / (self.maps.size[slots, None] - 1)) - 1,
            np.copysign(np.log1p(np.abs(offset)), offset),
            self.maps.walls.take(cell + self._around),
        ]
        if self.config.visit_counts:
            parts.append(np.log1p(self.visits.take(cell + self._moves)))
        if len(self.config.controls) > 1:
            parts.append(self._cues[self.maps.controls[slots]])
        return np.concatenate(parts, 1, dtype=np.float32)

    def state_dict(self) -> dict[str, Any]:
        return {"maps": list(self.maps), "position": self.position, "steps": self.steps, "visits": self.visits}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, maps=Maps(*state["maps"]))

    def _potential(self) -> np.ndarray:
        offset = np.abs(self._coordinates.take(self.maps.goal, 0) - self._coordinates.take(self.position, 0))
        return -self.config.shaping * (offset[:, 0] + offset[:, 1])


def draw(world: World, slot: int) -> np.ndarray:
    """Draw one episode in RGB: a green goal, a grey start, an orange agent, and a trail that darkens with visits."""
    frame = world.frame
    scale = max(400 // frame, 8)
    worn = 1 - 0.6 ** world.visits[slot].reshape(frame, frame, 1).astype(float)
    cells = np.where(world.maps.walls[slot, ..., None], _WALL, _FLOOR + worn * (_TRAIL - _FLOOR))
    cells[divmod(world.maps.goal[slot], frame)] = _GOAL
    pixels = cells.astype(np.uint8).repeat(scale, 0).repeat(scale, 1)
    from_centre = np.hypot(*(np.indices((scale, scale)) - (scale - 1) / 2)) / scale
    for cell, radius, colour in ((world.maps.start[slot], 0.2, _START), (world.position[slot], 0.36, _AGENT)):
        row, column = divmod(cell, frame)
        pixels[row * scale : (row + 1) * scale, column * scale : (column + 1) * scale][from_centre < radius] = colour
    return pixels
