import torch

from pair_agent.grid.policy import Optimiser
from pair_agent.rl.modules import mlp


def test_it_equals_torchs_adam_with_a_rate_and_a_clip_for_each_network():
    ours, theirs = ([mlp([3, 5, 2], torch.Generator().manual_seed(seed)) for seed in (0, 1)] for _ in range(2))
    optimiser = Optimiser(ours, max_grad_norm=0.5)
    optimiser.set_learning_rates([0.01, 0.03])
    adams = [torch.optim.Adam(net.parameters(), rate, eps=1e-5) for net, rate in zip(theirs, (0.01, 0.03), strict=True)]

    def loss(networks, inputs):
        return 0.01 * networks[0](inputs).square().mean() + 100 * networks[1](inputs).square().mean()

    for inputs in torch.randn(5, 8, 3, generator=torch.Generator().manual_seed(2)):
        optimiser.step(loss(ours, inputs))
        loss(theirs, inputs).backward()
        for network, adam in zip(theirs, adams, strict=True):
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            adam.step()
            adam.zero_grad()
    torch.testing.assert_close([net.state_dict() for net in ours], [net.state_dict() for net in theirs])
