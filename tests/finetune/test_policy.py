import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config, PreTrainedModel

from pair_agent.agent.local import LocalGenerator
from pair_agent.finetune import run
from pair_agent.finetune.config import PpoConfig, SftConfig
from pair_agent.finetune.policy import Policy
from pair_agent.runs import load_checkpoint, save_checkpoint
from tests.finetune.test_run import launch


@pytest.fixture(scope="module")
def sighted(tmp_path_factory, untrained):
    """A Gemma 3 with a vision tower."""
    folder, tokenizer = tmp_path_factory.mktemp("sighted"), AutoTokenizer.from_pretrained(untrained)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 8}
    vision = sizes | {"image_size": 16, "patch_size": 8}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_every_weight_that_learns_gets_a_gradient_from_text(sighted, lora_rank, tmp_path):
    """Several processes wait for the gradient of each one."""
    policy = Policy.load(sighted, SftConfig(lora_rank=lora_rank))
    policy.model(input_ids=torch.arange(6, 12)[None]).logits.sum().backward()
    assert len(policy.trainable) > 10
    assert [name for name, weight in policy.trainable.items() if weight.grad is None] == []
    assert not any("vision" in name and "lora" in name for name, _ in policy.model.named_parameters())
    policy.save(tmp_path)
    assert Policy.load(str(tmp_path), SftConfig(lora_rank=lora_rank)).trainable.keys() == policy.trainable.keys()


def test_a_stored_run_with_lora_in_the_tower_resumes(sighted, settings, history, tmp_path, monkeypatch):
    config = settings(model=sighted, lora_rank=2, episodes=16, check_episodes=2, test_episodes=2)
    stages = run.Stages
    with monkeypatch.context() as patch:
        patch.setattr(run, "Stages", lambda *given, text_only: stages(*given, text_only=False))
        run.ppo(tmp_path, config)
    state = load_checkpoint(tmp_path / run.CHECKPOINT)
    assert any("vision" in name for name in state["policy"])
    save_checkpoint(tmp_path / run.CHECKPOINT, {key: state[key] for key in state.keys() - {"worst", "text_only"}})
    for episodes in (32, 48):
        run.ppo(tmp_path, PpoConfig(episodes=episodes), resume=True)
    assert len(history(tmp_path)) == 4


def test_no_kernel_is_fetched_from_the_hub(untrained, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, wanted, *rest, **more: asked.append(wanted))
    Policy.load(untrained, SftConfig())
    LocalGenerator(untrained)
    assert asked == [False, False]


@pytest.mark.slow
def test_two_processes_tune_a_model_that_has_a_vision_tower(sighted, settings, shop_logs, history, tmp_path):
    sizes = {"episodes": 32, "check_episodes": 3, "test_episodes": 3}
    settings(model=sighted, lora_rank=2, logs=[str(shop_logs)], sft_epochs=0.2, **sizes).save(tmp_path / "recipe.yaml")
    launch("ppo", "--config", tmp_path / "recipe.yaml", "-o", tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["processes"] == 2
    assert history(tmp_path / "run")[1]["kl"] == pytest.approx(0, abs=1e-4)
