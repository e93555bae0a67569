import pytest
import torch

from pair_agent.rl.noise import ParameterNoise


def test_the_noise_goes_and_what_was_learned_under_it_stays():
    weights = torch.zeros(1000)
    with ParameterNoise([weights], 0.05).applied(torch.Generator().manual_seed(0)):
        assert weights.std() == pytest.approx(0.01, rel=0.1)
        weights += 1
    torch.testing.assert_close(weights, torch.ones(1000))


@pytest.mark.parametrize("target", [1e-6, 0.25])
def test_the_scale_settles_where_the_divergence_meets_its_target(target):
    noise = ParameterNoise([], target)
    for _ in range(200):
        noise.adapt(noise.scale.item() ** 2)
    assert noise.scale.item() == pytest.approx(target**0.5, rel=0.06)
