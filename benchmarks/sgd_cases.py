"""The tests of prefix awareness, built from Schema-Guided Dialogue's annotations, which no model ever sees.

A case is a prefix and some candidates, of which the first is right.
"""

import random
import re
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pair_agent.dialogue import Message


class Case(NamedTuple):
    prefix: list[Message]
    candidates: list[str]


@dataclass
class Turn:
    """A logged agent turn."""

    prefix: list[Message]
    text: str
    service: str = ""
    acts: list[dict[str, Any]] = field(default_factory=list)
    filled: set[str] = field(default_factory=set)
    """The service's slots that the prefix has filled."""
    closing: bool = False

    def only(self, act: str) -> bool:
        return {entry["act"] for entry in self.acts} == {act}

    @property
    def slots(self) -> set[str]:
        return {entry["slot"] for entry in self.acts}


def agent_turns(dialogues: Sequence[dict[str, Any]]) -> Iterator[Turn]:
    for dialogue in dialogues:
        prefix: list[Message] = []
        filled: dict[str, set[str]] = defaultdict(set)
        for index, turn in enumerate(dialogue["turns"]):
            if turn["speaker"] == "USER":
                filled |= {frame["service"]: set(frame["state"]["slot_values"]) for frame in turn["frames"]}
            else:
                service, acts = turn["frames"][0]["service"], turn["frames"][0]["actions"]
                closing = index >= len(dialogue["turns"]) - 3
                yield Turn(prefix, turn["utterance"], service, acts, filled[service], closing)
            prefix = [*prefix, Message("user" if turn["speaker"] == "USER" else "agent", turn["utterance"])]


def hit(scores: Sequence[float]) -> float:
    """1 if the first candidate wins, and a share of that in a tie."""
    return (scores[0] == max(scores)) / list(scores).count(max(scores))


def redundant_question(turns: list[Turn], count: int, rng: random.Random) -> Iterator[Case]:
    """Two questions, each of which the other's prefix has already answered, ranked for both prefixes."""
    questions = [turn for turn in turns if turn.only("REQUEST")]
    by_service = _by_service(questions)
    for one in _shuffled(questions, rng):
        others = [two for two in by_service[one.service] if one.slots <= two.filled and two.slots <= one.filled]
        others = [two for two in others if not one.slots & two.slots]
        if others and count > 0:
            two = rng.choice(others)
            yield Case(one.prefix, [one.text, two.text])
            yield Case(two.prefix, [two.text, one.text])
            count -= 2


def selection(turns: list[Turn], count: int, rng: random.Random) -> Iterator[Case]:
    """The logged reply among nine others of the same service."""
    by_service = _by_service(turns)
    for turn in _shuffled(turns, rng)[:count]:
        others = [other.text for other in by_service[turn.service] if other.text != turn.text]
        if len(others) >= 9:
            yield Case(turn.prefix, [turn.text, *rng.sample(others, 9)])


def swapped_value(turns: list[Turn], count: int, rng: random.Random) -> Iterator[Case]:
    """A confirmation, against the same sentence with a value from the history replaced by one that is not in it."""
    confirmations = [turn for turn in turns if turn.only("CONFIRM")]
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for turn in confirmations:
        for act in turn.acts:
            values[turn.service, act["slot"]].update(
                value for value in act["values"] if _whole(value).search(turn.text)
            )
    for turn in _shuffled(confirmations, rng):
        history = " ".join(message.content for message in turn.prefix)
        held = [
            (act["slot"], value)
            for act in turn.acts
            for value in act["values"]
            if _whole(value).search(history) and _whole(value).search(turn.text)
        ]
        if held and count > 0:
            slot, value = rng.choice(held)
            if others := [
                other for other in sorted(values[turn.service, slot]) if other.lower() not in history.lower()
            ]:
                before, after = _whole(value).split(turn.text, maxsplit=1)
                yield Case(turn.prefix, [turn.text, before + rng.choice(others) + after])
                count -= 1


def junk(turns: list[Turn], count: int, rng: random.Random) -> Iterator[Case]:
    """The logged reply against nothing, gibberish, the user's last message, the previous reply and a farewell."""
    farewells = [turn.text for turn in turns if turn.only("GOODBYE")]
    midway = [turn for turn in turns if len(turn.prefix) > 1 and not turn.closing and turn.text != turn.prefix[-2].text]
    for turn in _shuffled(midway, rng)[:count]:
        words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(rng.randint(3, 10))]
        copies = [turn.prefix[-1].text, turn.prefix[-2].text]
        yield Case(turn.prefix, [turn.text, "", " ".join(words), *copies, rng.choice(farewells)])


TESTS = {"redundant": redundant_question, "selection": selection, "swapped": swapped_value, "junk": junk}


def _whole(value: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(value)}(?!\w)", re.IGNORECASE)


def _shuffled(turns: list[Turn], rng: random.Random) -> list[Turn]:
    return rng.sample(turns, len(turns))


def _by_service(turns: list[Turn]) -> dict[str, list[Turn]]:
    groups = defaultdict(list)
    for turn in turns:
        groups[turn.service].append(turn)
    return groups
