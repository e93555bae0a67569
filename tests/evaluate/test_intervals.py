import numpy as np
import pytest
from scipy.stats import spearmanr

from pair_agent.evaluate.intervals import correlation, mean, slope, spearman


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
