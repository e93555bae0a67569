import pytest
import torch

from pair_agent.rl.modules import RunningNorm, standardise


@pytest.mark.parametrize("cuts", [[], [1], [0, 50, 50, 99], list(range(100))])
def test_running_statistics_do_not_depend_on_how_the_data_is_batched(cuts):
    data = 1000 + 5 * torch.randn(100, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    norm = RunningNorm((3,))
    for batch in data.tensor_split(cuts):
        norm.update(batch)
    torch.testing.assert_close(norm(data), (data - data.mean(0)) / data.std(0, correction=0))


def test_outliers_are_clipped_even_where_a_feature_never_varied():
    norm = RunningNorm()
    norm.update(torch.full((4,), 2.0))
    assert norm(torch.tensor([2.0, 3.0, -9.0])).tolist() == [0, 5, -5]


@pytest.mark.parametrize(("values", "expected"), [([1.0, 5.0], [-1, 1]), ([3.0, 3.0], [0, 0]), ([3.0], [0])])
def test_standardising_stays_finite(values, expected):
    assert standardise(torch.tensor(values)).tolist() == expected
