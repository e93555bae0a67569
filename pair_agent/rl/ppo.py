"""Advantages by GAE (Schulman et al. 2016), and the terms of PPO's objective (Schulman et al. 2017).

Losses come back unreduced, in the shape of their inputs, so that a caller can mask padding before it averages.
"""

import math

import torch
from torch import Tensor


def gae(rewards: Tensor, values: Tensor, next_values: Tensor, ends: Tensor, gamma: float, lam: float) -> Tensor:
    """Return the advantages of ordered steps. Every tensor is (steps, ...), time first.

    `next_values` is the value of the state that each step reached: zero after a termination, the critic's estimate
    after a truncation. `ends` is true on an episode's last step, where credit stops flowing backwards.
    """
    advantages = rewards + gamma * next_values - values
    carry = gamma * lam * torch.logical_not(ends).to(advantages.dtype)
    for step in range(len(advantages) - 2, -1, -1):
        advantages[step] += carry[step] * advantages[step + 1]
    return advantages


def clipped_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return each action's negated clipped surrogate. It has no gradient once the ratio has moved `clip` its way."""
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, returns: Tensor) -> Tensor:
    """Return half the squared error of each value."""
    return 0.5 * (values - returns).square()


def approximate_kl(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Estimate KL(old || new), without bias and never below 0, from each action that the old policy drew."""
    log_ratio = log_probs - old_log_probs
    return log_ratio.expm1() - log_ratio


def categorical_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return KL(p || q) of whole distributions: (..., actions) twice -> (...)."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def entropy(log_probs: Tensor) -> Tensor:
    """Return the entropy in nats: (..., actions) -> (...)."""
    return -(log_probs.exp() * log_probs).sum(-1)


def log_barrier(log_probs: Tensor) -> Tensor:
    """Return KL(uniform || policy) (Agarwal et al. 2021): (..., actions) -> (...).

    Unlike entropy's, its gradient does not vanish for an action that is ruled out, which a new task may need.
    """
    return -log_probs.mean(-1) - math.log(log_probs.shape[-1])


def chosen(log_probs: Tensor, actions: Tensor) -> Tensor:
    """Return the entry of each action taken: (..., actions) and (...) -> (...)."""
    return log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


def epsilon_mixture(log_probs: Tensor, epsilon: float) -> Tensor:
    """Return the policy that acts uniformly with probability `epsilon`, and else by `log_probs` (..., actions).

    It is the policy that acted, so it belongs on both sides of PPO's ratio.
    """
    if epsilon == 0:
        return log_probs
    return torch.logaddexp(
        log_probs + math.log1p(-epsilon), log_probs.new_tensor(math.log(epsilon / log_probs.shape[-1]))
    )


def sample(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """Draw from each distribution: (..., actions) -> (...). This is several times faster than `torch.multinomial`."""
    draws = torch.rand((*log_probs.shape[:-1], 1), generator=generator, device=log_probs.device)
    return (log_probs[..., :-1].exp().cumsum(-1) <= draws).sum(-1)


def linear_schedule(start: float, end: float, step: float, duration: float) -> float:
    """Go from `start` at step 0 to `end` at step `duration`, and stay there."""
    if step >= duration:
        return end
    return start + (end - start) * step / duration
