import pytest
import torch

from pair_agent.rl.gae import gae


def test_matches_a_worked_case_with_a_termination_and_a_truncation():
    rewards = torch.tensor([1.0, 2.0, 0.0, 1.0, 3.0])
    values = torch.tensor([1.0, 4.0, 2.0, 2.0, 1.0])
    next_values = torch.tensor([4.0, 0.0, 2.0, 6.0, 2.0])  # step 1 terminates; step 3 is cut off, and bootstraps
    ends = torch.tensor([False, True, False, True, False])
    # At gamma 0.5 the TD errors are 2, -2, -1, 2 and 3, and gamma * lambda carries a quarter of each one step back.
    assert gae(rewards, values, next_values, ends, 0.5, 0.5).tolist() == [1.5, -2.0, -0.5, 2.0, 3.0]


@pytest.mark.parametrize("seed", range(5))
def test_lambda_one_gives_the_discounted_return_less_the_value(seed):
    torch.manual_seed(seed)
    rewards, values, ends = torch.randn(12, 3), torch.randn(12, 3), torch.rand(12, 3) < 0.3
    ends[-1] = True
    returns = rewards.clone()
    for step in reversed(range(11)):
        returns[step] += 0.9 * returns[step + 1] * ~ends[step]
    advantages = gae(rewards, values, values.roll(-1, 0) * ~ends, ends, 0.9, 1.0)
    torch.testing.assert_close(advantages, returns - values)
