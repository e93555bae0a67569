"""Any Hugging Face encoder, as a function from texts to vectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Encoding, Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from xxhash import xxh3_64

from pair_agent.errors import PairError
from pair_agent.reward.backbone import Framed, States, token_states
from pair_agent.reward.batch import on
from pair_agent.reward.texts import Kind, Text, Tokens, Vectors

CHUNK_TOKENS = 128
"""Attention costs the square of a length, and sentence encoders were trained on short texts."""
_POOLING_VERSION = 1
"""Raise it with any change to how a text becomes a vector, or caches would serve the old ones."""
_CHARACTERS_PER_TOKEN = 12
"""Above any tokenizer's average, so that a huge text can be cut before it is tokenised."""
_OWN_CODE = {"trust_remote_code": False, "use_kernels": False}
"""By default transformers fetches compiled kernels from the Hub, and a model must load without a network."""


class TextEncoder(nn.Module):
    """The mean of a text's token states in the first layer, which has its words, and the last, which has its sense.

    A text over its budget keeps both ends, and is read in chunks.
    """

    def __init__(self, backbone: Any, tokenizer: Any, budgets: dict[Kind, int]) -> None:
        super().__init__()
        self.backbone, self.tokenizer, self.budgets = backbone.eval().requires_grad_(False), tokenizer, budgets
        self.action_backbone: Any = None
        """A second one for candidates, where the two were tuned apart."""
        self.precision: torch.dtype | None = None
        self.size: int = backbone.config.hidden_size
        # A private copy that is never reconfigured, so that threads can share it.
        self._tokens = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokens.no_truncation()
        self._tokens.no_padding()
        self._tokens.encode_special_tokens = True  # "[SEP]" in a message is only text
        typed = getattr(backbone.config, "type_vocab_size", 0) > 1
        self._frames = [_frame(self._tokens.encode("a", second), typed) for second in (None, "b")]
        self.positions: int = getattr(backbone.config, "max_position_embeddings", 514) - 2  # RoBERTa reserves two
        self._chunk = min(CHUNK_TOKENS, self.positions - sum(map(len, self._frames[0][0])))

    @property
    def compute_type(self) -> torch.dtype:
        """The precision that was asked for, or else bf16 where the hardware has it."""
        return self.precision or (torch.bfloat16 if has_fast_bf16(self.backbone.device) else torch.float32)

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
                    name, config=config, dtype=torch.float32, output_loading_info=True, **_OWN_CODE
                )
                encoder = cls(backbone, transformers.AutoTokenizer.from_pretrained(name), budgets)
        except Exception as error:  # transformers, the Hub client and safetensors each raise their own kinds
            raise PairError(f"Cannot load the encoder {str(name)!r}: {str(error).partition(chr(10))[0]}") from None
        if missing := [key for key in report["missing_keys"] if complete or "pooler" not in key]:
            raise PairError(f"The encoder {str(name)!r} lacks {len(missing)} weights, such as {min(missing)}.")
        return encoder

    def save(self, folder: Path, of_actions: bool = False) -> None:
        with _quiet():
            (self.action_backbone if of_actions else self.backbone).save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def fingerprint(self) -> str:
        """A hash of all that decides a vector, so that a changed model under an old name cannot meet stale vectors."""
        digest = xxh3_64(repr((_POOLING_VERSION, self._tokens.to_str(), self.budgets, self._chunk)).encode())
        if self.compute_type != torch.float32:
            digest.update(str(self.compute_type).encode())
        for name, weight in self.state_dict().items():
            if "pooler" not in name:  # unused, and random where the checkpoint has none
                digest.update(weight.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def token_ids(self, texts: Sequence[Text]) -> list[Tokens]:
        budgets = [self.budgets["message" if text.kind == "action" else text.kind] for text in texts]
        strings = [text.string for text in texts]
        for index, (string, budget) in enumerate(zip(strings, budgets, strict=True)):
            if len(string) > 2 * (reach := budget * _CHARACTERS_PER_TOKEN // 2):
                strings[index] = f"{string[:reach]} {string[-reach:]}"
        rows = self._tokens.encode_batch_fast(strings, add_special_tokens=False)
        return [both_ends(np.array(row.ids, np.int32), budget) for row, budget in zip(rows, budgets, strict=True)]

    def framed(self, *parts: Tokens) -> Framed:
        """One text or a pair, with the special tokens and segment types that the backbone knows."""
        marks, types = self._frames[len(parts) - 1]
        pieces = [marks[0], *(piece for pair in zip(parts, marks[1:], strict=True) for piece in pair)]
        return Framed(np.concatenate(pieces), sum(map(len, pieces[:3])) if types else None)

    def states(self, inputs: Sequence[Framed], of_actions: bool = False) -> Iterator[States]:
        backbone = self.action_backbone if of_actions and self.action_backbone else self.backbone
        return token_states(backbone, inputs, self.compute_type, self.tokenizer.pad_token_id or 0)

    def forward(self, texts: Sequence[Tokens], of_actions: bool = False) -> Tensor:
        """(texts, size), in fp32."""
        chunks = [
            (row, chunk)
            for row, ids in enumerate(texts)
            for start in range(0, max(len(ids), 1), self._chunk)
            if len((chunk := self.framed(ids[start : start + self._chunk])).ids)
        ]
        sums = [torch.zeros(len(texts), self.size, device=self.backbone.device) for _ in range(2)]
        owners = on(self.backbone.device, np.array([row for row, _ in chunks], int))
        for inputs, _, *layers in self.states([chunk for _, chunk in chunks], of_actions):
            sums = [total.index_add_(0, owners[inputs], x.float()) for total, x in zip(sums, layers, strict=True)]
        return functional.layer_norm(torch.stack(sums), (self.size,)).mean(0)

    @torch.no_grad()
    def vectors(self, texts: Sequence[Text]) -> Vectors:
        """Rounded to fp16, as caches hold them, so that a cached vector equals a fresh one."""
        vectors, offered = np.empty((len(texts), self.size), np.float16), np.array([t.kind == "action" for t in texts])
        for side in np.unique(offered):
            rows = np.flatnonzero(offered == side).tolist()
            vectors[rows] = self(self.token_ids([texts[row] for row in rows]), side).half().cpu().numpy()
        return vectors


def both_ends(ids: Tokens, budget: int) -> Tokens:
    return ids if len(ids) <= budget else np.concatenate([ids[: budget // 2], ids[-(budget // 2) :]])


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _frame(probe: Encoding, typed: bool) -> tuple[list[Tokens], bool]:
    """The special tokens before, between and after a probe's texts, and whether its second text has another type."""
    marks: list[list[int]] = [[] for _ in range(probe.n_sequences + 1)]
    passed = 0
    for token, sequence in zip(probe.ids, probe.sequence_ids, strict=True):
        if sequence is None:
            marks[passed].append(token)
        else:
            passed = sequence + 1
    return [np.array(mark, np.int32) for mark in marks], typed and any(probe.type_ids)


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
