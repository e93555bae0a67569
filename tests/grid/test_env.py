import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from pair_agent.errors import PairError
from pair_agent.grid.env import GridEnv, GridVectorEnv
from pair_agent.grid.maps import Level


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{}, {"size": 5, "visit_counts": False, "controls": ["normal", "reversed"]}])
def test_it_passes_gymnasiums_checker_without_a_warning(settings):
    check_env(gym.make("PairGrid-v0", **settings).unwrapped)


def test_the_vector_environment_behaves_as_gymnasiums_own_round_the_single_one():
    settings = {"size": 4, "density": 0.2, "max_steps": 6}
    ours = gym.make_vec("PairGrid-v0", 1, **settings)
    theirs = gym.vector.SyncVectorEnv([lambda: GridEnv(**settings)], autoreset_mode="SameStep")
    assert isinstance(ours, GridVectorEnv)
    np.testing.assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    ends = np.zeros(2)
    for actions in np.random.default_rng(0).integers(4, size=(200, 1)):
        (*step, info), (*expected, expected_info) = ours.step(actions), theirs.step(actions)
        np.testing.assert_equal(step, expected)
        assert step[0] in ours.observation_space
        if "final_obs" in expected_info:
            np.testing.assert_array_equal(info["final_obs"][0], expected_info["final_obs"][0])
            np.testing.assert_equal(info["final_info"], expected_info["final_info"])
            ends += np.concatenate(step[2:])
    assert ends.all()


def test_every_episode_has_a_new_map():
    env, seen = GridVectorEnv(100, max_steps=1), set()
    env.reset(seed=0)
    for _ in range(10):
        seen |= {walls.tobytes() for walls in env.world.maps.walls}
        env.step(np.zeros(100, int))
    assert len(seen) == 1000


def test_a_new_level_begins_only_between_episodes():
    env = GridVectorEnv(50)
    env.reset(seed=0)
    env.level, ended = Level(5, 0.1), np.zeros(50, bool)
    for actions in np.random.default_rng(0).integers(4, size=(60, 50)):
        ended |= env.step(actions)[2]
        assert ((env.world.maps.size == 5) == ended).all()
    assert 0 < ended.sum() < 50


@pytest.mark.parametrize("action", [4, -1, 0.5, [0, 1]])
def test_an_unknown_action_is_refused(action):
    env = GridEnv()
    env.reset(seed=0)
    with pytest.raises(PairError, match="from 0 to 3"):
        env.step(action)
