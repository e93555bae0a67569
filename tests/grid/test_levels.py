from pair_agent.grid.config import GridConfig
from pair_agent.grid.levels import Level, ladder


def test_density_rises_in_steps_to_the_full_task():
    assert [level.density for level in ladder(GridConfig())] == [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35]
    assert [level.density for level in ladder(GridConfig(density=0.12))] == [0.05, 0.1, 0.12]
    assert ladder(GridConfig(density=0)) == [Level(12, 0)]


def test_the_map_and_the_distance_can_grow():
    levels = ladder(GridConfig(density=0.05, start_size=8, size=24, start_distance=4, min_distance=12))
    assert [level.size for level in levels] == [8, 12, 16, 20, 24]
    assert [level.min_distance for level in levels] == [2, 6, 8, 10, 12]
    assert [level.max_distance for level in levels] == [4, 15, 26, 37, None]


def test_without_a_curriculum_each_wiring_is_one_level():
    config = GridConfig(curriculum=False, controls=["reversed", "normal"])
    assert ladder(config) == [Level(12, 0.35, "reversed"), Level(12, 0.35, "normal")]
