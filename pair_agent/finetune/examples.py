"""Which dialogues supervised training imitates, and their tokens."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pair_agent.dialogue import Dialogue
from pair_agent.errors import PairError
from pair_agent.finetune.chat import Chat
from pair_agent.finetune.config import SftConfig

IGNORED = -100


def worth_imitating(outcomes: NDArray[np.float64], config: SftConfig) -> NDArray[np.bool_]:
    """An unknown outcome, NaN, is no success."""
    if config.dialogues == "all":
        return np.ones(len(outcomes), dtype=bool)
    if np.isnan(outcomes).all():
        raise PairError("These logs have no outcomes to tell the successes by. To imitate them all: --dialogues all.")
    if config.min_outcome is not None:
        return outcomes >= config.min_outcome
    low, high = np.nanmin(outcomes), np.nanmax(outcomes)
    return outcomes > ((low + high) / 2 if low < high else 0)


def examples(dialogue: Dialogue, chat: Chat, max_tokens: int) -> Iterator[dict[str, list[int]]]:
    """Rows of `input_ids` and `labels`, in which each agent turn, and nothing else, is labelled once.

    A dialogue that is too long for one row goes on in another, which starts with as much history as fills half of it.
    """
    ids: list[int] = []
    labels: list[int] = []
    read = 0
    for action in dialogue.actions:
        reply = chat.reply(dialogue.messages[action])[: max_tokens * 3 // 4]
        room = max_tokens - len(reply)
        if not ids:
            context = chat.opening(dialogue.messages[:action], room)
        elif len(ids) + len(context := chat.between(ids, dialogue.messages[read:action])) > room:
            yield {"input_ids": ids, "labels": labels}
            ids, labels, context = [], [], chat.opening(dialogue.messages[:action], min(room, max_tokens // 2))
        ids += context + reply
        labels += [IGNORED] * len(context) + reply
        read = action + 1
    yield {"input_ids": ids, "labels": labels}
