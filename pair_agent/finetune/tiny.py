"""A new language model, with a tokenizer of its own, small enough to train on a CPU in minutes."""

from collections.abc import Iterable
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from pair_agent.dialogue import Dialogue
from pair_agent.finetune.config import PolicyOptions
from pair_agent.finetune.policy import Policy

_VOCABULARY, _TOKEN_BYTES = 2048, 16
_APART = r" ?\p{N}+| \p{Lu}\p{L}+|[^\p{L}\p{N}\s']+"
"""Numbers, names and punctuation join no other word in a token, so that they can be copied."""
_PAD, _END = "<|pad|>", "<|end|>"
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def tiny_policy(dialogues: Iterable[Dialogue], config: PolicyOptions, width: int = 256, layers: int = 3) -> Policy:
    """A Llama with random weights, whose tokens are bytes and the dialogues' frequent words and short phrases."""
    tokenizer = _tokenizer(message.text for dialogue in dialogues for message in dialogue.messages)
    torch.manual_seed(config.seed)
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": width * 7 // 4,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "max_position_embeddings": config.max_tokens,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    model = LlamaForCausalLM(LlamaConfig(**shape))
    _prepare_to_recall(model.model)
    return Policy(model, tokenizer, config)


@torch.no_grad()
def _prepare_to_recall(model: Any) -> None:
    """Start with the parts that repeating a name or a date needs. From the usual start, minutes never find them."""
    # Words that are used alike, such as cities, must stay distinct while they learn what they share.
    model.embed_tokens.weight.normal_(std=0.15)
    model.norm.weight.fill_(6 / model.config.hidden_size**0.5)
    # Two heads look one and two tokens back, by their rotary biases, so that "from Oslo" differs from "to Oslo".
    first, last = model.layers[0].self_attn, model.layers[-1].self_attn
    speeds = model.rotary_emb.inv_freq
    size = 3 * first.head_dim**0.25 * speeds.sqrt()
    queries, keys = (layer.bias.view(-1, 2, len(speeds)) for layer in (first.q_proj, first.k_proj))
    for head, back in enumerate((1, 2)):
        keys[head, 0], queries[head] = size, size * torch.stack([(back * speeds).cos(), -(back * speeds).sin()])
    # Later attention passes on whatever it looks at, so only where to look is left to learn. At first the middle
    # layers look everywhere alike, and so sum the dialogue up.
    for layer in model.layers[1:-1]:
        layer.self_attn.q_proj.weight.mul_(0.1)
    for attention, gain in [*((layer.self_attn, 1) for layer in model.layers[1:-1]), (last, 0.7)]:
        for projection in (attention.v_proj, attention.o_proj):
            torch.nn.init.eye_(projection.weight).mul_(gain)


def _tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    # With the space, a word is the same token at the start of a message as inside one.
    tokenizer.normalizer, tokenizer.decoder = normalizers.Prepend(" "), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_APART), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY,
        min_frequency=2,
        max_token_length=_TOKEN_BYTES,
        special_tokens=[_PAD, _END, *_ROLES],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=_PAD, eos_token=_END, chat_template=_TEMPLATE)
