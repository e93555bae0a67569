import pytest
import torch

from pair_agent.rl.counts import CountBonus

A, B = [1, -2], [-2, 1]
STATES = torch.tensor([[A, B], [A, A], [A, B]])
ENDS = torch.tensor([[False, False], [True, False], [False, False]])


@pytest.mark.parametrize(("episodic", "visits"), [(False, [[1, 1], [3, 3], [4, 2]]), (True, [[1, 1], [2, 1], [1, 2]])])
def test_the_bonus_is_one_over_the_root_of_the_visits(episodic, visits):
    bonus = CountBonus(2, 2, episodic, torch.Generator().manual_seed(0))
    torch.testing.assert_close(bonus(STATES, ENDS), torch.tensor(visits) ** -0.5)
