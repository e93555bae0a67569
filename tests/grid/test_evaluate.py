import numpy as np
import pytest

from pair_agent.grid import evaluate as evaluation
from pair_agent.grid.config import WorldConfig
from pair_agent.grid.env import GridVectorEnv
from pair_agent.grid.evaluate import EVALUATION_STREAM, SUITE_STREAM, evaluate, random_stream, spl
from pair_agent.grid.maps import Level


def straight(states):
    """Heads for the goal, blind to obstacles."""
    down, right = states[:, 2], states[:, 3]
    return np.stack([-down, right, down, -right], 1).argmax(1)


def test_spl_weighs_success_by_the_shortest_path_over_the_path_taken():
    assert spl(np.array([1, 1, 0]), np.array([4, 10, 200]), np.array([4, 4, 4])).tolist() == [1, 0.4, 0]


def test_the_straight_line_is_perfect_on_empty_maps_and_stuck_on_full_ones():
    empty, full = (evaluate(straight, WorldConfig(), Level(12, density), 200, seed=0) for density in (0, 0.35))
    assert (empty["success"], empty["spl"]) == (1, 1)
    assert 0 < full["success"] == full["spl"] < 0.4
    assert full["length"] > 200 * (1 - full["success"])


def test_many_episodes_are_played_in_parts_and_each_counts_once(monkeypatch):
    monkeypatch.setattr(evaluation, "_CELLS_AT_ONCE", 144 * 7)
    played = []
    evaluate(lambda states: played.append(len(states)) or 0, WorldConfig(max_steps=1), Level(12, 0.1), 20, seed=0)
    assert played == [7, 7, 6]


@pytest.mark.parametrize(("failures", "brittle"), [(19, False), (21, True)])
def test_a_drop_of_over_a_fifth_with_moved_obstacles_is_flagged(monkeypatch, failures, brittle):
    outcomes = iter([np.ones(100, bool), np.arange(100) >= failures])
    monkeypatch.setattr(evaluation, "play", lambda *_: (next(outcomes), np.ones(100)))
    report = evaluate(straight, WorldConfig(), Level(12, 0.2), 100, seed=0, moved=3)
    assert (report["moved_drop"], report["brittle"]) == (pytest.approx(failures / 100), brittle)


def test_one_seed_gives_training_the_suite_and_evaluation_different_random_numbers():
    env = GridVectorEnv(1)
    env.reset(seed=7)
    generators = env.np_random, random_stream(7, SUITE_STREAM), random_stream(7, EVALUATION_STREAM)
    assert len({generator.bit_generator.state["state"]["inc"] for generator in generators}) == 3
