import pytest
import safetensors.torch
import torch
from torch import nn

from pair_agent.rl.ewc import EWC, categorical_terms


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_fisher_of_a_softmax_layer_matches_its_closed_form():
    layer, inputs = nn.Linear(3, 4, bias=False), torch.randn(20, 3)
    ewc = EWC(layer.parameters(), 1.0)
    ewc.consolidate(categorical_terms(layer(x).log_softmax(0)) for x in inputs)
    p = layer(inputs).softmax(1).detach()
    torch.testing.assert_close(ewc.fisher.view(4, 3), (p * (1 - p)).T @ inputs.square() / 20)


def test_opposite_gradients_of_two_samples_do_not_cancel():
    weight = nn.Parameter(torch.ones(1))
    ewc = EWC([weight], strength=10.0)
    with torch.no_grad():
        ewc.consolidate(weight * x for x in (3.0, -3.0))
        weight += 2
    assert ewc.penalty().item() == 0.5 * 10 * 9 * 2**2


def test_a_second_task_adds_its_fisher_and_moves_the_anchor():
    weight = nn.Parameter(torch.ones(1))
    ewc = EWC([weight], 1.0)
    ewc.consolidate([weight * 2])
    weight.data += 1
    ewc.consolidate([weight * 3], decay=0.5)
    assert (ewc.fisher.item(), ewc.penalty().item()) == (0.5 * 4 + 9, 0)


def test_only_trainable_weights_are_held_and_the_state_survives_safetensors():
    frozen, adapter, unused = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1), nn.Linear(1, 1)
    parameters = list(nn.ModuleList([frozen, adapter, unused]).parameters())
    ewc, restored = EWC(parameters, 3.0), EWC(parameters, 1.0)
    ewc.consolidate(adapter(frozen(x)) for x in torch.randn(5, 2))
    restored.load_state_dict(safetensors.torch.load(safetensors.torch.save(ewc.state_dict())))
    adapter.weight.data += 1
    assert len(ewc.fisher) == 5
    assert restored.penalty() == ewc.penalty() > 0


@pytest.mark.parametrize(("strength", "first_task"), [(0.0, 0.0), (20.0, 1.0)])
def test_a_new_task_is_learned_with_the_weights_that_the_old_one_does_not_need(strength, first_task):
    weights = nn.Parameter(torch.tensor([1.0, 0.0]))  # the old task needs weights[0] = 1; the new, a sum of -1
    ewc, optimiser = EWC([weights], strength), torch.optim.SGD([weights], 0.04)
    ewc.consolidate([weights[0]])
    for _ in range(200):
        optimiser.zero_grad()
        ((weights.sum() + 1).square() + ewc.penalty()).backward()
        optimiser.step()
    assert (weights[0].item(), weights.sum().item()) == pytest.approx((first_task, -1), abs=0.01)
