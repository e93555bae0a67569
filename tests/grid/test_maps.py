import numpy as np
import pytest
from scipy import ndimage
from scipy.sparse.csgraph import shortest_path

from pair_agent.errors import PairError
from pair_agent.grid.config import GridConfig
from pair_agent.grid.maps import Level, all_levels, generate, move_obstacles


def true_distances(maps):
    """By SciPy's graph search, which shares nothing with ours."""
    cells = np.indices(maps.walls.shape[1:]).reshape(2, -1).T
    adjacent = np.abs(cells[:, None] - cells).sum(-1) == 1
    for walls, start, goal in zip(maps.walls, maps.start, maps.goal, strict=True):
        free = ~walls.ravel()
        yield shortest_path(adjacent & free & free[:, None], unweighted=True, indices=start)[goal]


@pytest.mark.parametrize(("size", "density"), [(3, 0.6), (5, 0.0), (12, 0.05), (12, 0.35), (12, 0.6)])
def test_maps_have_their_density_and_a_path_of_the_stated_length(size, density):
    maps = generate(Level(size, density), 40, np.random.default_rng(0), largest=12)
    assert ((~maps.walls).sum((1, 2)) == size**2 - round(density * size**2)).all()
    assert maps.shortest.tolist() == list(true_distances(maps))
    assert maps.shortest.min() >= 1


def test_pairs_are_as_far_apart_as_naive_pairs_that_happen_to_be_connected():
    rng, gaps = np.random.default_rng(0), []
    for _ in range(4000):
        free = rng.permutation(144).reshape(12, 12) >= 50
        start, goal = rng.permutation(np.argwhere(free))[:2]
        regions = ndimage.label(free)[0]
        if regions[*start] == regions[*goal]:
            gaps.append(np.abs(start - goal).sum())
    maps = generate(Level(12, 0.35), 4000, rng)
    ours = np.abs(np.subtract(np.divmod(maps.start, 14), np.divmod(maps.goal, 14))).sum(0)
    assert ours.mean() == pytest.approx(np.mean(gaps), abs=0.2)


def test_the_goal_lies_within_the_levels_distances():
    maps = generate(Level(12, 0.2, min_distance=4, max_distance=6), 200, np.random.default_rng(0))
    assert set(maps.shortest) == {4, 5, 6}


def test_a_level_without_maps_is_refused():
    with pytest.raises(PairError, match="Lower --min-distance"):
        generate(Level(12, 0.0, min_distance=23), 1, np.random.default_rng(0))


@pytest.mark.parametrize(("density", "changed"), [(0.35, 6), (0.01, 2), (0.0, 0)])
def test_moving_obstacles_keeps_their_number_the_frame_and_a_path(density, changed):
    rng = np.random.default_rng(0)
    maps = generate(Level(10, density), 60, rng, largest=12)
    moved = move_obstacles(maps, 3, rng)
    assert ((moved.walls != maps.walls).sum((1, 2)) == changed).all()
    assert ((moved.walls != maps.walls)[:, 1:11, 1:11].sum((1, 2)) == changed).all()
    assert moved.walls.sum() == maps.walls.sum()
    assert moved.shortest.tolist() == list(true_distances(moved))


def test_density_rises_in_steps_to_the_full_task():
    assert [level.density for level in all_levels(GridConfig())] == [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35]
    assert [level.density for level in all_levels(GridConfig(density=0.12))] == [0.05, 0.1, 0.12]
    assert all_levels(GridConfig(density=0)) == [Level(12, 0)]


def test_the_map_and_the_distance_can_grow():
    levels = all_levels(GridConfig(density=0.05, start_size=8, size=24, start_distance=4, min_distance=12))
    assert [level.size for level in levels] == [8, 12, 16, 20, 24]
    assert [level.min_distance for level in levels] == [2, 6, 8, 10, 12]
    assert [level.max_distance for level in levels] == [4, 15, 26, 37, None]


def test_without_a_curriculum_each_wiring_is_one_level():
    config = GridConfig(curriculum=False, controls=["reversed", "normal"])
    assert all_levels(config) == [Level(12, 0.35, "reversed"), Level(12, 0.35, "normal")]
