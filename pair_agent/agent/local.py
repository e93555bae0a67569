"""Candidates from a transformers model in this process."""

import copy
import random
import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from pair_agent.agent.attention_cache import attends_to_all, make_room
from pair_agent.agent.generator import Draw, as_chat
from pair_agent.agent.language_model import load_language_model
from pair_agent.agent.templates import defuser, for_template, read_reply
from pair_agent.config import Config
from pair_agent.errors import PairError
from pair_agent.logs.records import Record
from pair_agent.processes import Processes

_BATCH_ROWS, _BATCH_TOKENS = 64, 16_384
"""Samples drawn at once, and their prompts' tokens: each token holds its keys and values in memory."""
_PLAIN_DECODING = {"use_cache": True, "cache_implementation": None, "num_beams": 1, "num_return_sequences": 1}


class Sampling(Config):
    temperature: NonNegativeFloat = 1.0
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: NonNegativeInt = 0
    max_tokens: PositiveInt = 256
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    stop: str | list[str] | None = None
    tools: list[Record] | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))


class LocalGenerator:
    """Threads may share one, and take turns. A prompt is read once for all its samples, and a preamble just once.

    `model` is a Hub name or a folder, of a whole model or of a peft adapter. `preamble` goes before every
    conversation. A `seed` here fixes the whole series of calls, and one given to a call fixes that call.
    """

    def __init__(
        self,
        model: str | Path,
        adapter: str | Path | None = None,
        device: str | None = None,
        preamble: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        self.name, self._preamble = str(model), as_chat(preamble) if preamble else []
        self._seeds = random.Random(Sampling(**options).seed)
        self.options: Record = options | {"seed": None}
        self._lock = threading.Lock()
        place = Processes.single(device).device
        self.model, self.tokenizer = load_language_model(model, adapter, "float32" if place.type == "cpu" else "auto")
        self.model.to(place).eval().generation_config.update(**_PLAIN_DECODING)
        self._defused = defuser(self.tokenizer)
        ends = self.model.generation_config.eos_token_id
        self._ends = sorted({*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None})
        self._pad = self._ends[0] if self._ends else 0
        self._context: int = getattr(self.model.config.get_text_config(), "max_position_embeddings", 1 << 30)

    def generate(self, messages: Sequence[Any], n: int = 1, **options: Any) -> Draw:
        return self.generate_many([messages], n, **options)[0]

    def generate_many(self, conversations: Sequence[Sequence[Any]], n: int = 1, **options: Any) -> list[Draw]:
        """As `generate` on each conversation, but faster."""
        if n < 1:
            raise PairError(f"n must be at least 1, not {n}.")
        sampling = Sampling(**self.options | options)
        n = n if sampling.temperature else 1
        draws = {}
        with self._lock, torch.random.fork_rng(devices=[] if self.model.device.type == "cpu" else None):
            torch.manual_seed(self._seeds.getrandbits(63) if sampling.seed is None else sampling.seed)
            prompts = [self._prompt(messages, sampling) for messages in conversations]
            waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
            while waiting:
                size = max(1, min(_BATCH_ROWS, _BATCH_TOKENS // len(prompts[waiting[0]])) // n)
                batch, waiting = waiting[:size], waiting[size:]
                rows = self._sample([prompts[index] for index in batch], n, sampling)
                for place, index in enumerate(batch):
                    draws[index] = self._draw(prompts[index], rows[place * n : (place + 1) * n], sampling)
        return [draws[index] for index in range(len(prompts))]

    def _prompt(self, messages: Sequence[Any], sampling: Sampling) -> list[int]:
        """Where the model's context is too short, the oldest exchanges go. The preamble and system prompt stay."""
        chat = [for_template(message, self._defused) for message in as_chat(messages)]
        start = int(chat[0]["role"] == "system")
        room = self._context - min(sampling.max_tokens, self._context // 4)
        while True:
            try:
                ids = self.tokenizer.apply_chat_template(
                    self._preamble + chat, tools=sampling.tools, add_generation_prompt=True, return_dict=False
                )
            except TemplateError as error:
                raise PairError(f"The chat template of {self.name} refuses this conversation: {error}") from None
            if len(ids) <= room:
                return ids
            if not (later := [index for index in range(start + 1, len(chat)) if chat[index]["role"] == "user"]):
                raise PairError(f"The newest exchange makes {len(ids):,} tokens, and {self.name} takes {room:,}.")
            # Far over the limit, drop many at once, as each try tokenises all that is left.
            del chat[start : later[int(len(later) * (1 - room / len(ids)) / 2)]]

    @torch.inference_mode()
    def _sample(self, prompts: list[list[int]], n: int, sampling: Sampling) -> list[list[int]]:
        """The new tokens of each prompt's `n` samples, padded at the end."""
        width, device = max(map(len, prompts)), self.model.device
        known, cache = self._read_preamble
        # What the prompts share, such as a system prompt, is read once. Their padding then follows it.
        shared = _common_start(prompts) if len(prompts) == 1 or attends_to_all(self.model) else []
        if shared[: len(known)] != known:
            known, cache = [], None
        start = len(shared)
        ids, mask = (
            torch.tensor([row[:start] + [filler] * (width - len(row)) + row[start:] for row in table], device=device)
            for table, filler in ((prompts, self._pad), ([[1] * len(prompt) for prompt in prompts], 0))
        )
        if (cache := self._read(ids[:1, len(known) : start], mask[:1, :start], copy.deepcopy(cache))) is not None:
            cache.reorder_cache(ids.new_zeros(len(prompts)))
        rows = torch.arange(len(prompts), device=device).repeat_interleave(n)
        # All but the last token, from which `generate` takes over.
        if (cache := self._read(ids[:, start:-1], mask[:, :-1], cache)) is not None:
            cache.reorder_cache(rows)
            make_room(cache)
        chance = sampling.model_dump(include={"temperature", "top_p", "top_k"}) if sampling.temperature else {}
        return self.model.generate(
            ids[rows],
            attention_mask=mask[rows],
            cache=cache,
            max_new_tokens=min(sampling.max_tokens, self._context - width),
            do_sample=bool(chance),
            eos_token_id=self._ends or None,
            pad_token_id=self._pad,
            stop_strings=sampling.stops or None,
            tokenizer=self.tokenizer,
            **chance,
        )[:, width:].tolist()

    @cached_property
    def _read_preamble(self) -> tuple[list[int], Any]:
        """The tokens with which every prompt begins, and their keys and values."""
        if not self._preamble:
            return [], None
        known = _common_start([self._prompt([{"role": "user", "content": text}], Sampling()) for text in "AB"])
        ids = torch.tensor([known], device=self.model.device)
        return known, self._read(ids, torch.ones_like(ids), None)

    def _read(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> Any:
        """The cache, extended by these tokens. `mask` covers those in the cache too."""
        if not ids.numel():
            return cache
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self.model.base_model(ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True)
        return output.cache

    def _draw(self, prompt: list[int], rows: list[list[int]], sampling: Sampling) -> Draw:
        choices, written = [], 0
        for index, row in enumerate(rows):
            end = next((place + 1 for place, token in enumerate(row) if token in self._ends), 0)
            row = row[: end or None]
            message, reason = read_reply(self.tokenizer, prompt, row, sampling.tools), "stop" if end else "length"
            for stop in sampling.stops:
                if stop in (message["content"] or ""):
                    message["content"], reason = message["content"].partition(stop)[0], "stop"
            reason = "tool_calls" if "tool_calls" in message else reason
            choices.append({"index": index, "message": message, "finish_reason": reason})
            written += len(row)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": written, "total_tokens": len(prompt) + written}
        return Draw({"object": "chat.completion", "model": self.name, "choices": choices, "usage": usage})


def _common_start(prompts: list[list[int]]) -> list[int]:
    """Less its last token, so that each prompt has one of its own."""
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))][:-1]
