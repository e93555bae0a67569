import torch

from pair_agent.rl.shampoo import WhitenedAdamW


def test_whitening_solves_a_badly_conditioned_problem_sooner_than_adamw():
    def final_loss(whiten):
        torch.manual_seed(0)
        mix = torch.linalg.qr(torch.randn(16, 16)).Q * torch.logspace(0, -1.5, 16)
        goal, weights = 0.3 * torch.randn(16, 32), torch.zeros(16, 32, requires_grad=True)
        optimiser = WhitenedAdamW([{"params": [weights], "whiten": whiten}], 0.05 if whiten else 0.01, 0)
        for _ in range(100):
            optimiser.zero_grad()
            (mix.T @ (weights - goal)).square().sum().backward()
            optimiser.step()
        return (weights - goal).square().mean().item()

    assert final_loss(True) < final_loss(False) / 3
