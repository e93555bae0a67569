import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from pair_agent.rl import ppo
from pair_agent.rl.ppo import gae, linear_schedule

POLICY = torch.tensor([0.7, 0.2, 0.1, 0.0]).log()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (1.5, -2, 3, 3), (0.5, -2, 1.6, 0)],
)
def test_the_clip_stops_the_gradient_only_in_the_direction_of_the_advantage(ratio, advantage, loss, gradient):
    log_prob = torch.tensor(math.log(ratio), requires_grad=True)
    result = ppo.clipped_loss(log_prob, torch.tensor(0.0), torch.tensor(advantage), clip=0.2)
    result.backward()
    assert (result.item(), log_prob.grad.item()) == pytest.approx((loss, gradient))


def test_the_value_loss_is_half_the_squared_error():
    assert ppo.value_loss(torch.tensor([1.0, 5.0]), torch.tensor([3.0, 4.0])).tolist() == [2.0, 0.5]


def test_entropy_and_divergences_agree_with_torch_distributions():
    p, q = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    exact = kl_divergence(Categorical(logits=p), Categorical(logits=q))
    torch.testing.assert_close(ppo.entropy(p), Categorical(logits=p).entropy())
    torch.testing.assert_close(ppo.categorical_kl(p, q), exact)
    torch.testing.assert_close((p.exp() * ppo.approximate_kl(q, p)).sum(-1), exact)
    torch.testing.assert_close(ppo.log_barrier(q), ppo.categorical_kl(torch.zeros(5).log_softmax(0), q))


def test_the_barrier_still_lifts_an_action_that_entropy_has_given_up_on():
    logits = torch.tensor([30.0, 0.0], requires_grad=True)
    assert abs(torch.autograd.grad(ppo.entropy(logits.log_softmax(0)), logits)[0][1]) < 1e-9
    assert torch.autograd.grad(ppo.log_barrier(logits.log_softmax(0)), logits)[0][1] == pytest.approx(-0.5)


def test_the_epsilon_mixture_spreads_epsilon_over_all_actions():
    assert ppo.epsilon_mixture(POLICY, 0.4).exp().tolist() == pytest.approx([0.52, 0.22, 0.16, 0.1])


def test_actions_are_drawn_as_often_as_their_probabilities_say():
    actions = ppo.sample(POLICY.expand(20_000, 4), torch.Generator().manual_seed(0))
    assert (actions.bincount() / 20_000).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.01)


def test_a_linear_schedule_stays_at_its_end():
    assert [linear_schedule(0.4, 0.05, step, 10) for step in (0, 4, 10, 99)] == pytest.approx([0.4, 0.26, 0.05, 0.05])
    assert linear_schedule(0.4, 0.05, 0, 0) == 0.05


def test_gae_matches_a_worked_case_with_a_termination_and_a_truncation():
    rewards = torch.tensor([1.0, 2.0, 0.0, 1.0, 3.0])
    values = torch.tensor([1.0, 4.0, 2.0, 2.0, 1.0])
    next_values = torch.tensor([4.0, 0.0, 2.0, 6.0, 2.0])  # step 1 terminates; step 3 is cut off, and bootstraps
    ends = torch.tensor([False, True, False, True, False])
    # At gamma 0.5 the TD errors are 2, -2, -1, 2 and 3, and gamma * lambda carries a quarter of each one step back.
    assert gae(rewards, values, next_values, ends, 0.5, 0.5).tolist() == [1.5, -2.0, -0.5, 2.0, 3.0]


@pytest.mark.parametrize("seed", range(5))
def test_gae_lambda_one_gives_the_discounted_return_less_the_value(seed):
    torch.manual_seed(seed)
    rewards, values, ends = torch.randn(12, 3), torch.randn(12, 3), torch.rand(12, 3) < 0.3
    ends[-1] = True
    returns = rewards.clone()
    for step in reversed(range(11)):
        returns[step] += 0.9 * returns[step + 1] * ~ends[step]
    advantages = gae(rewards, values, values.roll(-1, 0) * ~ends, ends, 0.9, 1.0)
    torch.testing.assert_close(advantages, returns - values)
