import pytest
import torch

from pair_agent.rl.exploration import RND, CountBonus, ParameterNoise

A, B = [1, -2], [-2, 1]
STATES = torch.tensor([[A, B], [A, A], [A, B]])
ENDS = torch.tensor([[False, False], [True, False], [False, False]])


@pytest.mark.parametrize(("episodic", "visits"), [(False, [[1, 1], [3, 3], [4, 2]]), (True, [[1, 1], [2, 1], [1, 2]])])
def test_the_bonus_is_one_over_the_root_of_the_visits(episodic, visits):
    bonus = CountBonus(2, 2, episodic, torch.Generator().manual_seed(0))
    torch.testing.assert_close(bonus(STATES, ENDS), torch.tensor(visits) ** -0.5)


@pytest.mark.parametrize("scale", [1.0, 1000.0])
def test_unfamiliar_vectors_are_more_novel_at_any_scale(scale):
    generator = torch.Generator().manual_seed(0)
    rnd = RND(4, generator)
    familiar = scale * torch.randn(256, 1, generator=generator).expand(-1, 4)
    strange = scale * torch.randn(256, 4, generator=generator)
    for _ in range(100):
        rnd.fit(familiar)
    assert rnd(strange).median() > 10 * rnd(familiar).median()


def test_rewards_are_standardised():
    generator = torch.Generator().manual_seed(0)
    rewards = RND(4, generator).reward(50 + torch.randn(10, 30, 4, generator=generator))
    assert rewards.shape == (10, 30)
    assert (rewards.mean().item(), rewards.std().item()) == pytest.approx((0, 1), abs=0.05)


def test_fitting_leaves_the_target_and_the_source_of_the_vectors_alone():
    rnd, vectors = RND(4, torch.Generator().manual_seed(0)), torch.eye(4, requires_grad=True)
    target = rnd.target[0].weight.clone()
    assert rnd.fit(vectors) > rnd.fit(vectors)
    assert vectors.grad is None
    assert torch.equal(rnd.target[0].weight, target)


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
