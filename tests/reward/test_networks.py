import random

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from pair_agent import PairError, TrainConfig
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.text import Text
from tests.reward.conftest import ASKED, RECIPES, REPLIES

COLOURS = ["red", "green", "blue", "black"]


def shop(count):
    """The right reply depends on the prefix: it names the customer's colour."""
    rng = random.Random(0)
    return [
        {"id": n, "messages": [*wish(colour, n), {"role": "assistant", "content": f"one in {colour}"}]}
        for n, colour in enumerate(rng.choices(COLOURS, k=count))
    ]


def wish(colour, number=0):
    return [{"role": "user", "content": f"{number} {colour}"}]


def changed(reranker, original, folder="encoder"):
    before, after = (
        load_file(f"{original}/model.safetensors"),
        load_file(reranker.folder / folder / "model.safetensors"),
    )
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("path", sorted(RECIPES.glob("train_*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_opens_with_its_command_and_loads(path):
    assert path.read_text().startswith("# pair train")
    assert TrainConfig.load(path) != TrainConfig()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lora", {}),
        ("full", {}),
        ("attention", {}),
        ("flat", {"encoder_learning_rate": 0.01}),
        ("flat", {"encoder_learning_rate": 0.01, "fusion": "cross-attention", "separate_encoders": True}),
        ("cross", {"encoder_learning_rate": 0.005, "epochs": 12}),
    ],
)
def test_each_architecture_learns_a_reply_that_depends_on_the_prefix(trained, recipe, name, changes):
    reranker = trained(shop(300), recipe(name, **{"expert": True, "epochs": 4, "batch_actions": 12} | changes))
    replies = [f"one in {colour}" for colour in COLOURS]
    requests = [(wish(colour, 7), replies) for colour in COLOURS] + [([], ["", "word " * 900]), (ASKED * 90, replies)]
    together = reranker.score_many(requests)
    assert np.argmax(together[:4], 1).tolist() == [0, 1, 2, 3]
    alone = [reranker.score(messages, [reply])[0] for messages, replies in requests for reply in replies]
    assert np.abs(np.concatenate(together) - alone).max() < 0.03 * np.std(alone)


@pytest.mark.parametrize("name", ["flat", "cross"])
def test_one_text_keeps_the_newest_turns_and_the_end_of_a_long_reply(trained, recipe, name):
    reranker = trained(shop(20), recipe(name, expert=True, epochs=1, history_tokens=32))
    middle, long = ASKED * 20, "word " * 2000

    def score(messages):
        return reranker.score(messages, ["one in red"])

    assert score(wish("red") + middle) == score(wish("blue") + middle)
    assert score(middle + wish("red")) != score(middle + wish("blue"))
    assert len(set(reranker.score(middle, [long + "red", long + "blue"]))) == 2


def test_attention_sees_nothing_after_its_prefix(trained, recipe, desk):
    logs = desk(120)
    reranker = trained(logs, recipe("attention"))
    reranker.model.calibration = reranker.model.calibration.model_copy(update={"trust": 1.0})
    requests = [(logs[0]["messages"][:end], REPLIES) for end in (1, 3, 5)]
    assert np.allclose(reranker.score_many(requests), [reranker.score(*request) for request in requests], atol=1e-4)
    before = reranker.score(*requests[1])
    torch.nn.init.zeros_(reranker.model.network.attention.value.weight)
    assert reranker.score(*requests[1]) != before


def test_frozen_lora_and_full_change_nothing_the_matrices_and_all(trained, recipe, quick, desk, tiny_encoder):
    logs = desk(40)
    assert not changed(trained(logs, quick(), "frozen"), tiny_encoder)
    by_lora = changed(trained(logs, recipe("lora", tuning_share=1), "lora"), tiny_encoder)
    assert len(by_lora) == 6
    assert all(name.startswith("encoder.layer") and name.endswith(".weight") for name in by_lora)
    full = trained(logs, recipe("full", tuning_share=1), "full")
    for folder in ("encoder", "action_encoder"):
        assert changed(full, tiny_encoder, folder) > by_lora | {"embeddings.word_embeddings.weight"}
    assert changed(full, full.folder / "encoder", "action_encoder")


def test_a_separate_encoder_reads_only_the_candidates(trained, recipe, desk):
    encoder = (reranker := trained(desk(20), recipe("full", epochs=1))).model.encoder
    read, first_token = {"backbone": [], "action_backbone": []}, encoder.tokenizer.cls_token_id
    for side, rows in read.items():
        words = getattr(encoder, side).get_input_embeddings()
        words.register_forward_pre_hook(lambda _, ids, rows=rows: rows.extend(ids[0][ids[0] == first_token]))
    reranker.score(ASKED, REPLIES)
    assert [len(rows) for rows in read.values()] == [1, 3]


def test_tuning_encodes_each_message_once_a_step(trained, recipe, desk, monkeypatch):
    passes, forward = [], TextEncoder.forward

    def spy(self, texts, of_actions=False):
        vectors = forward(self, texts, of_actions)
        passes.extend([[tuple(ids) for ids in texts]] if vectors.requires_grad else [])
        return vectors

    monkeypatch.setattr(TextEncoder, "forward", spy)
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"message {n // 2} of {n % 2}"} for n in range(40)]
    trained([{"messages": messages}], recipe("lora", expert=True, epochs=1, tuning_share=1))
    [texts] = passes
    assert 40 <= len(set(texts)) <= len(texts) <= 40 + 8 + 20  # the dialogue, junk, and swapped values


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_tunes_the_encoder_and_keeps_fp32_weights(trained, recipe, tiny_encoder, precision):
    low, full = (
        trained(shop(150), recipe("lora", expert=True, tuning_share=1, precision=kind, batch_actions=12), kind)
        for kind in (precision, "fp32")
    )
    assert changed(low, tiny_encoder)
    assert changed(low, full.folder / "encoder")
    assert {weight.dtype for weight in low.model.parameters()} == {torch.float32}
    fits = [[row.fit for row in model.details(wish("red"), ["one in red", "", "blue"])] for model in (low, full)]
    assert fits[0] == pytest.approx(fits[1], abs=0.15)


