"""The values here are those of release 0.2.0. A change that moves them changes what a seed trains."""

import shutil
from pathlib import Path

import pytest

from pair_agent.finetune.config import PpoConfig, SftConfig
from pair_agent.finetune.run import ppo
from pair_agent.finetune.sft import sft

HERE = Path(__file__).parent
MODEL = str(HERE / "format_1" / "model")


def test_a_seed_gives_sft_the_same_losses_as_ever(shop_logs, tmp_path):
    losses = sft(shop_logs, tmp_path, SftConfig(model=MODEL, learning_rate=1e-2, epochs=0.5)).validation_losses
    assert [losses[index] for index in (0, 2, -1)] == pytest.approx([0.692905, 0.541779, 0.468418], rel=1e-3)


def test_a_seed_gives_ppo_the_same_losses_as_ever(shop, history, tmp_path):
    sizes = {"episodes": 32, "iteration_episodes": 16, "step_episodes": 8, "check_episodes": 2, "test_episodes": 2}
    policy = {"model": MODEL, "lora_rank": 2, "learning_rate": 3e-3, "reply_tokens": 6}
    ppo(tmp_path, PpoConfig(env=shop(), pair_weight=0, **sizes, **policy))
    expected = {"value_loss": 0.0563137, "kl": 0.0013965, "entropy": 0.735405, "gradient_norm": 0.205026}
    assert {name: history(tmp_path)[2][name] for name in expected} == pytest.approx(expected, rel=5e-3)


def test_a_checkpoint_of_format_1_goes_on_as_it_would_have(history, tmp_path, monkeypatch):
    shutil.copytree(HERE / "format_1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(HERE.parent / "reward" / "format_2", tmp_path / "pair")
    shutil.copy(HERE / "shops.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    earlier = history(tmp_path / "run")
    ppo("run", PpoConfig(episodes=48), resume=True)
    *kept, new = history(tmp_path / "run")
    assert kept == earlier
    expected = {"kl": -0.000517, "lambda": 0.298125, "value_loss": 0.192053, "gradient_norm": 1.5374}
    assert {name: new[name] for name in expected} == pytest.approx(expected, rel=2e-2)
