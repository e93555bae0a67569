import pytest
import torch

from pair_agent.rl.clear import Replayed, clear_loss


def gradients(behaviour=0.5, terminated=False, old_policy=(0.5, 0.5), old_value=1.0, reward=2.0):
    """Of the first logit and the value, for one step of action 0 from a state worth 1 to a state worth 4."""
    logits, values = torch.zeros(1, 2, requires_grad=True), torch.ones(1, requires_grad=True)
    stored = [0, reward, terminated, torch.tensor(behaviour).log().item(), torch.tensor(old_policy).log().tolist()]
    replayed = Replayed(*(torch.tensor([each]) for each in [*stored, old_value]))
    loss, _ = clear_loss(
        logits.log_softmax(1), values, torch.tensor([4.0]), replayed, gamma=0.5, policy_cloning=2, value_cloning=3
    )
    loss.backward()
    return logits.grad[0, 0].item(), values.grad.item()


def test_an_on_policy_step_is_plain_actor_critic_on_its_td_error():
    assert gradients() == pytest.approx((-3 * 0.5, -3))
    assert gradients(terminated=True) == pytest.approx((-1 * 0.5, -1))


def test_the_importance_weight_scales_down_but_never_up():
    assert gradients(behaviour=1.0) == pytest.approx((-1.5 * 0.5, -1.5))
    assert gradients(behaviour=0.01) == pytest.approx(gradients())


def test_cloning_pulls_towards_the_stored_policy_and_value():
    assert gradients(old_policy=(0.9, 0.1), old_value=2.0, reward=-1.0) == pytest.approx((2 * -0.4, 3 * -1))
