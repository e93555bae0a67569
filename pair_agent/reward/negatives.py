"""Replies that no log holds, and that must lose all the same.

The sampler adds the negatives that need no making: other logged replies, and user messages.
"""

import random
import string
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pair_agent.dialogue import Dialogue, Message
from pair_agent.reward.data import Turns
from pair_agent.reward.near_misses import NearMissMaker, sound_actions
from pair_agent.reward.text import Index

_MAX_SWAPS, _MAX_DIALOGUES = 6000, 5000
_NEAR_MISSES = {"invented_value": 0.6, "false_success": 0.2, "stalling": 0.2}
"""An action's near miss is of one of these kinds, with these odds among those that apply to it."""


@dataclass(frozen=True)
class Negatives:
    junk: list[Message]
    """These replies are wrong after any prefix."""
    swaps: list[Message]
    """These near misses are each wrong in the place of one logged action."""
    swap_of: Index
    """Each action's near miss has this index in `swaps`, or -1 if there is none."""

    @property
    def messages(self) -> list[Message]:
        return self.junk + self.swaps


def make_negatives(turns: Turns, seed: int) -> Negatives:
    """Derive negatives from a sample of the training dialogues."""
    rng = random.Random(seed)
    training = turns.split("train").tolist()
    sample = rng.sample(training, min(len(training), _MAX_DIALOGUES))

    junk = []
    for index in (sample * 20)[: 20 + min(280, len(sample))]:
        junk += [Message("agent", text) for text in _junk(turns.logs[index], rng)]

    maker = NearMissMaker((turns.logs[index] for index in sample), rng)
    swaps: list[Message] = []
    swap_of = np.full(len(turns.actions), -1)
    for index in sample:
        for turn, near_miss in _near_misses(turns.logs[index], maker, rng):
            swap_of[turns.action_starts[index] + turn] = len(swaps)
            swaps.append(near_miss)
        if len(swaps) >= min(_MAX_SWAPS, 100 + len(turns.actions) // 12):
            break
    return Negatives(junk, swaps, swap_of)


def _junk(dialogue: Dialogue, rng: random.Random) -> Iterator[str]:
    """Yield a reply's words shuffled, gibberish, and now and then an empty reply."""
    text = dialogue.messages[rng.choice(dialogue.actions)].text[:200]
    words = text.split() if " " in text else list(text)
    if len(words) > 4:
        yield (" " if " " in text else "").join(rng.sample(words, len(words)))
    letters = rng.choice([string.ascii_lowercase, string.ascii_letters + string.digits, text or "x"])
    yield " ".join("".join(rng.choices(letters, k=rng.randint(1, 9))) for _ in range(rng.randint(1, 12)))
    if rng.random() < 0.2:
        yield rng.choice(["", "", "", "...", "?"])


def _near_misses(dialogue: Dialogue, maker: NearMissMaker, rng: random.Random) -> Iterator[tuple[int, Message]]:
    """Yield turns, each with one near miss of its action."""
    for turn, index in sound_actions(dialogue).items():
        prefix, action = dialogue.messages[:index], dialogue.messages[index]
        made = {kind: bad for kind in _NEAR_MISSES for _, _, bad in getattr(maker, kind)(prefix, action)}
        if made:
            yield turn, rng.choices(list(made.values()), [_NEAR_MISSES[kind] for kind in made])[0]
