"""Replies that no log holds, and that must lose all the same."""

import random
import string
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import regex

from pair_agent.dialogue import Dialogue, Message
from pair_agent.reward.encoded import Turns
from pair_agent.reward.texts import Index

_MAX_SWAPS, _MAX_DIALOGUES = 6000, 5000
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
    """Nothing, gibberish, and shuffled words."""
    swaps: list[Message]
    """Logged replies in which a value that came from the prefix is replaced by one that did not."""
    swap_of: Index
    """For each action, its index in `swaps`, or -1."""

    @classmethod
    def of(cls, turns: Turns, seed: int) -> "Negatives":
        rng, training = random.Random(seed), turns.split("train").tolist()
        sample = rng.sample(training, min(len(training), _MAX_DIALOGUES))
        junk = [
            Message("agent", text)
            for index in (sample * 20)[: 20 + min(280, len(sample))]
            for text in _junk(turns.logs[index], rng)
        ]
        values: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for dialogue in map(turns.logs.__getitem__, sample):
            for index in dialogue.actions[:50]:
                for match in _VALUE.finditer(dialogue.messages[index].text, endpos=_REACH):
                    values[_slot(match)].append(match[0])
        swaps: list[Message] = []
        swap_of = np.full(len(turns.actions), -1)
        for index in sample:
            for turn, text in _swapped(turns.logs[index], values, rng):
                swap_of[turns.action_starts[index] + turn] = len(swaps)
                swaps.append(Message("agent", text))
            if len(swaps) >= min(_MAX_SWAPS, 100 + len(turns.actions) // 12):
                break
        return cls(junk, swaps, swap_of)


def _junk(dialogue: Dialogue, rng: random.Random) -> Iterator[str]:
    text = dialogue.messages[rng.choice(dialogue.actions)].text[:200]
    words = text.split() if " " in text else list(text)
    if len(words) > 4:
        yield (" " if " " in text else "").join(rng.sample(words, len(words)))
    letters = rng.choice([string.ascii_lowercase, string.ascii_letters + string.digits, text or "x"])
    yield " ".join("".join(rng.choices(letters, k=rng.randint(1, 9))) for _ in range(rng.randint(1, 12)))
    if rng.random() < 0.2:
        yield rng.choice(["", "", "", "...", "?"])


def _slot(match: regex.Match[str]) -> tuple[str, bool]:
    """Values can stand in for each other if they follow the same word and are both numbers or both names."""
    before = match.string[max(0, match.start() - 20) : match.start()]
    return "".join(regex.findall(r"\p{Han}|\w+", before.lower())[-1:]), match[0][0].isdigit()


def _swapped(
    dialogue: Dialogue, values: dict[tuple[str, bool], list[str]], rng: random.Random
) -> Iterator[tuple[int, str]]:
    for turn, index in enumerate(dialogue.actions[:50]):
        text = dialogue.messages[index].text
        if matches := list(_VALUE.finditer(text, endpos=_REACH)):
            history = " ".join(
                message.text for message in dialogue.messages[:index] if message.role != "system"
            ).lower()
            if copied := [match for match in matches if _holds(history, match[0])]:
                match = rng.choice(copied)
                drawn = rng.choices(values[_slot(match)], k=5)
                if other := next((value for value in drawn if not _holds(history, value)), None):
                    yield turn, text[: match.start()] + other + text[match.end() :]


def _holds(history: str, value: str) -> bool:
    """Whether the value is there, and not just as part of a longer number."""
    start, value = -1, value.lower()
    while (start := history.find(value, start + 1)) >= 0:
        end = start + len(value)
        if not (history[start - 1 : start].isdigit() or history[end : end + 1].isdigit()):
            return True
    return False
