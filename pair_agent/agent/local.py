"""Draw samples from a transformers model in this process."""

import random
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from pair_agent.agent.decoder import Transcript, add_replies, read_past
from pair_agent.agent.generator import Draw, as_chat
from pair_agent.agent.language_model import load_language_model
from pair_agent.agent.templates import defuser, encode_within, for_template, read_reply
from pair_agent.config import Config
from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.processes import Processes

_BATCH_ROWS, _BATCH_TOKENS = 64, 16_384
"""The most samples that are drawn at once, and the most tokens in their prompts, whose keys and values take memory."""


class Sampling(Config):
    temperature: NonNegativeFloat = 1.0
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: NonNegativeInt = 0
    max_tokens: PositiveInt = 256
    seed: int | None = Field(default=None, ge=-1, lt=2**63)
    """A seed of -1 means a random one, as it does for llama.cpp."""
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
        self.name = str(model)
        self._preamble = as_chat(preamble) if preamble else []
        seed = Sampling(**options).seed
        self._seeds = random.Random(None if seed == -1 else seed)
        self.options: Record = options | {"seed": None}
        self._lock = threading.Lock()

        place = Processes.single(device).device
        self.model, self.tokenizer = load_language_model(model, adapter, "float32" if place.type == "cpu" else "auto")
        self.model.to(place).eval()
        self._defused = defuser(self.tokenizer)
        ends = self.model.generation_config.eos_token_id
        self._ends = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id}
        self._context: int = getattr(self.model.config.get_text_config(), "max_position_embeddings", 1 << 30)

    def generate(self, messages: Sequence[Any], n: int = 1, **options: Any) -> Draw:
        return self.generate_many([messages], n, **options)[0]

    def generate_many(self, conversations: Sequence[Sequence[Any]], n: int = 1, **options: Any) -> list[Draw]:
        """Do as `generate` does on each conversation, but in batches."""
        if n < 1:
            raise PairError(f"n must be at least 1, not {n}.")
        sampling = Sampling(**self.options | options)
        n = n if sampling.temperature else 1
        draws = {}
        with self._lock:
            seed = self._seeds.getrandbits(63) if sampling.seed is None or sampling.seed < 0 else sampling.seed
            generator = torch.Generator(self.model.device).manual_seed(seed)
            prompts = [self._prompt(messages, sampling) for messages in conversations]
            waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
            while waiting:
                size = max(1, min(_BATCH_ROWS, _BATCH_TOKENS // len(prompts[waiting[0]])) // n)
                batch, waiting = waiting[:size], waiting[size:]
                replies = self._sample([prompts[index] for index in batch], n, sampling, generator)
                for place, index in enumerate(batch):
                    draws[index] = self._draw(prompts[index], replies[place * n : (place + 1) * n], sampling)
        return [draws[index] for index in range(len(prompts))]

    def _prompt(self, messages: Sequence[Any], sampling: Sampling) -> list[int]:
        """Encode a conversation after the preamble, and leave room for the reply."""

        def encode(chat: Sequence[Record]) -> list[int]:
            try:
                return self.tokenizer.apply_chat_template(
                    [*self._preamble, *chat], tools=sampling.tools, add_generation_prompt=True, return_dict=False
                )
            except TemplateError as error:
                raise PairError(f"The chat template of {self.name} refuses this conversation: {error}") from None

        chat = [for_template(message, self._defused) for message in as_chat(messages)]
        room = self._context - min(sampling.max_tokens, self._context // 4)
        ids = encode_within(chat, [message["role"] for message in chat], encode, room)
        if len(ids) > room:
            raise PairError(f"Even the newest exchange makes more than the {room:,} tokens that {self.name} takes.")
        return ids

    def _sample(
        self, prompts: list[list[int]], n: int, sampling: Sampling, generator: torch.Generator
    ) -> list[list[int]]:
        """Return the new tokens of each prompt's `n` samples. What all the prompts begin with is read once."""
        preamble, shared = self._read_preamble, _common_start(prompts)
        past = preamble.past if shared[: len(preamble.ids)] == preamble.ids else None
        if len(prompts) > 1:
            past = read_past(self.model, Transcript(shared, past=past))
        transcripts = add_replies(
            self.model,
            [Transcript(list(prompt), past=past) for prompt in prompts],
            min(sampling.max_tokens, self._context - max(map(len, prompts))),
            partial(self._warp, sampling),
            lambda transcript: self._is_finished(sampling.stops, transcript.reply),
            generator,
            copies=n,
            keeps_past=False,
        )
        return [transcript.reply for transcript in transcripts]

    def _warp(self, sampling: Sampling, logits: Tensor, rows: list[Transcript]) -> Tensor:
        """Apply the model's own repetition penalty, and then the temperature, top-k and top-p."""
        if (penalty := self.model.generation_config.repetition_penalty) not in (None, 1):
            width = max(len(row.ids) for row in rows)
            seen: Any = torch.tensor([row.ids + row.ids[:1] * (width - len(row.ids)) for row in rows])
            logits = RepetitionPenaltyLogitsProcessor(float(penalty))(seen.to(logits.device), logits)
        top_k = sampling.top_k if sampling.temperature else 1
        warpers: list[Any] = [TopKLogitsWarper(top_k)] if top_k else []
        warpers += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
        logits = logits / (sampling.temperature or 1)
        for warper in warpers:
            logits = warper(None, logits)
        return logits

    def _is_finished(self, stops: list[str], reply: list[int]) -> bool:
        if reply[-1] in self._ends:
            return True
        text = self.tokenizer.decode(reply, skip_special_tokens=True) if stops else ""
        return any(stop in text for stop in stops)

    @cached_property
    def _read_preamble(self) -> Transcript:
        """Read the tokens with which every prompt begins."""
        if not self._preamble:
            return Transcript([])
        ids = _common_start([self._prompt([{"role": "user", "content": text}], Sampling()) for text in "AB"])
        return Transcript(ids, past=read_past(self.model, Transcript(ids)))

    def _draw(self, prompt: list[int], replies: list[list[int]], sampling: Sampling) -> Draw:
        choices = []
        for index, reply in enumerate(replies):
            message = read_reply(self.tokenizer, prompt, reply, sampling.tools)
            reason = "stop" if self._is_finished(sampling.stops, reply) else "length"
            for stop in sampling.stops:
                message["content"] = message["content"] and message["content"].partition(stop)[0]
            if "tool_calls" in message and reason == "stop":
                reason = "tool_calls"
            choices.append({"index": index, "message": message, "finish_reason": reason})
        written = sum(map(len, replies))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": written, "total_tokens": len(prompt) + written}
        return Draw({"object": "chat.completion", "model": self.name, "choices": choices, "usage": usage})


def _common_start(prompts: list[list[int]]) -> list[int]:
    """Return the tokens with which all prompts begin, less the last, so that each prompt keeps one of its own."""
    columns = zip(*prompts, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)][:-1]
