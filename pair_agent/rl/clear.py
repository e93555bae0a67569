"""Learning from replayed steps, which are off-policy, as CLEAR does (Rolnick et al. 2019)."""

from typing import NamedTuple

from torch import Tensor

from pair_agent.rl.ppo import categorical_kl, chosen, value_loss


class Replayed(NamedTuple):
    """What was stored when the steps were taken. All are (steps,) but `log_probs`, which is (steps, actions)."""

    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    behaviour: Tensor
    """The log-probability with which the action was really taken, exploration included."""
    log_probs: Tensor
    values: Tensor


def clear_loss(
    log_probs: Tensor,
    values: Tensor,
    next_values: Tensor,
    stored: Replayed,
    *,
    gamma: float,
    policy_cloning: float,
    value_cloning: float,
) -> tuple[Tensor, Tensor]:
    """The loss and the TD error of each replayed step, from today's `log_probs`, `values` and `next_values`.

    The steps are shuffled, so there is no trace to run along: this is one-step V-trace, whose importance weight is
    cut at 1, plus terms that hold the policy and the value near what they were.
    """
    log_taken = chosen(log_probs, stored.actions)
    weight = (log_taken - stored.behaviour).detach().clamp(max=0).exp()
    errors = (stored.rewards + gamma * next_values * ~stored.terminated - values).detach()
    v_trace = -weight * errors * log_taken + value_loss(values, values.detach() + weight * errors)
    cloning = policy_cloning * categorical_kl(stored.log_probs, log_probs)
    return v_trace + cloning + value_cloning * value_loss(values, stored.values), errors
