import inspect

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, LlamaConfig, MistralConfig
from trl import GRPOTrainer

from pair_agent.finetune.trainer import PpoTrainer
from pair_agent.rl.ppo import approximate_kl, chosen, clipped_loss

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "initializer_range": 0.3}
GROUPED = SIZES | {"intermediate_size": 16, "num_key_value_heads": 1, "attention_dropout": 0.5}
ARCHITECTURES = {
    "rotary": lambda size: LlamaConfig(vocab_size=size, **GROUPED),
    "absolute positions": lambda size: GPT2Config(vocab_size=size, bos_token_id=1, eos_token_id=1, **SIZES),
    "sliding window": lambda size: MistralConfig(vocab_size=size, sliding_window=8, **GROUPED),
}


def prepared(learner, folder):
    trainer = PpoTrainer(learner, folder)
    trainer.current_gradient_accumulation_steps = learner.config.accumulation
    batch = trainer._generate_and_score_completions(None)
    trainer.add_log_probs([batch])
    return trainer, batch


def present_log_probs(learner, batch):
    """By the model's plain forward pass, and nothing of TRL's."""
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    logits = learner.policy.model(input_ids=ids).logits[:, :-1]
    return chosen((logits / learner.config.temperature).log_softmax(-1), ids[:, 1:])


def shake(learner, scale):
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in learner.policy.trainable.values():
            weight += scale * torch.randn_like(weight)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_ratio_is_1_and_the_kl_0_before_the_first_update(architecture, learner, untrained, tmp_path):
    """With dropout, a temperature, and random tokens that would not survive being decoded and tokenised again."""
    tokenizer = AutoTokenizer.from_pretrained(untrained)
    model = AutoModelForCausalLM.from_config(ARCHITECTURES[architecture](len(tokenizer)))
    model.generation_config.eos_token_id = list(range(1, 60))  # for replies of many lengths
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    made = learner(model=str(tmp_path / "model"), env="flights", temperature=0.7, max_turns=3, lora_rank=2)
    _, batch = prepared(made, tmp_path)

    sampled = batch["tool_mask"].bool()
    assert made.policy.model.training and len(set(sampled.sum(1).tolist())) > 3
    for other in (present_log_probs(made, batch), batch["ref_per_token_logps"]):
        torch.testing.assert_close(other[sampled], batch["old_per_token_logps"][sampled], atol=1e-4, rtol=0)
    assert made.metrics["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("kl_weight", [0, 0.5])
def test_trls_clipped_loss_has_the_gradients_of_ours(kl_weight, learner, tmp_path):
    made = learner(step_episodes=16, temperature=0.8, kl_weight=kl_weight)
    trainer, batch = prepared(made, tmp_path)
    shake(made, 0.05)
    sampled, weights = batch["tool_mask"].bool(), list(made.policy.trainable.values())
    new, old = present_log_probs(made, batch)[sampled], batch["old_per_token_logps"][sampled]
    ratio = (new - old).exp()
    assert 0.1 < ((ratio - 1).abs() > 0.2).float().mean() < 0.9  # so the clip acts on some tokens, and not on all

    ours = clipped_loss(new, old, batch["advantages"][sampled], made.config.clip)
    ours = ours + kl_weight * ratio * approximate_kl(batch["ref_per_token_logps"][sampled], new)
    theirs = trainer.compute_loss(made.policy.model, batch)
    torch.testing.assert_close(torch.autograd.grad(theirs, weights), torch.autograd.grad(ours.mean(), weights))


def test_in_bf16_a_single_step_needs_no_old_log_probabilities(learner, tmp_path):
    made = learner(bf16=True, episodes=16, step_episodes=16, epochs=1, accumulation=2)
    assert "old_per_token_logps" not in prepared(made, tmp_path)[1]
    PpoTrainer(made, tmp_path).train()
    assert made.history[1]["clipped"] == 0 and made.history[1]["gradient_norm"] > 0


def test_the_reference_stays_the_starting_policy(learner, tmp_path):
    made = learner(lora_rank=2)
    shake(made, 0.5)
    shaken = made.policy.state_dict()
    _, batch = prepared(made, tmp_path)
    torch.testing.assert_close(made.policy.state_dict(), shaken)
    with made.policy.model.disable_adapter():
        start, sampled = present_log_probs(made, batch), batch["tool_mask"].bool()
    torch.testing.assert_close(batch["ref_per_token_logps"][sampled], start[sampled], atol=1e-4, rtol=0)
    assert made.metrics["kl"] > 0.01


def test_accumulation_and_recomputing_do_not_change_the_gradient_even_with_ewc(learner, shop, tmp_path):
    norms = []
    for changes in ({}, {"accumulation": 4, "recompute": True}, {"ewc_strength": 0}):
        one_step = {"episodes": 16, "step_episodes": 16, "epochs": 1, "fisher_episodes": 4, "ewc_strength": 300}
        made = learner(keep=[shop("CoffeeShop")], **one_step | changes)
        shake(made, 0.02)
        PpoTrainer(made, tmp_path).train()
        norms.append(made.history[1]["gradient_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
    assert norms[2] != pytest.approx(norms[0], rel=0.05)


def test_trls_private_methods_are_as_we_call_them():
    expected = {
        "_prepare_inputs": ["generation_batch"],
        "_generate_and_score_completions": ["inputs"],
        "_get_per_token_logps_and_entropies": ["model", "input_ids", "attention_mask", "logits_to_keep"],
    }
    for method, names in expected.items():
        parameters = list(inspect.signature(getattr(GRPOTrainer, method)).parameters.values())[1:]
        assert [each.name for each in parameters if each.default is each.empty] == names


def test_in_bf16_the_ratio_is_1_in_the_pass_that_learns(learner, untrained, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(untrained)
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), **GROUPED | {"hidden_size": 64, "initializer_range": 0.5})
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    made = learner(model=str(tmp_path / "model"), bf16=True, lora_rank=2, episodes=16, learning_rate=1e-30)
    errors = []

    class Watched(PpoTrainer):
        def compute_loss(self, model, inputs, **more):
            self.inputs = inputs
            return super().compute_loss(model, inputs, **more)

        def _get_per_token_logps_and_entropies(self, *given, **more):
            result = super()._get_per_token_logps_and_entropies(*given, **more)
            if torch.is_grad_enabled():
                errors.append(((result[0] - self.inputs["old_per_token_logps"]) * self.inputs["tool_mask"]).abs().max())
            return result

    Watched(made, tmp_path).train()
    assert len(errors) == 4 and max(errors) < 1e-5
    assert made.history[1]["kl"] == 0
