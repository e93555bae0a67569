"""Replies that no log holds, and that must lose all the same.

The sampler adds the negatives that need no making: other logged replies, and user messages.
"""

import random
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import regex

from pair_agent.dialogue import Dialogue, Message
from pair_agent.reward.data import Turns
from pair_agent.reward.text import Index

_Slot = tuple[str, bool]

_MAX_SWAPS, _MAX_DIALOGUES, _MAX_TURNS = 6000, 5000, 50
_VALUE = regex.compile(
    r'(?<="\s?:\s?\[?")[^"\\]{1,40}(?=")'  # a tool call's argument
    r"|(?<![A-Za-z\d_])[A-Za-z_]{0,20}\d\w{0,20}?(?:[:./-]\d+){0,3}(?![A-Za-z\d_])"  # a number, date, time or id
    r"|(?<=[^.?!] )\p{Lu}\p{L}+(?: \p{Lu}\p{L}+){0,4}"  # a name
)
_REACH = 1500
"""Values are looked for in this many characters of a reply."""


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

    values = _values_by_slot(turns.logs[index] for index in sample)
    swaps: list[Message] = []
    swap_of = np.full(len(turns.actions), -1)
    for index in sample:
        for turn, text in _swapped_values(turns.logs[index], values, rng):
            swap_of[turns.action_starts[index] + turn] = len(swaps)
            swaps.append(Message("agent", text))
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


def _slot(match: regex.Match[str]) -> _Slot:
    """Values can stand in for each other if they follow the same word and are both numbers or both names."""
    before = match.string[max(0, match.start() - 20) : match.start()]
    return "".join(regex.findall(r"\p{Han}|\w+", before.lower())[-1:]), match[0][0].isdigit()


def _values_by_slot(dialogues: Iterable[Dialogue]) -> dict[_Slot, list[str]]:
    values = defaultdict(list)
    for dialogue in dialogues:
        for index in dialogue.actions[:_MAX_TURNS]:
            for match in _VALUE.finditer(dialogue.messages[index].text, endpos=_REACH):
                values[_slot(match)].append(match[0])
    return values


def _swapped_values(
    dialogue: Dialogue, values: dict[_Slot, list[str]], rng: random.Random
) -> Iterator[tuple[int, str]]:
    """Yield turns and their replies, with a value that came from the prefix replaced by one that did not."""
    for turn, index in enumerate(dialogue.actions[:_MAX_TURNS]):
        text = dialogue.messages[index].text
        matches = list(_VALUE.finditer(text, endpos=_REACH))
        if not matches:
            continue
        history = " ".join(message.text for message in dialogue.messages[:index] if message.role != "system").lower()
        copied = [match for match in matches if _holds(history, match[0])]
        if not copied:
            continue
        match = rng.choice(copied)
        for other in rng.choices(values[_slot(match)], k=5):
            if not _holds(history, other):
                yield turn, text[: match.start()] + other + text[match.end() :]
                break


def _holds(history: str, value: str) -> bool:
    """Return whether the value is in the history, and not just as part of a longer number."""
    start, value = -1, value.lower()
    while (start := history.find(value, start + 1)) >= 0:
        end = start + len(value)
        if not (history[start - 1 : start].isdigit() or history[end : end + 1].isdigit()):
            return True
    return False
