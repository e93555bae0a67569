"""Dialogues that begin alike: which of them extend another, and which merely share a greeting."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from pair_agent.dialogue import Message

SHORT_OPENING = 30
"""A user who has typed at most this many characters may have said what anyone would."""
_STOCK_CONTINUATIONS = 10


class Extension(NamedTuple):
    """All the messages of the `shorter` dialogues, which are equal, are the start of each of the `longer` ones."""

    shorter: list[int]
    longer: list[int]
    is_greeting: bool


def prefix_hashes(messages: Iterable[Message], seed: int = 0) -> list[int]:
    """Hash the dialogue up to each of its messages. System prompts do not count, as many hold the time of day."""
    running = xxh3_64(seed=seed)
    hashes = []
    for message in messages:
        if message.role != "system":
            running.update(f"{message.role}\0{message.text}\0".encode())
        hashes.append(running.intdigest())
    return hashes


def user_characters(messages: Iterable[Message]) -> int:
    return sum(len(message.content) for message in messages if message.role == "user")


def is_greeting(characters: int, continuations: int) -> bool:
    """Tell whether an opening is common to unrelated conversations, by the user's text and how many ways it goes on."""
    return continuations >= (2 if characters <= SHORT_OPENING else _STOCK_CONTINUATIONS)


def opening_key(messages: Iterable[Message]) -> int:
    """Return a cheap key that a dialogue shares with all that extend it. It is 0 if no user was ever answered."""
    question = None
    for message in messages:
        if message.role == "user":
            question = message.content
        elif message.role == "agent" and question is not None:
            return hash((question, message.content)) or 1
    return 0


def find_extensions(openings: Sequence[int], read: Callable[[int], Sequence[Message]]) -> Iterator[Extension]:
    """Find the dialogues that others extend. Only those that share their `opening_key` with another are read."""
    keys = np.array(openings, np.int64)
    distinct, counts = np.unique(keys[keys != 0], return_counts=True)
    alike: dict[int, list[int]] = defaultdict(list)
    for index in np.flatnonzero(np.isin(keys, distinct[counts > 1])).tolist():
        alike[openings[index]].append(index)
    for indices in alike.values():
        yield from _extensions_among(indices, read)


def _extensions_among(indices: list[int], read: Callable[[int], Sequence[Message]]) -> Iterator[Extension]:
    hashes = {index: array("Q", dict.fromkeys(prefix_hashes(read(index)))) for index in indices}
    ending_at: dict[int, list[int]] = defaultdict(list)
    for index in indices:
        ending_at[hashes[index][-1]].append(index)
    longer: dict[int, list[int]] = defaultdict(list)
    continuations: dict[int, set[int]] = defaultdict(set)
    for index in indices:
        for prefix, following in pairwise(hashes[index]):
            if prefix in ending_at:
                longer[prefix].append(index)
                continuations[prefix].add(following)
    for prefix, extending in longer.items():
        shorter = ending_at[prefix]
        ways = len(continuations[prefix])
        yield Extension(shorter, extending, ways > 1 and is_greeting(user_characters(read(shorter[0])), ways))
