"""A new language model with a tokenizer of its own, small enough to learn from nothing in minutes on a CPU."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTTrainer

from pair_agent.agent.turns import template_tools
from pair_agent.dialogue import Dialogue
from pair_agent.finetune.chat import IGNORED
from pair_agent.finetune.config import PolicyOptions
from pair_agent.finetune.policy import Policy
from pair_agent.rl.shampoo import WhitenedAdamW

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
_RECALL_WEIGHT = 0.03
_RATE_MULTIPLIER = 7
"""Whitened matrices and the recall head learn at this multiple of the learning rate."""


def tiny_policy(dialogues: Iterable[Dialogue], config: PolicyOptions, width: int = 256, layers: int = 3) -> Policy:
    """Make a Llama with random weights. Its tokens are bytes and the dialogues' frequent words and short phrases."""
    tokenizer = _tokenizer(text for dialogue in dialogues for text in _texts(dialogue))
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


def _texts(dialogue: Dialogue) -> Iterator[str]:
    """Yield the texts that the model will read, with tools, calls and results as agent/tools.jinja writes them."""
    for tool in template_tools(dialogue.tools):
        yield json.dumps(tool["function"], ensure_ascii=False, separators=(",", ":"))
    for message in dialogue.messages:
        yield f"<tool_response>{message.content}</tool_response>" if message.role == "tool" else message.content
        for call in message.tool_calls:
            yield f'<tool_call>{{"name": "{call.name}", "arguments": {call.arguments}}}</tool_call>'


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


class TinyTrainer(SFTTrainer):
    """At each token of an agent turn, a second head must also tell which tokens the user has said so far.

    A pretrained model keeps track of what it was told. Imitating an agent that often forgets never teaches that, and
    PPO then has nothing to build on. The head is dropped after training.
    """

    def __init__(self, model: Any, args: Any, **given: Any) -> None:
        weights, rate = dict(model.named_parameters()), args.learning_rate
        matrices = [weights.pop(name) for name in list(weights) if name.endswith("proj.weight")]
        model.recall = nn.Linear(model.config.hidden_size, model.config.vocab_size, device=model.device)
        nn.init.normal_(model.recall.weight, std=0.004)
        nn.init.constant_(model.recall.bias, -4)
        groups: list[dict[str, Any]] = [
            {"params": list(weights.values())},
            {"params": matrices, "lr": _RATE_MULTIPLIER * rate, "whiten": True},
            {"params": list(model.recall.parameters()), "lr": _RATE_MULTIPLIER * rate},
        ]
        super().__init__(model, args, optimizers=(WhitenedAdamW(groups, rate, 0), None), **given)
        self._network = model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        del self._network.recall
        return output

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        ids, labels = inputs["input_ids"], inputs["labels"]
        network = self._network
        states: list[Tensor] = []
        with network.model.norm.register_forward_hook(lambda _, __, output: states.append(output)):
            loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if not model.training:
            return loss
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        # Where each token of the vocabulary first occurs outside the agent's turns: (rows, vocabulary).
        first = ids.new_full((len(ids), network.recall.out_features), ids.shape[1])
        first.scatter_reduce_(1, ids, places.masked_fill(labels != IGNORED, ids.shape[1]), "amin")
        rows, speaking = (labels[:, 1:] != IGNORED).nonzero().T
        logits = network.recall(states[0][rows, speaking].float())
        heard = first[rows] <= speaking[:, None]
        recall = functional.binary_cross_entropy_with_logits(logits, heard.float(), reduction="sum") / len(rows)
        return loss + _RECALL_WEIGHT * recall / self.args.gradient_accumulation_steps
