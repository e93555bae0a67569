"""Pictures of GridWorld."""

import numpy as np

from pair_agent.grid.world import World

_FLOOR, _WALL, _TRAIL = np.array([(245, 245, 240), (55, 60, 70), (110, 170, 230)])
_START, _GOAL, _AGENT = (150, 150, 150), (0, 158, 115), (213, 94, 0)


def draw(world: World, slot: int) -> np.ndarray:
    """One episode as RGB pixels: a green goal, a grey start, an orange agent, and a trail that darkens with visits."""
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
