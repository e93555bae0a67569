"""Choosing an encoder that can read the logs."""

from collections.abc import Sequence

import numpy as np
import regex

from pair_agent.dialogue import Dialogue
from pair_agent.errors import PairError
from pair_agent.progress import say
from pair_agent.reward.config import BuildConfig
from pair_agent.reward.encoder import TextEncoder
from pair_agent.reward.grams import SAMPLE_TEXTS, Grams, stockness
from pair_agent.reward.texts import Kind, Text

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_LAYER_BYTES, _STOCK_LAYER_BYTES = 3_000_000, 12_000_000
"""A default encoder keeps as many layers as fit this much work. Small logs, and logs of stock phrases, need all that
it knows of language. Others teach the model their own words, and then its upper layers add time and no accuracy."""
_SAMPLE = 1000
_FOREIGN_DIALOGUES = 0.03
_UNKNOWN_NOTED, _UNKNOWN_REFUSED = 0.002, 0.1
_WORD = regex.compile(r"[\p{L}\p{M}]{3,}")


def choose_encoder(logs: Sequence[Dialogue], config: BuildConfig) -> tuple[str, TextEncoder]:
    """The configured encoder or the default for the logs' language, and its name. It refuses text it cannot read."""
    budgets: dict[Kind, int] = {
        "message": config.message_tokens,
        "tool": config.tool_tokens,
        "system": config.system_tokens,
    }

    layers = config.encoder_layers
    if layers is None:
        layers = 0 if config.encoder else _affordable_layers(logs, budgets)

    def load(name: str) -> TextEncoder:
        return TextEncoder.load(name, budgets, layers)

    sample = _sample(logs)
    encoder = load(name := config.encoder or ENGLISH)
    reason = ""
    if not config.encoder and (share := foreign_share(sample, set(encoder.tokenizer.get_vocab()))) > _FOREIGN_DIALOGUES:
        encoder, reason = load(name := MULTILINGUAL), f", as {share:.0%} of the dialogues do not look English"
    say(f"Encoder: {name} ({encoder.backbone.config.num_hidden_layers} layers){reason}.")
    check_readable(logs, encoder, name)
    return name, encoder


def check_readable(logs: Sequence[Dialogue], encoder: TextEncoder, name: str) -> None:
    rows = encoder.token_ids([Text("message", speech) for speech in _sample(logs)])
    unknown = sum(int((ids == encoder.tokenizer.unk_token_id).sum()) for ids in rows) / max(1, sum(map(len, rows)))
    if unknown > _UNKNOWN_REFUSED:
        raise PairError(
            f"{unknown:.0%} of the logs' tokens are unknown to {name}. Pass an --encoder that knows their language"
            + ("." if name == MULTILINGUAL else f", such as {MULTILINGUAL}.")
        )
    if unknown > _UNKNOWN_NOTED:
        say(f"{unknown:.1%} of the logs' tokens are unknown to this encoder.")


def foreign_share(speeches: Sequence[str], english: set[str]) -> float:
    """The share of texts in which under half of the letters belong to words of an English vocabulary."""
    foreign = []
    for speech in speeches:
        if words := _WORD.findall(speech.lower()):
            foreign.append(sum(len(word) for word in words if word in english) < sum(map(len, words)) / 2)
    return sum(foreign) / max(1, len(foreign))


def _affordable_layers(logs: Sequence[Dialogue], budgets: dict[Kind, int]) -> int:
    seen, size = set(), 1
    grams: list[Grams] = []
    for index in np.random.default_rng(0).permutation(len(logs)):
        for text in map(Text.of, logs[index].messages):
            if (key := text.key) not in seen:
                seen.add(key)
                size += min(len(text.string.encode()), 4 * budgets[text.kind])
                grams += [text.grams] if len(grams) < SAMPLE_TEXTS else []
        if 2 * size > _STOCK_LAYER_BYTES:
            break
    stock = stockness(np.concatenate(grams))
    return max(1 + round(stock), int(np.interp(stock, (0, 1), (_LAYER_BYTES, _STOCK_LAYER_BYTES)) // size))


def _sample(logs: Sequence[Dialogue]) -> list[str]:
    return [_speech(logs[index]) for index in np.random.default_rng(0).permutation(len(logs))[:_SAMPLE]]


def _speech(dialogue: Dialogue) -> str:
    """Tool calls, tool results and system prompts are often English in a dialogue that is not."""
    return " ".join(message.content[:500] for message in dialogue.messages[:40] if message.role in ("user", "agent"))
