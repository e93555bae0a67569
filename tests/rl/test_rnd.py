import pytest
import torch

from pair_agent.rl.rnd import RND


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
