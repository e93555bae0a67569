import numpy as np
import pytest

from pair_agent.evaluate.arms import SUCCESS, Arm, Conversation, compare, still_needed


def arm(outcomes, turns=4):
    return Arm("", [Conversation(None if each is None else float(each), turns, {}) for each in outcomes])


def gain(a, b, paired=False):
    return compare([arm(a), arm(b)], paired)[1].less_a[SUCCESS]


def test_equal_arms_seldom_differ():
    rng = np.random.default_rng(0)
    gains = [gain(rng.random(40) < 0.9, rng.random(200) < 0.9) for _ in range(80)]
    assert np.mean([each.low > 0 or each.high < 0 for each in gains]) < 0.08


def test_a_small_arm_of_all_successes_is_not_certainty():
    assert gain([1] * 15, [1] * 950 + [0] * 50).high > 0


def test_pairing_narrows_the_interval():
    users = np.random.default_rng(0).random(400)
    assert gain(users < 0.5, users < 0.55, paired=True).low > 0 > gain(users < 0.5, users < 0.55).low


def test_the_sample_size_is_the_textbook_one():
    # Telling 0.50 from 0.55 at 80% power takes about 1,560 an arm.
    needed = still_needed(gain([0, 1] * 100, [0, 1] * 100), 400, 0.05)
    assert 400 + needed == pytest.approx(2 * 1560, rel=0.12)
    assert still_needed(gain([0] * 50, [1] * 50), 100, 0.05) == 0
    assert still_needed(gain([0] * 3, [1] * 3), 6, 0.05) is None


def test_an_unknown_outcome_is_no_failure_and_turns_are_counted_for_successes():
    conversations = [Conversation(1.0, 3, {"satisfaction": 5}), Conversation(0.0, 9, {}), Conversation(None, 6, {})]
    figures = {name: each.value for name, each in compare([Arm("", conversations)], False)[0].figures.items()}
    assert figures == {SUCCESS: 0.5, "turns": 6, "turns_per_success": 3, "outcome_known": 2 / 3, "satisfaction": 5}