def test_accumulation_takes_several_batches_for_a_step(trained, quick, desk, steps):
    trained(desk(80), quick(epochs=1, accumulate=4))
    assert {len(step) for step in steps[:-1]} == {4}
    dialogues = np.concatenate([spec.dialogues for step in steps for spec in step])
    assert sorted(dialogues) == steps[0][0].sampler.dialogues.tolist()


@pytest.mark.parametrize("family", ["roberta", "modernbert", "deberta-v2"])
@pytest.mark.parametrize("name", ["lora", "cross"])
def test_other_backbones_are_tuned_and_saved(tmp_path, trained, recipe, tiny_encoder, family, name):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(family, vocab_size=30522, pad_token_id=0, type_vocab_size=1, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / family)
    transformers.AutoTokenizer.from_pretrained(tiny_encoder).save_pretrained(tmp_path / family)
    reranker = trained(shop(20), recipe(name, encoder=str(tmp_path / family), expert=True, epochs=1, tuning_share=1))
    assert changed(reranker, tmp_path / family)
    assert len(set(reranker.score(ASKED * 200, REPLIES))) == 3


def test_a_pair_is_framed_as_its_tokenizer_would(tiny_encoder):
    encoder = TextEncoder.load(tiny_encoder, {"message": 16})
    ours = encoder.with_special_tokens(*encoder.token_ids([Text("message", "good morning"), Text("message", "hello")]))
    theirs = encoder.tokenizer("good morning", "hello")
    assert (ours.ids.tolist(), ours.second) == (theirs["input_ids"], theirs["token_type_ids"].index(1))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"separate_encoders": True}, "needs --tuning"),
        ({"architecture": "cross", "fusion": "cross-attention"}, "cross-encoder"),
        ({"replay": "old.jsonl"}, "--from"),
    ],
)
def test_options_that_would_do_nothing_are_refused(settings, cause):
    with pytest.raises(PairError, match=cause):
        TrainConfig(**settings)
