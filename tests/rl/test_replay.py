import pytest
import torch

from pair_agent.rl.replay import ReplayBuffer, Replayed, clear_loss


def add(buffer, task, values, episodes=None):
    values = torch.tensor(list(values))
    buffer.add({"x": values}, torch.full_like(values, task), values if episodes is None else episodes)


def sample(buffer, batches, size, current_task):
    return buffer.sample(batches, size, current_task, torch.Generator().manual_seed(0))


def drawn(draws):
    return torch.cat([draw.steps["x"] for draw in draws])


def test_each_task_keeps_its_newest_steps_however_long_the_next_one_lasts():
    buffer = ReplayBuffer(capacity=10, tasks=2)
    add(buffer, 0, range(4))
    add(buffer, 0, range(4, 7))
    add(buffer, 1, range(100, 1000))
    assert len(buffer) == 10
    assert set(drawn(sample(buffer, 20, 3, current_task=1)).tolist()) == {2, 3, 4, 5, 6}
    assert set(drawn(sample(buffer, 20, 3, current_task=0)).tolist()) == set(range(995, 1000))


def test_nothing_is_replayed_until_another_task_has_steps():
    buffer = ReplayBuffer(10, 2)
    add(buffer, 0, range(4))
    assert sample(buffer, 2, 3, current_task=0) == []


def test_old_tasks_are_drawn_equally_whatever_their_size():
    buffer = ReplayBuffer(9000, 3)
    add(buffer, 0, range(-300, 0))
    add(buffer, 1, range(3000))
    assert (drawn(sample(buffer, 200, 10, 2)) < 0).float().mean() == pytest.approx(0.5, abs=0.04)


def test_one_long_episode_does_not_fill_a_batch():
    buffer = ReplayBuffer(4000, 2)
    add(buffer, 0, range(2000), episodes=torch.arange(2000).clamp(min=999))  # half of the steps share an episode
    assert [(draw.steps["x"] <= 999).sum() for draw in sample(buffer, 5, 50, 1)] == [1] * 5


def test_steps_with_large_errors_are_drawn_more_and_weigh_less():
    buffer = ReplayBuffer(2000, 2)
    add(buffer, 0, range(1000))
    buffer.prioritise(torch.arange(500), torch.full((500,), -10.0))
    draws = sample(buffer, 100, 20, 1)
    surprising, weights = drawn(draws) < 500, torch.cat([draw.weights for draw in draws])
    assert surprising.float().mean() == pytest.approx(10**0.6 / (1 + 10**0.6), abs=0.03)
    assert weights[surprising].mean() < 1 < weights[~surprising].mean()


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
