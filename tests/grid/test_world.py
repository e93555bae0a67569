import numpy as np
import pytest

from pair_agent.grid.config import Controls, WorldConfig
from pair_agent.grid.maps import Level, Maps, generate
from pair_agent.grid.world import World

UP, RIGHT, DOWN, LEFT = range(4)
PICTURE = ["#####", "#.#G#", "#.S.#", "#...#", "#####"]


def small_world(wiring=Controls.NORMAL, **settings):
    cells = "".join(PICTURE)
    walls = np.array([cell == "#" for cell in cells]).reshape(1, 5, 5)
    fields = cells.index("S"), cells.index("G"), 2, 3, list(Controls).index(wiring)
    return World(WorldConfig(size=3, **settings), Maps(walls, *(np.array([field]) for field in fields)))


def walk(world, *actions):
    return [tuple(result.item() for result in world.move(np.array([action]))) for action in actions]


def test_a_collision_a_step_and_the_goal_earn_their_rewards():
    rewards, reached, _ = zip(*walk(small_world(shaping=0), UP, RIGHT, UP), strict=True)
    assert rewards == pytest.approx((-0.52, -0.02, 0.98))
    assert reached == (False, False, True)


@pytest.mark.parametrize("path", [(RIGHT, UP), (UP, LEFT, DOWN, RIGHT, RIGHT, UP, UP)])
def test_shaping_adds_the_same_to_the_discounted_return_of_any_path(path):
    shaped, plain = ([step[0] for step in walk(small_world(shaping=shaping), *path)] for shaping in (0.1, 0))
    assert np.subtract(shaped, plain) @ 0.99 ** np.arange(len(path)) == pytest.approx(0.1 * 2, abs=1e-6)


@pytest.mark.parametrize(("last", "outcome"), [(DOWN, (False, True)), (UP, (True, False))])
def test_the_step_cap_cuts_off_an_episode_unless_it_ends_at_the_goal(last, outcome):
    assert walk(small_world(max_steps=2), RIGHT, last)[-1][1:] == outcome


def test_the_state_is_position_offset_obstacles_and_neighbours_visits():
    world = small_world()
    walk(world, UP, RIGHT)
    obstacles, visits = [1, 0, 1, 0, 0, 1, 0, 0, 1], np.log1p([0, 0, 0, 2])
    assert world.observe()[0] == pytest.approx([0, 1, -np.log(2), 0, *obstacles, *visits])
    assert small_world(visit_counts=False).observe().shape == (1, 13)


@pytest.mark.parametrize(
    ("wiring", "action"), [("normal", RIGHT), ("reversed", LEFT), ("clockwise", UP), ("anticlockwise", DOWN)]
)
def test_changed_controls_are_cued_in_the_state(wiring, action):
    known = list(Controls)[::-1]
    world = small_world(wiring, controls=known)
    walk(world, action)
    assert world.position == 13
    assert world.observe()[0, -4:].tolist() == [each == wiring for each in known]


def test_an_episode_goes_the_same_alone_and_in_a_batch():
    rng = np.random.default_rng(0)
    maps = generate(Level(6, 0.3), 8, rng)
    batch, alone = World(WorldConfig(), maps), World(WorldConfig(), maps.take(slice(5, 6)))
    for actions in rng.integers(4, size=(60, 8)):
        assert batch.move(actions)[0][5] == alone.move(actions[5:6])[0]
        assert (batch.observe()[5] == alone.observe()).all()
