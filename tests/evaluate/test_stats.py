import numpy as np
import pytest
from scipy.stats import spearmanr

from pair_agent.evaluate.stats import (
    SUCCESS,
    Arm,
    Conversation,
    compare,
    correlation,
    mean,
    slope,
    spearman,
    still_needed,
)


@pytest.mark.parametrize("clusters", [12, 100])
def test_intervals_cover_the_truth_when_turns_of_a_dialogue_agree(clusters):
    rng, owners = np.random.default_rng(0), np.arange(10 * clusters) // 10
    estimates = [mean(rng.normal(size=clusters)[owners], owners) for _ in range(300)]
    assert 0.91 < np.mean([each.low < 0 < each.high for each in estimates]) < 0.99


def test_pooling_many_clusters_keeps_the_width_of_the_interval():
    estimate = mean(np.random.default_rng(0).normal(size=40_000), np.arange(40_000))
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 / 200, rel=0.1)


def test_values_agree_with_scipy():
    rng, clusters = np.random.default_rng(0), np.arange(200) // 4
    x = rng.normal(size=200)
    y = np.round(x + rng.normal(size=200))
    assert spearman(x, y, clusters).value == pytest.approx(spearmanr(x, y).statistic)
    assert slope(x, y, clusters).value == pytest.approx(np.polyfit(x, y, 1)[0])


def test_what_cannot_be_told_is_not_told():
    assert mean(np.arange(9.0), np.arange(9)).text() == "4.000"
    assert mean(np.empty(0), np.empty(0)).text() == "n/a"
    assert correlation(np.full(30, 0.1), np.arange(30.0), np.arange(30)).text() == "n/a"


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
