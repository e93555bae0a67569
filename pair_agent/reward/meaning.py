"""The meaning check: whether a reply is sound, given the last few messages.

Logs seldom show an agent acting against a refusal, contradicting a tool or insulting a user, so no model of one team's
logs can learn that these are wrong. This check is trained once, by `recipes/starter`, and added to every model.

It is a DeBERTa model of natural language inference with a LoRA adapter. Candidates share one pass: each attends to the
context and to itself, while the context attends only to itself. So a candidate's result does not depend on the others,
and the context is paid for once.
"""

import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from pair_agent.dialogue import Message
from pair_agent.logs.values import encodable
from pair_agent.reward.encoder import has_fast_bf16, loading, quiet
from pair_agent.reward.text import Floats, cut_middle
from pair_agent.starter import MEANING_ADAPTER

BACKBONE = "cross-encoder/nli-deberta-v3-xsmall"
_REVISION = "a150876415327c80daeff35ca6f68f5ed8cf5c24"
"""The adapter fits only these weights."""
CONTEXT_MESSAGES, CONTEXT_TOKENS, MESSAGE_TOKENS = 6, 256, 112
_ROW_CANDIDATE_TOKENS = 320
"""Attention costs the square of a row's length, so further candidates go into another row."""
_BATCH_TOKENS = {"cpu": 512}
_MARKUP = re.compile(r'["{}\[\]_*\s]+')
"""JSON's and Markdown's punctuation would take half of the tokens."""
_HIDDEN = -1e4
_PREPARING = threading.Lock()
"""Several rerankers may share one check, and the first to use it converts its weights."""


class Row(NamedTuple):
    """A row holds the tokens of one context and some of its candidates."""

    ids: list[int]
    positions: list[int]
    """Every candidate follows the context directly, but for its [CLS] token, which is at 0 as in pretraining."""
    segments: list[int]
    """The context is 0, and the candidates count from 1."""


