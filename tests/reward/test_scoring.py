import numpy as np
import pytest
import torch

from pair_agent.reward.scoring import Calibration
from pair_agent.reward.validation import estimate_trust, fit_platt


def test_platt_recovers_the_true_log_odds():
    rng = np.random.default_rng(0)
    # For unit normals at +1 and -1 the log odds are 2x. The logits are 4x + 3.
    slope, intercept = fit_platt(4 * rng.normal(1, size=5000) + 3, 4 * rng.normal(-1, size=40_000) + 3)
    assert (slope, intercept) == pytest.approx((0.5, -1.5), abs=0.06)


def test_an_advantage_is_trusted_as_far_as_it_holds_up():
    rng, clusters = np.random.default_rng(0), np.arange(2000) // 10
    predictions = rng.normal(size=2000)
    assert estimate_trust(predictions, 0.5 * predictions + rng.normal(size=2000), clusters) == pytest.approx(
        0.5, abs=0.06
    )
    by_chance = [
        estimate_trust(rng.normal(size=200)[clusters], rng.normal(size=200)[clusters], clusters) for _ in range(100)
    ]
    assert np.mean(np.array(by_chance) > 0) < 0.15


def test_praise_cannot_rescue_a_reply_that_is_out_of_place():
    fields = dict.fromkeys(Calibration.model_fields, 0) | {"fit_slope": 1, "trust": 1, "novelty_deviation": 1}
    fit, advantage = torch.tensor([1.0, -9.0]), torch.tensor([0.0, 4.0])
    useful, early_farewell = Calibration(**fields).apply(fit, advantage, torch.zeros(2))[:, 0]
    assert useful > early_farewell
