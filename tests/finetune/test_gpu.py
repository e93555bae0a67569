"""SFT and PPO on the default device, with no download. Without a GPU they run on the CPU, as a rehearsal."""

import pytest
import torch

from pair_agent.agent.local import LocalGenerator
from pair_agent.finetune.config import SftConfig
from pair_agent.finetune.run import ppo
from pair_agent.finetune.sft import sft
from pair_agent.processes import default_device

ORDER = [{"role": "user", "content": "A hot drink, please."}]
WAYS = pytest.mark.parametrize(
    "way",
    [{"lora_rank": 0}, {"lora_rank": 4, "bf16": True, "recompute": True, "accumulation": 2}],
    ids=["fp32", "bf16"],
)


@pytest.fixture
def devices():
    """The devices on which linear layers have run since the test began."""
    seen = set()

    def note(module, given):
        if isinstance(module, torch.nn.Linear) and module.in_features == 32:  # the policy's, and not the critic's
            seen.add(given[0].device.type)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield seen


def share_of_tea(folder, device):
    return sum("tea" in text for text in LocalGenerator(folder, device=device).generate(ORDER, 60, seed=0).texts) / 60


@WAYS
def test_sft_learns_on_the_device_and_its_result_runs_there_and_on_the_cpu(way, shop_logs, waiter, devices, tmp_path):
    sft(shop_logs, tmp_path, SftConfig(model=waiter, learning_rate=1e-2, **way))
    assert share_of_tea(tmp_path, None) > 0.85 > 0.7 > share_of_tea(waiter, None)
    assert devices == {default_device()}
    assert share_of_tea(tmp_path, "cpu") > 0.85


@WAYS
def test_ppo_learns_and_resumes_on_the_device(way, settings, history, devices, tmp_path):
    ppo(tmp_path, settings(episodes=64, **way))
    summary = ppo(tmp_path, settings(episodes=192, **way), resume=True)
    assert history(tmp_path)[1]["kl"] == pytest.approx(0, abs=1e-4)
    assert summary.success_after > summary.success_before + 0.25
    assert devices == {default_device()}
    assert share_of_tea(tmp_path / "policy", "cpu") > 0.7