class MeaningCheck(nn.Module):
    def __init__(self, backbone: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.backbone = backbone.eval().requires_grad_(False)
        self.tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # "[SEP]" in a message is only text
        self._cls, self._sep = tokenizer.encode("").ids
        self.head = nn.Linear(2 * backbone.config.hidden_size, 1)
        self._position_cache: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def load(cls, name: str | Path = BACKBONE, dtype: torch.dtype = torch.float16) -> Self:
        """Load a backbone by Hub name or folder. The head is still untrained."""
        revision = _REVISION if name == BACKBONE else "main"
        with loading(name):
            backbone = transformers.DebertaV2ForSequenceClassification.from_pretrained(
                name, dtype=dtype, revision=revision
            )
            tokenizer_file = transformers.utils.cached_file(name, "tokenizer.json", revision=revision)
            return cls(backbone, Tokenizer.from_file(str(tokenizer_file)))

    @classmethod
    def pretrained(cls, adapter_file: Path = MEANING_ADAPTER) -> Self:
        """Load the backbone by name, and merge into it the adapter that ships with the package."""
        check, adapter = cls.load(), load_file(adapter_file)
        check.head.load_state_dict({"weight": adapter["head.weight"], "bias": adapter["head.bias"]})
        for name, module in check.backbone.named_modules():
            if f"{name}.up" in adapter:
                module.weight.data += adapter[f"{name}.up"].float() @ adapter[f"{name}.down"].float()
        return check

    def save(self, folder: Path) -> None:
        """Save the backbone and the tokenizer. The head goes with the model's other weights."""
        with quiet():
            self.backbone.save_pretrained(folder)
        self.tokenizer.save(str(folder / "tokenizer.json"))

    @torch.inference_mode()
    def logits(self, requests: Sequence[tuple[Sequence[Message], Sequence[Message]]]) -> list[Floats]:
        """Return the logit that each candidate is sound, for each pair of a prefix and its candidates."""
        with _PREPARING:
            self._prepare_for_inference()
        rows = [row for prefix, candidates in requests for row in self.rows(prefix, candidates)]
        by_row: list[Floats] = [np.empty(0)] * len(rows)
        for batch in _batches(rows, _BATCH_TOKENS.get(self.backbone.device.type, 16_384)):
            logits = self([rows[index] for index in batch]).split([rows[index].segments[-1] for index in batch])
            for index, values in zip(batch, logits, strict=True):
                by_row[index] = values.cpu().numpy()
        ends = np.cumsum([len(candidates) for _, candidates in requests], dtype=int)
        return np.split(np.concatenate([np.empty(0), *by_row]), ends)[:-1]

    def rows(self, prefix: Sequence[Message], candidates: Sequence[Message]) -> list[Row]:
        """Tokenise the newest messages that fit, and put the candidates after them in as few rows as need be."""
        context: list[int] = []
        for message in reversed(prefix[-CONTEXT_MESSAGES:]):
            tokens = [] if message.role == "system" else self._tokens(message, f"{message.role.title()}: ")
            if len(context) + len(tokens) > CONTEXT_TOKENS:
                break
            context = tokens + context
        context = [self._cls, *context, self._sep]

        rows: list[Row] = []
        for candidate in candidates:
            tokens = [self._cls, *self._tokens(candidate), self._sep]
            if not rows or len(rows[-1].ids) + len(tokens) > len(context) + _ROW_CANDIDATE_TOKENS:
                rows.append(Row(list(context), list(range(len(context))), [0] * len(context)))
            row = rows[-1]
            row.ids.extend(tokens)
            row.positions.extend([0, *range(len(context), len(context) + len(tokens) - 1)])
            row.segments.extend([row.segments[-1] + 1] * len(tokens))
        return rows

    def _tokens(self, message: Message, speaker: str = "") -> list[int]:
        calls = [f"Call {call.name}: {call.arguments}" for call in message.tool_calls]
        text = cut_middle(" ".join([message.content, *calls]), 12 * MESSAGE_TOKENS)
        text = _MARKUP.sub(" ", encodable(text)).replace(" :", ":").replace(" ,", ",").strip()
        ids = self.tokenizer.encode(speaker + text, add_special_tokens=False).ids
        return ids if len(ids) <= MESSAGE_TOKENS else ids[: MESSAGE_TOKENS // 2] + ids[-MESSAGE_TOKENS // 2 :]

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """Return the logits of all the rows' candidates, in order."""
        width = _round_up(max(len(row.ids) for row in rows))
        padded = [
            [part + [pad] * (width - len(part)) for part, pad in zip(row, (0, 0, -1), strict=True)] for row in rows
        ]
        ids, positions, segments = torch.tensor(padded, device=self.backbone.device).unbind(1)
        states = self._encode(ids, positions, segments)

        row_of, place = ((positions == 0) & (segments > 0)).nonzero().T
        own_tokens = (segments[row_of] == segments[row_of, place, None]).float()
        means = torch.einsum("kn,knd->kd", own_tokens / own_tokens.sum(1, keepdim=True), states[row_of].float())
        firsts = states[row_of, place]
        # The pretrained head's own view, that a contradiction is unsound, gives training a start.
        inference = self.backbone.classifier(self.backbone.pooler(firsts[:, None])).float()
        consistent = inference[:, 1:].mean(1) - inference[:, 0]
        return self.head(torch.cat([firsts.float(), means], 1))[:, 0].float() + 0.2 * consistent

    def _encode(self, ids: Tensor, positions: Tensor, segments: Tensor) -> Tensor:
        """Run DeBERTa's own modules, with our mask and positions: (rows, tokens, size).

        Its forward pass would project all 512 relative positions again for every layer and call, which takes longer
        than a short row does.
        """
        config, encoder = self.backbone.config, self.backbone.deberta.encoder
        reach, span = _round_up(int(positions.max())), config.position_buckets
        distances = torch.arange(-reach, reach + 1, device=ids.device)
        buckets = make_log_bucket_position(distances, span, config.max_position_embeddings).long() + span
        used = slice(int(buckets[0]), int(buckets[-1]) + 1)
        relative = (buckets - used.start)[positions[:, :, None] - positions[:, None] + reach]
        relative = relative[:, None].expand(-1, config.num_attention_heads, -1, -1)
        visible = (segments[:, :, None] == segments[:, None]) | (segments[:, None] == 0)

        embeddings = self.backbone.deberta.embeddings
        states = embeddings.LayerNorm(embeddings.word_embeddings(ids).to(embeddings.LayerNorm.weight.dtype))
        mask = torch.where(visible, 0, _HIDDEN)[:, None].to(states.dtype)
        scale = (3 * config.hidden_size / config.num_attention_heads) ** -0.5
        for number, layer in enumerate(encoder.layer):
            attention = layer.attention.self
            projections = (attention.query_proj, attention.key_proj, attention.value_proj)
            queries, keys, values = (self._split_heads(project(states)) for project in projections)
            if self._position_cache:
                position_queries, position_keys = (part[:, used] for part in self._position_cache[number])
            else:
                position_queries, position_keys = self._project_positions(attention, used)
            scores = queries @ keys.mT
            scores += (queries @ position_keys.mT).gather(-1, relative)
            scores += (position_queries @ keys.mT).gather(-2, relative)
            weights = functional.softmax(mask.to(scores.dtype).add(scores, alpha=scale), -1)
            states = layer.attention.output((weights @ values).transpose(1, 2).flatten(2), states)
            states = layer.output(layer.intermediate(states), states)
        return states

    def _project_positions(self, attention: nn.Module, used: slice) -> tuple[Tensor, Tensor]:
        table = self.backbone.deberta.encoder.get_rel_embedding()[used]
        queries, keys = (self._split_heads(attention.get_submodule(name)(table)) for name in ("query_proj", "key_proj"))
        return queries, keys

    def _split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (self.backbone.config.num_attention_heads, -1)).transpose(-2, -3).contiguous()

    def _prepare_for_inference(self) -> None:
        """Once on each device, choose its fastest precision and project the positions."""
        device = self.backbone.device
        if not self._position_cache or self._position_cache[0][0].device != device:
            words = self.backbone.deberta.embeddings.word_embeddings  # they are only looked up, and so stay small
            for weight in self.backbone.parameters():
                if weight is not words.weight:
                    weight.data = weight.to(torch.bfloat16 if has_fast_bf16(device) else torch.float32)
            layers = self.backbone.deberta.encoder.layer
            self._position_cache = [self._project_positions(layer.attention.self, slice(None)) for layer in layers]


def _round_up(length: int) -> int:
    """A CPU compiles a kernel for each new shape, so shapes are kept few."""
    return -(-length // 16) * 16


def _batches(rows: Sequence[Row], tokens: int) -> Iterator[list[int]]:
    """Group rows of similar length, so that each batch has about this many tokens."""
    batch: list[int] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index].ids)):
        if batch and (len(batch) + 1) * len(rows[index].ids) > tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
