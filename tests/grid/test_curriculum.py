import numpy as np
import pytest
import torch

from pair_agent.grid.config import CurriculumConfig
from pair_agent.grid.curriculum import Curriculum, EpisodeTracker


def finish(episodes, successes, slots=None):
    slots = np.arange(len(successes)) if slots is None else slots
    terminated = np.zeros(len(episodes.numbers), bool)
    terminated[slots] = successes
    episodes.record(np.zeros(len(terminated)), terminated, slots, level=0)


def proposal(episodes, level=1, since=0):
    curriculum = Curriculum(CurriculumConfig(), 3)
    curriculum.level, curriculum.since = level, since
    return curriculum.propose(episodes, 0, torch.Generator())


@pytest.mark.parametrize(
    ("level", "wins", "wanted"), [(1, 81, 2), (1, 80, 1), (1, 30, 1), (1, 29, 0), (0, 0, 0), (2, 100, 2)]
)
def test_the_level_follows_success_on_a_hundred_episodes(level, wins, wanted):
    episodes = EpisodeTracker(100, 100)
    finish(episodes, np.arange(100) >= 100 - wins if wins < 50 else np.arange(100) < wins)
    assert proposal(episodes, level) == wanted


def test_quick_successes_do_not_promote_while_as_many_episodes_drag_on():
    episodes = EpisodeTracker(400, 100)
    finish(episodes, True, slots=np.arange(0, 400, 2))
    assert proposal(episodes) == 1
    assert len(episodes.settled()) == 1


def test_a_few_unfinished_episodes_do_not_delay_a_certain_promotion():
    episodes = EpisodeTracker(100, 100)
    finish(episodes, True, slots=np.arange(10, 100))
    assert proposal(episodes) == 2


def test_episodes_of_the_level_before_do_not_count():
    episodes = EpisodeTracker(100, 100)
    finish(episodes, np.ones(100, bool))
    assert proposal(episodes, since=50) == 1


def test_the_fixed_scheduler_gives_each_level_an_equal_share():
    curriculum = Curriculum(CurriculumConfig(scheduler="fixed"), 3)
    assert [curriculum.propose(None, share, None) for share in (0, 0.33, 0.34, 0.67, 1)] == [0, 0, 1, 2, 2]


def test_the_progress_scheduler_favours_the_level_that_changes_over_the_mastered_and_the_hopeless():
    curriculum, episodes = Curriculum(CurriculumConfig(scheduler="progress"), 3), EpisodeTracker(100, 100)
    generator, visits = torch.Generator().manual_seed(0), []
    for _ in range(120):
        wins = [100, 30 + 40 * (visits.count(1) % 2), 0][curriculum.level]
        visits.append(curriculum.level)
        for _ in range(2):
            finish(episodes, np.arange(100) < wins)
        curriculum.enter(curriculum.propose(episodes, 0, generator), episodes)
        episodes.forget()
    assert visits[:3] == [0, 1, 2]
    assert visits.count(1) > 80
    assert set(visits[20:]) == {0, 1, 2}
