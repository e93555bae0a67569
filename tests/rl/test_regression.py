import pytest
import torch

from pair_agent.rl.ewc import EWC
from pair_agent.rl.regression import RegressionGuard


def guarding(**options):
    guard = RegressionGuard([], **options)
    guard.remember("old", 1.0)
    return guard


@pytest.mark.parametrize(("score", "verdict"), [(1.2, "passed"), (0.85, "passed"), (0.84, "rolled back")])
def test_only_a_drop_of_over_the_tolerance_counts(score, verdict):
    assert guarding().check({"old": score, "never remembered": 0.0}) == verdict


def test_small_drops_add_up():
    guard = guarding()
    assert [guard.check({"old": score}) for score in (0.9, 0.8)] == ["passed", "rolled back"]


def test_a_task_that_was_never_learned_is_not_guarded():
    assert guarding(floor=2.0).check({"old": 0.0}) == "passed"


def test_every_rollback_restores_the_weights_and_optimiser_of_the_last_pass():
    model = torch.nn.Linear(1, 1)
    optimiser = torch.optim.Adam(model.parameters())
    guard = RegressionGuard([model, optimiser])

    def learn():
        model(torch.ones(1)).backward()
        optimiser.step()

    def state():
        return model.weight.item(), optimiser.state[model.weight]["exp_avg"].item()

    guard.remember("old", 1.0)
    learn()
    guard.check({"old": 0.9})
    good = state()
    for _ in range(2):
        learn()
        assert state() != good
        guard.check({"old": 0.1})
        assert state() == good


def test_it_gives_up_after_its_retries_even_with_passes_between_and_starts_afresh_for_a_new_task():
    guard = guarding(retries=2)
    verdicts = [guard.check({"old": score}) for score in (0.5, 1.0, 0.5, 1.0, 0.5, 0.5)]
    assert verdicts == ["rolled back", "passed", "rolled back", "passed", "accepted", "passed"]
    guard.remember("old", 0.5)
    assert guard.check({"old": 0.3}) == "accepted"
    guard.remember("new", 1.0)
    assert guard.check({"old": 0.1}) == "rolled back"


@pytest.mark.parametrize(("roll_back", "verdict"), [(True, "rolled back"), (False, "strengthened")])
def test_ewc_is_strengthened_a_bounded_number_of_times(roll_back, verdict):
    ewc = EWC(torch.nn.Linear(1, 1).parameters(), 1.0)
    guard = guarding(ewc=ewc, roll_back=roll_back, retries=2)
    assert [guard.check({"old": 0.1}) for _ in range(4)] == [verdict, verdict, "accepted", "passed"]
    assert ewc.strength == 16
