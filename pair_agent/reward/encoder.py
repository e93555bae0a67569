"""Any Hugging Face encoder, as a function from texts to vectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from xxhash import xxh3_64

from pair_agent.errors import PairError
from pair_agent.reward.texts import Kind, Text, Vectors

CHUNK_TOKENS = 128
"""Attention costs the square of a length, and sentence encoders were trained on short texts."""
_POOLING_VERSION = 1
"""Raise it with any change to how a text becomes a vector, or caches would serve the old ones."""
_CHARACTERS_PER_TOKEN = 12
"""Above any tokenizer's average, so that a huge text can be cut before it is tokenised."""


class TextEncoder(nn.Module):
    """The mean of a text's token states in the first layer, which has its words, and the last, which has its sense.

    A text over its budget keeps both ends, and is read in chunks.
    """

    def __init__(self, backbone: Any, tokenizer: Any, budgets: dict[Kind, int]) -> None:
        super().__init__()
        self.backbone, self.tokenizer, self.budgets = backbone.eval().requires_grad_(False), tokenizer, budgets
        self.size: int = backbone.config.hidden_size
        # A private copy that is never reconfigured, so that threads can share it.
        self._tokens = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokens.no_truncation()
        self._tokens.no_padding()
        self._tokens.encode_special_tokens = True  # "[SEP]" in a message is only text
        probe = self._tokens.encode("a")
        inside = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        self._before, self._after = probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]
        positions = getattr(backbone.config, "max_position_embeddings", CHUNK_TOKENS) - 2  # RoBERTa reserves two
        self._chunk = min(CHUNK_TOKENS, positions - len(self._before + self._after))

    @classmethod
    def load(cls, name: str | Path, budgets: dict[Kind, int], layers: int = 0, complete: bool = False) -> "TextEncoder":
        """Load by Hub name or folder, keeping the first `layers` or all. `complete` demands even unused weights."""
        try:
            with _quiet():
                config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
                if 0 < layers < config.num_hidden_layers:
                    config.num_hidden_layers = layers
                    if getattr(config, "layer_types", None):
                        config.layer_types = config.layer_types[:layers]
                known = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
                loader: Any = transformers.AutoModelForTextEncoding if known else transformers.AutoModel
                backbone, report = loader.from_pretrained(
                    name, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
                )
                encoder = cls(backbone, transformers.AutoTokenizer.from_pretrained(name), budgets)
        except Exception as error:  # transformers, the Hub client and safetensors each raise their own kinds
            raise PairError(f"Cannot load the encoder {str(name)!r}: {str(error).partition(chr(10))[0]}") from None
        if missing := [key for key in report["missing_keys"] if complete or "pooler" not in key]:
            raise PairError(f"The encoder {str(name)!r} lacks {len(missing)} weights, such as {min(missing)}.")
        return encoder

    def save(self, folder: Path) -> None:
        with _quiet():
            self.backbone.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def fingerprint(self) -> str:
        """A hash of all that decides a vector, so that a changed model under an old name cannot meet stale vectors."""
        digest = xxh3_64(repr((_POOLING_VERSION, self._tokens.to_str(), self.budgets, self._chunk)).encode())
        for name, weight in self.backbone.state_dict().items():
            if "pooler" not in name:  # unused, and random where the checkpoint has none
                digest.update(weight.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def token_ids(self, texts: Sequence[Text]) -> list[list[int]]:
        budgets = [self.budgets[text.kind] for text in texts]
        strings = [text.string for text in texts]
        for index, (string, budget) in enumerate(zip(strings, budgets, strict=True)):
            if len(string) > 2 * (reach := budget * _CHARACTERS_PER_TOKEN // 2):
                strings[index] = f"{string[:reach]} {string[-reach:]}"
        rows = [row.ids for row in self._tokens.encode_batch_fast(strings, add_special_tokens=False)]
        return [
            ids if len(ids) <= budget else ids[: budget // 2] + ids[-(budget // 2) :]
            for ids, budget in zip(rows, budgets, strict=True)
        ]

    def forward(self, texts: Sequence[Text]) -> Tensor:
        """(texts, size), in fp32."""
        chunks = [
            (row, self._before + ids[start : start + self._chunk] + self._after)
            for row, ids in enumerate(self.token_ids(texts))
            for start in range(0, max(len(ids), 1), self._chunk)
        ]
        device = self.backbone.device
        sums = torch.zeros(len(texts), 2, self.size, device=device)
        for batch in _by_length([chunk for chunk in chunks if chunk[1]], 1024 if device.type == "cpu" else 32768):
            rows = torch.tensor([row for row, _ in batch], device=device)
            lengths = torch.tensor([len(ids) for _, ids in batch], device=device)[:, None]
            width, pad = len(batch[-1][1]), self.tokenizer.pad_token_id or 0
            ids = torch.tensor([ids + [pad] * (width - len(ids)) for _, ids in batch], device=device)
            mask = torch.arange(width, device=device) < lengths
            with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bf16(device)):
                states = self.backbone(
                    input_ids=ids, attention_mask=mask.long(), output_hidden_states=True
                ).hidden_states
            sums.index_add_(0, rows, torch.cat([mask[:, None].float() @ states[layer].float() for layer in (1, -1)], 1))
        return functional.layer_norm(sums, (self.size,)).mean(1)

    @torch.no_grad()
    def vectors(self, texts: Sequence[Text]) -> Vectors:
        """Rounded to fp16, as caches hold them, so that a cached vector equals a fresh one."""
        return self(texts).half().cpu().numpy()


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _by_length(chunks: list[tuple[int, list[int]]], tokens: int) -> Iterator[list[tuple[int, list[int]]]]:
    """Batches of up to `tokens`, cut early where padding would cost more than another call."""
    batch: list[tuple[int, list[int]]] = []
    real = 0
    for chunk in sorted(chunks, key=lambda chunk: len(chunk[1])):
        padded = len(batch) * len(chunk[1])
        if padded > tokens or padded - real > tokens // 16:
            yield batch
            batch, real = [], 0
        batch.append(chunk)
        real += len(chunk[1])
    if batch:
        yield batch


@contextmanager
def _quiet() -> Iterator[None]:
    """Dropping layers is deliberate, so hide the report of unused weights; and restore the caller's settings."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
